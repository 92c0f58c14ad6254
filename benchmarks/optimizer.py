"""The optimizer's speed and size on SmolLM2-135M, compared with fused fp32 AdamW.

python -m benchmarks.optimizer
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence

import torch

from qtensor import AdamW8bit, Int8DynamicConfig, quantize_

from . import common, peers
from .common import Row
from .memory_floor import moving_bytes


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


def first_iteration() -> None:
    """Print the time of a small int8 layer's first forward pass and an optimizer's first step."""
    layer = torch.nn.Sequential(torch.nn.Linear(576, 1536))
    quantize_(layer, Int8DynamicConfig())
    optimizer = optimizer_on([(1536, 576), (576,)], AdamW8bit)
    print(common.seconds(lambda: (layer(torch.randn(64, 576)), optimizer.step())))


def start_up_times() -> list[float]:
    """In two processes, of which the first finds no compiled kernel."""
    command = [sys.executable, "-c", "from benchmarks.optimizer import first_iteration; first_iteration()"]
    with tempfile.TemporaryDirectory() as cache:
        return [float(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache})) for _ in range(2)]


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    shapes = model_shapes(options.toy)
    baseline, ours = optimizer_on(shapes, peers.fused_adamw), optimizer_on(shapes, AdamW8bit)
    theirs = {}
    for name, make in {} if options.no_peers else peers.optimizers().items():
        times = common.median_times({"fp32": baseline.step, name: optimizer_on(shapes, make).step}, 2)
        theirs[name] = times[name] / times["fp32"]
    in_bf16 = optimizer_on(shapes, AdamW8bit, torch.bfloat16)
    floor = moving_bytes(sum(map(math.prod, shapes)))
    times = common.median_times({"fp32": baseline.step, "ours": ours.step, "bf16": in_bf16.step, "floor": floor}, 21)
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    yield Row("Step time / fused fp32 AdamW's", times["ours"] / times["fp32"], 0.68 if has_avx512 else 1.0, theirs)
    yield Row("Step time / a loop's that only moves its bytes", times["ours"] / times["floor"], 1.15)
    yield Row("Step time / fused fp32 AdamW's, bf16 parameters", times["bf16"] / times["fp32"], 0.7)
    yield Row("Fused fp32 AdamW's step, ms", 1e3 * times["fp32"])

    for shape in ([64, 64], [576]):
        small = [shape] * (20 if options.toy else 2000)
        steps = {"fp32": optimizer_on(small, peers.fused_adamw).step, "ours": optimizer_on(small, AdamW8bit).step}
        times = common.median_times(steps, 41)
        yield Row(f"Step time / fused fp32 AdamW's, 2,000 tensors of shape {shape}", times["ours"] / times["fp32"], 1.0)

    yield Row("State bytes per parameter", bytes_per_parameter(ours), 2.05, {"fp32": bytes_per_parameter(baseline)})
    first, second = start_up_times()
    yield Row.ratio("First forward and step: a second process / the first", second, first, "s", 0.1)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
