"""The Python time of an int8 layer on the Triton backend, with the launcher stubbed. It needs Triton, but no GPU.

    python -m benchmarks.launch

The baseline is a float `F.linear` that is too small for its arithmetic to count, and never runs under autocast, which
would slow it. Both allocate CPU tensors.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.backends.compiler import GPUTarget

from qtensor import Int8Weight

from . import common
from .common import Row
from .gpu import stub_driver

_STATIC: dict[str, Any] = {"input_scale": 0.03, "zero_point": 7}


def _run(inputs: list[Tensor], weight: Tensor, autocasts: bool = False) -> None:
    with torch.autocast("cpu", enabled=autocasts):
        for x in inputs:
            F.linear(x, weight)


@torch.no_grad()
def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    stub_driver.install(GPUTarget("cuda", 90, 32), lambda source, metadata: lambda *arguments: None)
    token, pair, values = torch.randn(1, 1, 16), torch.randn(2, 1, 16), torch.randn(16, 16)
    calls = 2 if options.toy else 400
    cases = {
        "per-token": ([token] * calls, Int8Weight.from_float(values), False),
        "static": ([token] * calls, Int8Weight.from_float(values, **_STATIC), False),
        "under autocast": ([token] * calls, Int8Weight.from_float(values), True),
        "alternating shapes": ([token, pair] * (calls // 2), Int8Weight.from_float(values), False),
    }
    for name, (inputs, weight, autocasts) in cases.items():
        actions = {"ours": partial(_run, inputs, weight, autocasts), "float": partial(_run, inputs, values)}
        ours, baseline = (1e6 * seconds / calls for seconds in common.median_times(actions, 101).values())
        yield Row.ratio(f"Python time of a Triton layer / a tiny F.linear's, {name}", ours, baseline, "µs", 3)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
