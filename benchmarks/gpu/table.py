"""Check and time some kernels on a GPU, and print each row as it comes."""

import argparse
import importlib.util
import os
import sys
from typing import NamedTuple

import torch

import qtensor

from .tasks import Implementation, Task
from .timing import PeakRates, Timing, measure, measure_peak_rates

_ROW = "{:<26}{:<36}{:>12}{:>12}{:>16}{:>9}  {}"

# The arguments of each module's `tasks`, for a real run and for a rehearsal. Most start with a layer's width.
_SIZES: dict[str, tuple[tuple, tuple]] = {
    "quantizers": (((32_768, 4096),), ((4, 64),)),
    "linear": ((4096, [4096, 1, 16, 1024, 128]), (64, [1, 4])),  # by importance, in case time runs out
    "experts": ((4096, [1, 512]), (64, [1])),
    "decode": ((4096, 32), (64, 1)),
    "moe": ((2048, 128, 4, [1, 16, 64]), (64, 4, 1, [1])),
    "cache": ((32, 128, [(1, 4096), (16, 4096)]), (4, 16, [(1, 8)])),
    "lora": ((4096, 4, [2048]), (32, 1, [4])),
    "sweep": ((4096, [1, 512, 4096]), (64, [65])),
    "optimizer": ((4096, 24), (64, 1)),
}


class Result(NamedTuple):
    timing: Timing
    share: float
    bound: str
    error: float


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.table", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=_SIZES)
    parser.add_argument("--no-peers", action="store_true", help="leave out torchao and bitsandbytes")
    parser.add_argument("--bf16-matmul", action="store_true", help="multiply the codes in bf16, as a B300 does")
    options = parser.parse_args()
    if reason := qtensor.backends()["triton"]:
        parser.exit(2, f"The Triton backend cannot run ({reason}). Without a GPU, set TRITON_INTERPRET=1.\n")
    os.environ["QTENSOR_BACKEND"] = "triton"

    (device,) = importlib.import_module("qtensor.kernels.triton").DEVICE_TYPES
    if options.bf16_matmul:
        importlib.import_module(".slow_int8", __package__).imitate(device)
    torch.manual_seed(0)
    peaks, failures = measure_peak_rates(64 if device == "cpu" else 4096, device), 0
    _print_heading(device, peaks)
    for part in options.parts:
        for task in importlib.import_module(f".{part}", __package__).tasks(*_SIZES[part][device == "cpu"], device):
            failures += _report(task, device, peaks, not options.no_peers)
    return int(failures > 0)


def _print_heading(device: str, peaks: PeakRates) -> None:
    name = (
        "A rehearsal in the interpreter, whose times mean nothing" if device == "cpu" else torch.cuda.get_device_name()
    )
    bandwidth, int8_rate = peaks
    print(f"{name}. torch {torch.__version__}, Triton {sys.modules['triton'].__version__}.")
    print(f"Copy: {bandwidth / 1e9:,.0f} GB/s. torch._int_mm: {int8_rate / 1e12:,.0f} TOP/s.\n")
    print(_ROW.format("task", "implementation", "call µs", "device µs", "share", "error", "notes"))


def _report(task: Task, device: str, peaks: PeakRates, with_peers: bool) -> int:
    """Print a task's rows and its verdicts, and count qtensor's failures."""
    results: dict[str, Result | str] = {}
    failures = 0
    for implementation in task.implementations:
        name, _, package, tolerance = implementation
        is_skipped = package and not (with_peers and importlib.util.find_spec(package))
        result = results[name] = "skipped" if is_skipped else _run(implementation, device, peaks)
        if isinstance(result, str):
            failed, cells = True, ["", "", "", "", result]
        else:
            failed, times = not result.error <= tolerance, [f"{seconds * 1e6:,.1f}" for seconds in result.timing]
            cells = [*times, f"{result.share:.0%} of {result.bound}", f"{result.error:.1e}", "WRONG RESULT" * failed]
        failures += failed and name.startswith("qtensor")
        print(_ROW.format(task.name, name, *cells).rstrip(), flush=True)
    if isinstance(ours := next(iter(results.values())), Result):
        for verdict in _verdicts(task, ours, results):
            print(f"{task.name:<26}target: {verdict}", flush=True)
    return failures


def _run(implementation: Implementation, device: str, peaks: PeakRates) -> Result | str:
    try:
        trial = implementation.set_up()
        timing = measure(trial.call, device)
    except Exception as error:  # time on a GPU is scarce, so one failure must not cost the other rows
        return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    least_seconds, bound = max(
        (trial.bytes_moved / peaks.bytes_per_second, "copy"),
        (trial.int8_operations / peaks.int8_operations_per_second, "int8"),
    )
    return Result(timing, least_seconds / timing.device_seconds, bound, trial.error)


def _verdicts(task: Task, ours: Result, results: dict[str, Result | str]) -> list[str]:
    verdicts = []
    if task.share_target:
        verdicts.append(f"{'meets' if ours.share >= task.share_target else 'MISSES'} {task.share_target:.0%}")
    for name, limit in task.time_targets.items():
        if isinstance(baseline := results[name], Result):
            ratios = [mine / theirs for mine, theirs in zip(ours.timing, baseline.timing, strict=True)]
            call, device = (f"{ratio:.2f}× {'meets' if ratio <= limit else 'MISSES'}" for ratio in ratios)
            verdicts.append(f"≤ {limit:.2f}× {name}: call {call}, device {device}")
    return verdicts


if __name__ == "__main__":
    sys.exit(main())
