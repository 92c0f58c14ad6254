"""The block Hadamard rotation of a chunk of a row, or of several rows, in registers."""

import triton
import triton.language as tl

from ..hadamard import BUTTERFLY_GAIN
from .floats import bits_of, from_bits

_BUTTERFLY_GAIN = tl.constexpr(BUTTERFLY_GAIN)


def count_stages(rotation: int) -> int:
    return rotation.bit_length() - 1


@triton.jit
def _butterfly(values: tl.tensor, columns: tl.tensor, K: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    # A pair's integer sum minus one element is the other. That compiles to a register move or one warp shuffle.
    pairs = tl.reshape(bits_of(values), (values.numel // (2 * HALF), 2, HALF))
    partners = from_bits(tl.sum(pairs, axis=1, keep_dims=True) - pairs)
    signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, :, None]
    mixed = tl.reshape(tl.fma(from_bits(pairs), signs, partners), values.shape) * _BUTTERFLY_GAIN
    if K % (2 * HALF):
        mixed = tl.where(columns < K - K % (2 * HALF), mixed, values)
    return mixed


@triton.jit
def rotate(values: tl.tensor, columns: tl.tensor, K: tl.constexpr, STAGES: tl.constexpr) -> tl.tensor:
    for stage in tl.static_range(STAGES):
        values = _butterfly(values, columns, K, 1 << stage)
    return values
