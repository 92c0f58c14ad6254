"""Peak memory growth while stepping, saving, loading and quantizing, at the usual size and at ten times it.

    python -m benchmarks.memory

It reads /proc, so it needs Linux, and about 18 GB of memory.
"""

import argparse
import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed.checkpoint as dcp

from qtensor import AdamW8bit, Int8StaticConfig, quantize_

from . import common
from .common import Row
from .optimizer import model_shapes, optimizer_on

WORKING_SET_CAP = 500  # MB, beyond the int8 copy and what the model's own forward pass takes


def optimizer_rows(shapes: Sequence[Sequence[int]], label: str) -> Iterator[Row]:
    optimizer = optimizer_on(shapes, AdamW8bit, torch.bfloat16)
    optimizer.step()
    as_floats = 8 * sum(param.numel() for param in optimizer.state)

    def load(folder: str) -> None:
        dcp.load(state := optimizer.state_dict(), checkpoint_id=folder)
        optimizer.load_state_dict(state)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        actions: dict[str, Callable[[], object]] = {
            "step": optimizer.step,
            "dcp.save": lambda: dcp.save(optimizer.state_dict(), checkpoint_id=folder),
            "dcp.load": lambda: load(folder),
        }
        for name, action in actions.items():
            yield Row(
                f"Peak growth in {name} / the state as floats, {label}", common.peak_growth(action) / as_floats, 0.3
            )


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    shapes = model_shapes(options.toy)
    yield from optimizer_rows(shapes, "SmolLM2-135M")
    yield from optimizer_rows(shapes * 10, "ten times that")
    yield from quantize_rows(options)


def quantize_rows(options: argparse.Namespace) -> Iterator[Row]:
    # Import torchao and numba now, so that they do not count toward the working set.
    quantize_(torch.nn.Linear(8, 8), Int8StaticConfig([torch.randn(64, 8)]))
    rows = common.token_rows(common.texts(options)[0], 8, options.toy)
    for repeats in (1, 10):
        model, batches = common.language_model(options.toy), list(rows.split(2)) * repeats
        with torch.no_grad():
            model(batches[0])  # so that its weights are read from disk
            forward = common.peak_growth(functools.partial(model, batches[0]))
        int8_copy = sum(parameter.numel() for parameter in model.model.layers.parameters())
        growth = common.peak_growth(functools.partial(quantize_, model, Int8StaticConfig(batches)))
        working_set = (growth - forward - int8_copy) / 1e6
        yield Row(f"Working set of quantize_ with {len(batches)} batches, MB", working_set, WORKING_SET_CAP)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
