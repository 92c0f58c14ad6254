"""The steps that the int8 GEMM kernels share. K is a compile-time constant, so the inner loop needs no masks.

Subtracting the zero point from the activations would overflow int8, so the kernels subtract it times each weight row's
sum. With few tokens a tile has rows to spare, and one of them holds ones: its outputs are those sums, at no cost.
"""

import triton
import triton.language as tl
from triton.language.target_info import current_target

from .floats import load_floats, narrow
from .runtime import INTERPRETED
from .tiles import SLOW_INT8_ARCHS

_GROUP_M = tl.constexpr(8)  # rows of tiles that advance together, so that their operands stay in the L2 cache
_SLOW_INT8_ARCHS = tl.constexpr(SLOW_INT8_ARCHS)
_FLOAT_CODES = tl.constexpr(tl.float32 if INTERPRETED else tl.bfloat16)  # the interpreter cannot multiply bf16


@triton.constexpr_function
def _multiplies_floats() -> bool:
    target = current_target()  # for which the kernel is being compiled
    return target is not None and target.arch in _SLOW_INT8_ARCHS.value


@triton.jit
def zero_sums(HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """What `add_product` adds to: int32, or fp32 on a card whose int8 rate is poor."""
    return tl.zeros((HEIGHT, WIDTH), tl.float32 if _multiplies_floats() else tl.int32)


@triton.jit
def add_product(sums: tl.tensor, x_codes: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """bf16 holds every code, and fp32 every sum below 2²⁴."""
    if sums.dtype == tl.float32:
        return tl.dot(x_codes.to(_FLOAT_CODES), weights.to(_FLOAT_CODES), sums)
    else:
        return tl.dot(x_codes, weights, sums, out_dtype=tl.int32)


@triton.jit
def tile_position(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    group, index = tile // (columns * _GROUP_M), tile % (columns * _GROUP_M)
    height = tl.minimum(rows - group * _GROUP_M, _GROUP_M)
    return group * _GROUP_M + index % height, index // height


@triton.jit
def row_starts(matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Pointers to the rows. Rows past the end repeat the last one, and so need no mask."""
    return matrix + tl.minimum(row, rows - 1).to(tl.int64) * stride


@triton.jit
def load_slice(starts: tl.tensor, columns: tl.tensor, K: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if K % WIDTH == 0:
        return tl.load(starts + columns)
    else:
        return tl.load(starts + columns, columns < K, other=0)


@triton.jit
def multiply(
    x_starts: tl.tensor, weight_starts: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, UNROLL: tl.constexpr
) -> tl.tensor:
    """Compute a tile of int32 sums, from pointers to the rows of both operands."""
    sums = zero_sums(x_starts.shape[0], weight_starts.shape[0])
    for start in tl.range(0, K, BLOCK_K, loop_unroll_factor=UNROLL):
        columns = tl.arange(0, BLOCK_K) + start
        weights = load_slice(weight_starts[None, :], columns[:, None], K, BLOCK_K)
        sums = add_product(sums, load_slice(x_starts[:, None], columns[None, :], K, BLOCK_K), weights)
    return sums.to(tl.int32)


@triton.jit
def subtract_last_row(sums: tl.tensor, zero_point: tl.tensor) -> tl.tensor:
    """Correct a tile for the zero point, given that its last token is all ones."""
    is_last = tl.arange(0, sums.shape[0]) == sums.shape[0] - 1
    return sums - tl.load(zero_point) * tl.sum(tl.where(is_last[:, None], sums, 0), axis=0)[None, :]


@triton.jit
def store_outputs(
    output: tl.tensor,
    sums: tl.tensor,
    token_scale: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    token: tl.tensor,
    is_token: tl.tensor,
    channel: tl.tensor,
    N: tl.tensor,
) -> None:
    """Apply the scales and the bias to a tile of sums, and store it."""
    values = sums.to(tl.float32) * (token_scale[:, None] * tl.load(scale + channel, channel < N)[None, :])
    if bias is not None:
        values += load_floats(bias + channel, channel < N)[None, :]
    mask = is_token[:, None] & (channel < N)[None, :]
    tl.store(output + token[:, None] * N + channel[None, :], narrow(values, output.dtype.element_ty), mask)


@triton.jit
def finish_tile(
    output: tl.tensor,
    sums: tl.tensor,
    x_scale: tl.tensor,
    x_scale_stride: tl.tensor,
    zero_point: tl.tensor,
    row_sums: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> None:
    """The epilogue of a dense GEMM. Without row sums, any zero point has been dealt with."""
    if row_sums is not None:
        sums -= tl.load(zero_point) * tl.load(row_sums + channel, channel < N)[None, :]
    token_scale = tl.load(x_scale + token * x_scale_stride, token < M)
    store_outputs(output, sums, token_scale, scale, bias, token, token < M, channel, N)
