"""Check and time every kernel on a GPU, and print one table. With TRITON_INTERPRET=1, rehearse that at toy size."""

import argparse
import importlib.util
import os
import sys
import time
from typing import NamedTuple

import torch

import qtensor

from .tasks import Contender, Task
from .timing import Ceilings, Timing, measure, measure_ceilings

_PEER_DEADLINE_SECONDS = 300  # a peer may compile for minutes, and the whole run has eight
_ROW = "{:<24}{:<30}{:>12}{:>12}{:>16}{:>9}  {}"

# A layer's width, the layers in the model, the rows of each product, and the rows that the quantizers get.
_SIZES = 4096, 24, [1, 16, 64, 128, 512, 1024, 4096], 32_768
_TOY_SIZES = 64, 1, [1, 4], 4


class Result(NamedTuple):
    timing: Timing
    share: float
    ceiling: str
    error: float


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="leave out torchao and bitsandbytes")
    peer_deadline = started + (0 if parser.parse_args().no_peers else _PEER_DEADLINE_SECONDS)
    if fault := qtensor.backends()["triton"]:
        parser.exit(2, f"The Triton backend cannot run ({fault}). To rehearse without a GPU, set TRITON_INTERPRET=1.\n")
    os.environ["QTENSOR_BACKEND"] = "triton"

    from qtensor.kernels.triton import DEVICE_TYPES  # these need Triton

    from . import linear, optimizer, quantizers

    (device,) = DEVICE_TYPES
    width, layers, row_counts, quantized_rows = _TOY_SIZES if device == "cpu" else _SIZES
    torch.manual_seed(0)
    ceilings = measure_ceilings(width, device)
    _print_heading(device, ceilings)
    tasks = [
        *quantizers.tasks((quantized_rows, width), device),
        *linear.tasks(width, row_counts, device),
        *optimizer.tasks(width, layers, device),
    ]
    failures = sum(_report(task, device, ceilings, peer_deadline) for task in tasks)
    print(f"\n{failures} of qtensor's checks failed. The run took {time.monotonic() - started:.0f} s.")
    return int(failures > 0)


def _print_heading(device: str, ceilings: Ceilings) -> None:
    name = (
        "A rehearsal in the interpreter, whose times mean nothing" if device == "cpu" else torch.cuda.get_device_name()
    )
    bandwidth, int8_rate = ceilings
    print(f"{name}. torch {torch.__version__}, Triton {sys.modules['triton'].__version__}.")
    print(f"Copy: {bandwidth / 1e9:,.0f} GB/s. torch._int_mm: {int8_rate / 1e12:,.0f} TOP/s.\n")
    print(_ROW.format("task", "implementation", "call µs", "device µs", "share", "error", "notes"))


def _report(task: Task, device: str, ceilings: Ceilings, peer_deadline: float) -> int:
    """Print a task's rows, and count qtensor's failures."""
    results: dict[str, Result | str] = {}
    for contender in task.contenders:
        if contender.package and not importlib.util.find_spec(contender.package):
            results[contender.name] = "skipped: not installed"
        elif contender.package and time.monotonic() >= peer_deadline:
            results[contender.name] = "skipped: out of time, or --no-peers"
        else:
            results[contender.name] = _run(contender, device, ceilings)

    failures = 0
    for contender in task.contenders:
        result = results[contender.name]
        if isinstance(result, str):
            failed, cells = True, ["", "", "", "", result]
        else:
            failed = not result.error <= contender.tolerance
            verdicts = _verdicts(task, result, results) if contender is task.contenders[0] else []
            notes = ["WRONG RESULT"] if failed else verdicts
            times = [f"{seconds * 1e6:,.1f}" for seconds in result.timing]
            cells = [*times, f"{result.share:.0%} of {result.ceiling}", f"{result.error:.1e}", "; ".join(notes)]
        failures += failed and contender.name.startswith("qtensor")
        print(_ROW.format(task.name, contender.name, *cells).rstrip(), flush=True)
    return failures


def _run(contender: Contender, device: str, ceilings: Ceilings) -> Result | str:
    try:
        trial = contender.set_up()
        timing = measure(trial.call, device)
    except Exception as error:  # time on a GPU is scarce, so one failure must not cost the other rows
        return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    least_seconds, ceiling = max(
        (trial.bytes_moved / ceilings.bytes_per_second, "copy"),
        (trial.int8_operations / ceilings.int8_operations_per_second, "int8"),
    )
    return Result(timing, least_seconds / timing.device_seconds, ceiling, trial.error)


def _verdicts(task: Task, ours: Result, results: dict[str, Result | str]) -> list[str]:
    verdicts = []
    if task.share_target:
        verdicts.append(f"{'meets' if ours.share >= task.share_target else 'MISSES'} {task.share_target:.0%}")
    for name, limit in task.time_targets.items():
        if isinstance(rival := results[name], Result):
            ratios = [mine / theirs for mine, theirs in zip(ours.timing, rival.timing, strict=True)]
            call, device = (f"{ratio:.2f}× {'meets' if ratio <= limit else 'MISSES'}" for ratio in ratios)
            verdicts.append(f"≤ {limit:.2f}× {name}: call {call}, device {device}")
    return verdicts


if __name__ == "__main__":
    sys.exit(main())
