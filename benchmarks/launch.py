"""The Python time of an int8 layer on the Triton backend, with the launcher stubbed. It needs Triton, but no GPU.

    python -m benchmarks.launch

The baseline is a float `F.linear` that is too small for its arithmetic to count. Both allocate CPU tensors.
"""

import argparse
import timeit
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from triton.backends.compiler import GPUTarget

from qtensor import Int8Weight

from . import common
from .common import Row
from .gpu import stub_driver


@torch.no_grad()
def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    stub_driver.install(GPUTarget("cuda", 90, 32), lambda source, metadata: lambda *arguments: None)
    x, values, calls = torch.randn(1, 1, 16), torch.randn(16, 16), 2 if options.toy else 200
    for name, mode in {"per-token": {}, "static": {"input_scale": 0.03, "zero_point": 7}}.items():
        weights = {"ours": Int8Weight.from_float(values, **mode), "float": values}  # type: ignore[arg-type]
        actions = {
            key: partial(timeit.timeit, partial(F.linear, x, each), number=calls) for key, each in weights.items()
        }
        ours, baseline = (1e6 * seconds / calls for seconds in common.median_times(actions, 201).values())
        yield Row.ratio(f"Python time of a Triton layer / a tiny F.linear's, {name}", ours, baseline, "µs", 4)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
