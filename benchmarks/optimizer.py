"""The optimizer's speed and size on SmolLM2-135M, compared with fused fp32 AdamW.

python -m benchmarks.optimizer
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence

import torch

from qtensor import AdamW8bit

from . import common, peers
from .common import Row


def model_shapes(toy: bool) -> list[tuple[int, ...]]:
    return [tuple(param.shape) for param in common.language_model(toy).parameters()]


def optimizer_on(
    shapes: Sequence[Sequence[int]], make: Callable[..., torch.optim.Optimizer], dtype: torch.dtype = torch.float32
) -> torch.optim.Optimizer:
    params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return make(params)


def bytes_per_parameter(optimizer: torch.optim.Optimizer) -> float:
    total = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
    return total / sum(param.numel() for param in optimizer.state)


def first_step(shapes: Sequence[Sequence[int]]) -> None:
    print(common.seconds(optimizer_on(shapes, AdamW8bit).step))


def cold_start(shapes: Sequence[Sequence[int]]) -> float:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", f"from benchmarks.optimizer import first_step; first_step({shapes})"]
        return float(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}))


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    shapes = model_shapes(options.toy)
    baseline, ours = optimizer_on(shapes, peers.fused_adamw), optimizer_on(shapes, AdamW8bit)
    theirs = {}
    for name, make in {} if options.no_peers else peers.optimizers().items():
        times = common.median_times({"fp32": baseline.step, name: optimizer_on(shapes, make).step}, 2)
        theirs[name] = times[name] / times["fp32"]
    in_bf16 = optimizer_on(shapes, AdamW8bit, torch.bfloat16)
    times = common.median_times({"fp32": baseline.step, "ours": ours.step, "bf16": in_bf16.step}, 21)
    yield Row("Step time / fused fp32 AdamW's", times["ours"] / times["fp32"], 0.65, theirs)
    yield Row("Step time / fused fp32 AdamW's, bf16 parameters", times["bf16"] / times["fp32"], 1.0)
    yield Row("Fused fp32 AdamW's step, ms", 1e3 * times["fp32"])

    for shape in ([64, 64], [576]):
        small = [shape] * (20 if options.toy else 2000)
        steps = {"fp32": optimizer_on(small, peers.fused_adamw).step, "ours": optimizer_on(small, AdamW8bit).step}
        times = common.median_times(steps, 41)
        yield Row(f"Step time / fused fp32 AdamW's, 2,000 tensors of shape {shape}", times["ours"] / times["fp32"], 1.0)

    yield Row("State bytes per parameter", bytes_per_parameter(ours), 2.05, {"fp32": bytes_per_parameter(baseline)})
    yield Row("First step with a cold cache, s", cold_start(shapes), 15)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
