"""The speed and size of SGD8bit, Lion8bit and Muon8bit on SmolLM2-135M, compared with PyTorch's fastest in fp32.

    python -m benchmarks.other_optimizers

PyTorch has no Lion. A fused one would move the bytes that fused SGD with momentum does, so that is its baseline.
Muon gets the matrices of the decoder's layers.
"""

import argparse
import functools
from collections.abc import Callable, Iterator

import torch

from qtensor import Lion8bit, Muon8bit, SGD8bit

from . import common, peers
from .common import Row
from .optimizer import bytes_per_parameter, model_shapes, optimizer_on


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    yield from sgd_and_lion_rows(model_shapes(options.toy))
    matrices, _ = peers.hidden_matrices(common.language_model(options.toy))
    shapes = [matrix.shape for matrix in matrices]
    ours, theirs = optimizer_on(shapes, Muon8bit), optimizer_on(shapes, torch.optim.Muon)
    times = common.median_times({"ours": ours.step, "fp32": theirs.step}, 7, flip=True)
    yield Row.ratio("Muon8bit step time / torch.optim.Muon's", times["ours"], times["fp32"], "s", 1.05)
    yield Row("Muon8bit state bytes per parameter", bytes_per_parameter(ours), 1.03)


def sgd_and_lion_rows(shapes: list[tuple[int, ...]]) -> Iterator[Row]:
    def fastest_sgd(momentum: float) -> torch.optim.Optimizer:
        sgd = functools.partial(torch.optim.SGD, momentum=momentum)
        kinds = [functools.partial(sgd, fused=True), functools.partial(sgd, foreach=True)]
        candidates = {str(index): optimizer_on(shapes, kind) for index, kind in enumerate(kinds)}
        times = common.median_times({name: each.step for name, each in candidates.items()}, 3)
        return candidates[min(times, key=times.__getitem__)]

    baseline = fastest_sgd(0.9)
    makers: dict[str, Callable] = {"SGD8bit": functools.partial(SGD8bit, momentum=0.9), "Lion8bit": Lion8bit}
    for name, make in makers.items():
        ours = optimizer_on(shapes, make)
        times = common.median_times({"ours": ours.step, "fp32": baseline.step}, 21)
        yield Row.ratio(f"{name} step time / the fastest fp32 SGD's", times["ours"], times["fp32"], "s", 1.0)
        yield Row(f"{name} state bytes per parameter", bytes_per_parameter(ours), 1.03)
    del baseline, ours
    times = common.median_times({"ours": optimizer_on(shapes, SGD8bit).step, "fp32": fastest_sgd(0).step}, 21)
    yield Row.ratio("SGD8bit step time / the fastest fp32 SGD's, no momentum", times["ours"], times["fp32"], "s", 1.0)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
