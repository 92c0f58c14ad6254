"""How the time of `load`, `from_pretrained` and `fuse_` grows with the number of tensors, and the cost of verifying.

    python -m benchmarks.loading [--toy]

The layers are tiny, so that the time is all per-tensor overhead. It takes about a minute.
"""

import argparse
import functools
import gc
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

import qtensor

from . import common
from .common import Row

GROWTH, TARGET = 10, 12
LINEARS_PER_BLOCK = 7

Action = Callable[[], object]


def layers(count: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(count)))


def quantized(model: nn.Module) -> nn.Module:
    qtensor.quantize_(model, qtensor.Int8DynamicConfig())
    return model


def load(count: int, folder: Path) -> Action:
    if not folder.exists():
        qtensor.save(quantized(layers(count)), folder)
    return functools.partial(qtensor.load, layers(count), folder)


def from_pretrained(write: Callable[..., None], count: int, folder: Path) -> Action:
    from transformers import LlamaConfig, LlamaForCausalLM

    if not folder.exists():
        sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
        write(quantized(LlamaForCausalLM(LlamaConfig(num_hidden_layers=count // LINEARS_PER_BLOCK, **sizes))), folder)
    return functools.partial(qtensor.from_pretrained, folder)


def fuse(count: int, _: Path) -> Action:
    model = layers(count)
    return functools.partial(qtensor.fuse_, model, qtensor.AdamW8bit(model.parameters()))


CASES: dict[str, Callable[[int, Path], Action]] = {
    "load": load,
    "from_pretrained": functools.partial(from_pretrained, qtensor.save),
    "from_pretrained, compressed-tensors": functools.partial(from_pretrained, qtensor.export),
    "fuse_": fuse,
}


def measure(prepare: Callable[[int, Path], Action], count: int, folder: Path) -> float:
    action = prepare(count, folder)
    gc.collect()  # of the previous round's model. The collector stays on
    return common.seconds(action)


def verification(folder: Path, nbytes: int) -> Row:
    model = nn.Module()
    model.register_buffer("data", torch.randn(nbytes // 4))
    with qtensor.AsyncCheckpointer(qtensor.fuse_(model)) as checkpointer:
        checkpointer.save(folder / "run" / "1")
    actions = {
        str(flag): functools.partial(qtensor.latest_checkpoint, folder / "run", verify=flag) for flag in (True, False)
    }
    verified, skipped = common.median_times(actions, 3).values()
    return Row(
        "latest_checkpoint, s per GB in the page cache", verified / nbytes * 1e9, None, {"s with verify=False": skipped}
    )


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    small, rounds, nbytes = (7, 1, 2**20) if options.toy else (98, 5, 2**29)
    with tempfile.TemporaryDirectory() as root:
        for name, prepare in CASES.items():
            counts = small, GROWTH * small
            measures = [functools.partial(measure, prepare, count, Path(root, f"{name}-{count}")) for count in counts]
            few, many = map(statistics.median, common.interleave(measures, rounds))
            yield Row.ratio(f"{name}: {counts[1]} layers / {small}", many, few, "s", TARGET)
        yield verification(Path(root), nbytes)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
