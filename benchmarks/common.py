"""What the benchmarks share: the model, the text, timing, memory readings and reporting."""

import argparse
import ctypes
import functools
import gc
import json
import platform
import pydoc_data.topics
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M"


class Row(NamedTuple):
    """One result, with its target and the peers' results. Lower is better."""

    measure: str
    ours: float
    target: float | None = None
    peers: Mapping[str, float] = {}

    @classmethod
    def ratio(cls, measure: str, ours: float, baseline: float, unit: str, target: float | None = None) -> "Row":
        """A row for `ours / baseline` that also shows the two values."""
        return cls(measure, ours / baseline, target, {f"our {unit}": ours, f"baseline {unit}": baseline})

    def __str__(self) -> str:
        verdict = "" if self.target is None else f"≤ {self.target:g} {'met' if self.ours <= self.target else 'MISSED'}"
        peers = ", ".join(f"{name} {figure:.3g}" for name, figure in self.peers.items())
        return f"{self.measure:66} {self.ours:8.3g}  {verdict:16} {peers}".rstrip()


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--toy", action="store_true", help="rehearse at a tiny size, with no downloads")
    options.add_argument("--no-peers", action="store_true", help="skip torchao and bitsandbytes, which are slow")
    options.add_argument(
        "--calibration", type=Path, help="text to calibrate on (the published figures: WikiText-2 valid)"
    )
    options.add_argument("--evaluation", type=Path, help="text to evaluate on (the published figures: WikiText-2 test)")
    options.add_argument("--output", type=Path, default=Path("build"), help="the folder for results and charts")
    return options


def run(benchmark: Callable[[argparse.Namespace], Iterable[Row]], arguments: argparse.ArgumentParser) -> None:
    """Print each row as it is measured, and save the rows as JSON in the --output folder."""
    options = arguments.parse_args()
    print(machine(), flush=True)
    options.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for row in benchmark(options):
        print(row, flush=True)
        rows.append(row)
        (options.output / f"{Path(sys.argv[0]).stem}.json").write_text(json.dumps(rows))


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({vectors}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def interleave(
    measures: Sequence[Callable[[], Any]], rounds: int, *, warmup: int = 1, flip: bool = False
) -> list[list[Any]]:
    """Collect each measure's results, calling them in turn so that a change in the machine's speed affects all alike.

    The first `warmup` rounds are discarded. With `flip`, the order reverses every round.
    """
    samples: list[list[Any]] = [[] for _ in measures]
    for turn in range(warmup + rounds):
        for index in range(len(measures))[:: -1 if flip and turn % 2 else 1]:
            samples[index].append(measures[index]())
    return [results[warmup:] for results in samples]


def median_times(actions: Mapping[str, Callable[[], object]], rounds: int, *, flip: bool = False) -> dict[str, float]:
    """The median seconds that each action takes, when they are interleaved."""
    samples = interleave([functools.partial(seconds, action) for action in actions.values()], rounds, flip=flip)
    return dict(zip(actions, map(statistics.median, samples), strict=True))


def column_medians(samples: Iterable[Sequence[float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def tiny_llama(hidden_size: int = 64, seed: int = 0) -> Any:
    """A 2-layer Llama with a vocabulary of bytes."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": hidden_size, "intermediate_size": 4 * hidden_size, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))


def language_model(toy: bool, name: str = MODEL, dtype: torch.dtype = torch.float32) -> Any:
    from transformers import AutoModelForCausalLM

    return (tiny_llama().to(dtype) if toy else AutoModelForCausalLM.from_pretrained(name, dtype=dtype)).eval()


@functools.cache
def python_manual() -> str:
    return "\n".join(pydoc_data.topics.topics.values())


def texts(options: argparse.Namespace) -> tuple[str, str]:
    """The calibration and evaluation texts. Without files, they are the two halves of Python's own manual."""
    middle = len(python_manual()) // 2
    calibration = options.calibration.read_text() if options.calibration else python_manual()[:middle]
    return calibration, options.evaluation.read_text() if options.evaluation else python_manual()[middle:]


def token_rows(text: str, rows: int, toy: bool, name: str = MODEL, length: int = 256) -> Tensor:
    from transformers import AutoTokenizer

    ids = list(text.encode()) if toy else AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    rows = min(rows, 2 if toy else rows, len(ids) // length)
    return torch.tensor(ids[: rows * length]).view(rows, length)


def resident_bytes(field: str = "RssAnon", process: int | str = "self") -> int:
    """A field of a process's memory use. It is read from /proc, so on Linux only."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_growth(action: Callable[[], object]) -> int:
    """The bytes by which the resident size peaks above its present value while `action` runs."""
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident_bytes("VmRSS")
    action()
    return resident_bytes("VmHWM") - before


def release_freed_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
