"""The first run on a GPU: the tests, the benchmark and a sweep of GEMM kernels, in under 10 minutes.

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

# Seconds, 560 in all. A stage also gets the time that earlier ones have left, so those that matter least come last.
TIME_LIMITS = {
    "tests": 150,
    "linear": 85,
    "decode": 50,
    "optimizer": 45,
    "lora": 45,
    "moe": 45,
    "cache": 30,
    "experts": 25,
    "quantizers": 25,
    "bf16-matmul": 30,
    "sweep": 30,
}
_TABLE_ARGUMENTS = {"bf16-matmul": ["--bf16-matmul", "linear"]}
_SECONDS_TO_REPORT = 10  # for a process that is interrupted at its limit: only then does pytest describe its failures


class Stage(NamedTuple):
    name: str
    seconds: float
    commands: list[list[str]]  # Python's arguments, for processes that run at the same time


def test_commands() -> list[list[str]]:
    """A run of pytest for each file, since the tests spend most of their time compiling on one core."""
    signs = "mark.gpu", "(backend", "(device", '"device")'  # the marker, and the fixtures that bring it
    files = [path for path in sorted(_ROOT.glob("tests/**/test_*.py")) if _mentions(path, signs)]
    pytest = ["-m", "pytest", "-m", "gpu", "-v", "--no-header", "--tb=short"]
    workers = {path: 4 if path.parent.name == "gpu" else 0 for path in files}  # whole workflows take the longest
    return [[*pytest, f"--numprocesses={count}", str(path)] for path, count in workers.items()]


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
                relays = [pool.submit(_relay, each, write) for each in processes]
                wait(relays, deadline - time.monotonic())
                statuses = [process.poll() for process in processes]
                _signal(processes, signal.SIGINT)
                wait(relays, _SECONDS_TO_REPORT)
            finally:  # also after Ctrl-C, which does not reach their sessions
                _signal(processes, signal.SIGKILL)
        for command, status in zip(commands, statuses, strict=True):
            if status != 0:
                problem = "ran out of time" if status is None else f"failed with status {status}"
                failures.append(f"{name}: {command[-1]} {problem}")
    return failures


def _signal(processes: Sequence[subprocess.Popen], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)  # with any ranks that it has started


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
    commands = {name: [[*table, *_TABLE_ARGUMENTS.get(name, [name])]] for name in TIME_LIMITS}
    commands["tests"] = test_commands()
    stages = [Stage(name, stretch * TIME_LIMITS[name], commands[name]) for name in options.only]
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
