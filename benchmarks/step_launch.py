"""The host time of an optimizer step on the Triton backend, with the launcher stubbed. It needs Triton, but no GPU.

    python -m benchmarks.step_launch

The 291 bf16 tensors are Llama-3-8B's, made small. Every step finds its gradients at other addresses.

The baseline is `torch.optim.AdamW(fused=True)`. Its kernel is told to skip the step, so its Python, argument parsing
and dispatch count, and no arithmetic does. What only a GPU can time is left out on both sides: the launches, the
upload of our table, and PyTorch's checks in CUDA's kernel and its op that counts steps.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any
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
    fused_adamw, found_inf = torch._fused_adamw_, torch.ones(())

    def skip(*arguments: Any, **keywords: Any) -> None:
        keywords["found_inf"] = found_inf
        fused_adamw(*arguments, **keywords)

    for name, make, op, target in (
        ("fused AdamW's, AdamW8bit", AdamW8bit, skip, 1.0),
        ("fused AdamW's Python alone, AdamW8bit", AdamW8bit, do_nothing, None),
        ("fused AdamW's, Lion8bit", Lion8bit, skip, None),
    ):
        measures = [partial(step_seconds, each) for each in (make(parameters(layers)), baseline)]
        with mock.patch.multiple(torch, _fused_adamw_=op, _foreach_add_=do_nothing):
            ours, theirs = map(statistics.median, common.interleave(measures, rounds))
        yield Row.ratio(f"Host time of a step / {name}", 1e3 * ours, 1e3 * theirs, "ms", target)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
