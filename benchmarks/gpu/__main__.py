"""Check and time every kernel on a GPU, and print one table. With TRITON_INTERPRET=1, rehearse at toy size."""

import argparse
import importlib.util
import os
import sys
import time
from typing import NamedTuple

import torch

import qtensor

from .tasks import Implementation, Task
from .timing import PeakRates, Timing, measure, measure_peak_rates

_PEER_DEADLINE_SECONDS = 300  # a peer may compile for minutes, and the whole run has eight
_ROW = "{:<24}{:<30}{:>12}{:>12}{:>16}{:>9}  {}"

# A layer's width, the layers in the model, M for each matmul, and the rows that the quantizers get.
_SIZES = 4096, 24, [1, 16, 64, 128, 512, 1024, 4096], 32_768
_TOY_SIZES = 64, 1, [1, 4], 4


class Result(NamedTuple):
    timing: Timing
    share: float
    bound: str
    error: float


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="leave out torchao and bitsandbytes")
    peer_deadline = started + (0 if parser.parse_args().no_peers else _PEER_DEADLINE_SECONDS)
    if reason := qtensor.backends()["triton"]:
        parser.exit(2, f"The Triton backend cannot run ({reason}). Without a GPU, set TRITON_INTERPRET=1.\n")
    os.environ["QTENSOR_BACKEND"] = "triton"

    from qtensor.kernels.triton import DEVICE_TYPES  # these need Triton

    from . import linear, optimizer, quantizers

    (device,) = DEVICE_TYPES
    width, layers, row_counts, quantized_rows = _TOY_SIZES if device == "cpu" else _SIZES
    torch.manual_seed(0)
    peaks = measure_peak_rates(width, device)
    _print_heading(device, peaks)
    tasks = [
        *quantizers.tasks((quantized_rows, width), device),
        *linear.tasks(width, row_counts, device),
        *optimizer.tasks(width, layers, device),
    ]
    failures = sum(_report(task, device, peaks, peer_deadline) for task in tasks)
    print(f"\n{failures} of qtensor's checks failed. The run took {time.monotonic() - started:.0f} s.")
    return int(failures > 0)


def _print_heading(device: str, peaks: PeakRates) -> None:
    name = (
        "A rehearsal in the interpreter, whose times mean nothing" if device == "cpu" else torch.cuda.get_device_name()
    )
    bandwidth, int8_rate = peaks
    print(f"{name}. torch {torch.__version__}, Triton {sys.modules['triton'].__version__}.")
    print(f"Copy: {bandwidth / 1e9:,.0f} GB/s. torch._int_mm: {int8_rate / 1e12:,.0f} TOP/s.\n")
    print(_ROW.format("task", "implementation", "call µs", "device µs", "share", "error", "notes"))


def _report(task: Task, device: str, peaks: PeakRates, peer_deadline: float) -> int:
    """Print a task's rows, and count qtensor's failures."""
    results: dict[str, Result | str] = {}
    for implementation in task.implementations:
        if implementation.package and not importlib.util.find_spec(implementation.package):
            results[implementation.name] = "skipped: not installed"
        elif implementation.package and time.monotonic() >= peer_deadline:
            results[implementation.name] = "skipped: out of time, or --no-peers"
        else:
            results[implementation.name] = _run(implementation, device, peaks)

    failures = 0
    for implementation in task.implementations:
        result = results[implementation.name]
        if isinstance(result, str):
            failed, cells = True, ["", "", "", "", result]
        else:
            failed = not result.error <= implementation.tolerance
            verdicts = _verdicts(task, result, results) if implementation is task.implementations[0] else []
            notes = ["WRONG RESULT"] if failed else verdicts
            times = [f"{seconds * 1e6:,.1f}" for seconds in result.timing]
            cells = [*times, f"{result.share:.0%} of {result.bound}", f"{result.error:.1e}", "; ".join(notes)]
        failures += failed and implementation.name.startswith("qtensor")
        print(_ROW.format(task.name, implementation.name, *cells).rstrip(), flush=True)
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
