"""The first run on a GPU: the tests, the benchmark and a sweep of GEMM kernels, in under 8 minutes.

Each part has its own process and time limit, so a crash or a hang costs only that part. Every line is printed and
saved as it comes. With TRITON_INTERPRET=1, this rehearses at toy size.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import NamedTuple

_ROOT = Path(__file__).parents[2]

# Seconds, 470 in all. A stage also gets the time that earlier ones have left.
TIME_LIMITS = {"tests": 150, "quantizers": 35, "linear": 70, "experts": 30, "decode": 60, "sweep": 65, "optimizer": 60}


class Stage(NamedTuple):
    name: str
    seconds: float
    commands: list[list[str]]  # Python's arguments, for processes that run at the same time


def test_commands() -> list[list[str]]:
    """One process for each file, since the tests spend most of their time compiling on one core."""
    signs = "mark.gpu", "(backend", "(device", '"device")'  # the marker, and the fixtures that bring it
    files = [path for path in sorted(_ROOT.glob("tests/**/test_*.py")) if _mentions(path, signs)]
    return [["-m", "pytest", "-m", "gpu", "-v", "--no-header", "--tb=short", str(path)] for path in files]


def _mentions(path: Path, signs: Sequence[str]) -> bool:
    text, is_kernel_test = path.read_text(), "kernels" in path.relative_to(_ROOT).parts and path.parent.name != "npu"
    return any(sign in text for sign in (signs if is_kernel_test else signs[:1]))


def run_stages(stages: Sequence[Stage], write: Callable[[str], None]) -> list[str]:
    """Run every stage, whatever happens to the others, and describe each failure."""
    failures, deadline = [], time.monotonic()
    for name, seconds, commands in stages:
        deadline += seconds
        write(f"\n== {name}\n")
        processes = [*map(_start, commands)]
        with ThreadPoolExecutor(len(commands)) as pool:
            try:
                wait([pool.submit(_relay, each, write) for each in processes], deadline - time.monotonic())
                statuses = [process.poll() for process in processes]
            finally:  # also after Ctrl-C, which does not reach their sessions
                for process in processes:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # with any ranks that it has started
        for command, status in zip(commands, statuses, strict=True):
            if status != 0:
                problem = "ran out of time" if status is None else f"failed with status {status}"
                failures.append(f"{name}: {command[-1]} {problem}")
    return failures


def _start(command: list[str]) -> subprocess.Popen:
    arguments = sys.executable, "-u", *command
    return subprocess.Popen(arguments, cwd=_ROOT, stdout=PIPE, stderr=STDOUT, start_new_session=True)


def _relay(process: subprocess.Popen, write: Callable[[str], None]) -> None:
    with process:
        for line in process.stdout or ():
            write(line.decode(errors="replace"))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TIME_LIMITS, default=TIME_LIMITS, help="run just these stages")
    parser.add_argument("--no-peers", action="store_true", help="leave out torchao and bitsandbytes")
    parser.add_argument("--output", type=Path, default=Path("build"), help="the folder for gpu.log")
    options, started = parser.parse_args(), time.monotonic()

    table = ["-m", "benchmarks.gpu.table", *["--no-peers"] * options.no_peers]
    stretch = sum(TIME_LIMITS.values()) / sum(TIME_LIMITS[name] for name in options.only)
    stages = [
        Stage(name, stretch * TIME_LIMITS[name], test_commands() if name == "tests" else [[*table, name]])
        for name in options.only
    ]
    options.output.mkdir(parents=True, exist_ok=True)
    with open(options.output / "gpu.log", "w") as log:

        def write(text: str) -> None:
            for file in (sys.stdout, log):
                print(text, end="", file=file, flush=True)

        failures = run_stages(stages, write)
        summary = f"{len(failures)} parts failed. The run took {time.monotonic() - started:.0f} s."
        write("\n".join(["", *failures, summary, ""]))
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
