"""The host time of an optimizer step on the Triton backend, with the launcher stubbed. It needs Triton, but no GPU.

    python -m benchmarks.step_launch

The 291 bf16 tensors are Llama-3-8B's, made small. The baseline is `torch.optim.AdamW(fused=True)`, with its two ops
replaced by empty functions, so only its Python counts. Every step finds its gradients at other addresses.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.optim import Optimizer
from triton.backends.compiler import GPUTarget

from qtensor import AdamW8bit, Lion8bit

from . import common
from .common import Row
from .gpu import stub_driver


def do_nothing(*arguments: object, **keywords: object) -> None:
    pass


def parameters(layers: int) -> list[nn.Parameter]:
    matrix, vector = (16, 256), (256,)
    shapes = [matrix, *([matrix] * 7 + [vector] * 2) * layers, vector, matrix]
    return [nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16)) for shape in shapes]


def step_seconds(optimizer: Optimizer) -> float:
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.zeros_like(param)
    start = time.thread_time()
    optimizer.step()
    return time.thread_time() - start


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    stub_driver.install(GPUTarget("cuda", 90, 32), lambda source, metadata: do_nothing)
    layers, rounds = (1, 3) if options.toy else (32, 301)
    baseline = torch.optim.AdamW(parameters(layers), fused=True)
    for name, make, target in (
        ("AdamW8bit", AdamW8bit, 1.0),
        ("AdamW8bit(fused=True)", partial(AdamW8bit, fused=True), 1.0),
        ("Lion8bit", Lion8bit, None),
    ):
        measures = [partial(step_seconds, each) for each in (make(parameters(layers)), baseline)]
        with mock.patch.multiple(torch, _fused_adamw_=do_nothing, _foreach_add_=do_nothing):
            ours, theirs = map(statistics.median, common.interleave(measures, rounds))
        yield Row.ratio(f"Host time of a step / fused AdamW's, {name}", 1e3 * ours, 1e3 * theirs, "ms", target)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
