"""The int8 matrix product on tensor cores, with the zero point, scales and bias applied as each tile is stored.

Taking the zero point from the activations would overflow int8, so it is taken from the sums instead, times each
weight row's total. The depth is compiled in: a model has few, and a known depth needs no masks in the inner loop.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl

from .. import reference
from .floats import load_floats, narrow
from .runtime import ceil_div, launch, target_of
from .tiles import choose_tile, count_tiles, has_int8_cores

# Up to here the tensor cores mostly wait for the weights, and total their rows for free. Beyond, a kernel of its own
# does that once for all tiles.
_MOST_TOKENS_FOR_FUSED_TOTALS = 64
_TOTALS_HEIGHT, _TOTALS_WIDTH = 8, 1024

_GROUP = tl.constexpr(8)  # rows of tiles that advance together, so that their operands stay in the L2 cache


def int8_matmul(
    x_codes: Tensor,
    x_scale: Tensor,
    zero_point: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    (tokens, depth), channels, device = x_codes.shape, codes.shape[0], x_codes.device
    target = target_of(device)
    if not has_int8_cores(target):
        return reference.int8_matmul(x_codes, x_scale, zero_point, codes, scale, bias, dtype)
    x_codes, codes = _depth_major(x_codes), _depth_major(codes)
    totals = None
    if zero_point is not None and tokens > _MOST_TOKENS_FOR_FUSED_TOTALS:
        totals = _row_totals(codes, zero_point)
    output = scale.new_empty((tokens, channels), dtype=dtype)
    tile = choose_tile(target, tokens, channels)
    launch(
        _matmul_kernel,
        count_tiles(tile, tokens, channels),
        device,
        *(x_codes, x_scale, zero_point, codes, scale.contiguous(), totals),
        *(None if bias is None else bias.contiguous(), output),
        *(tokens, channels, x_codes.stride(0), x_scale.stride(0), codes.stride(0)),
        *(depth, tile.tokens, tile.channels, tile.depth, tile.unroll),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


def _depth_major(matrix: Tensor) -> Tensor:
    """Tensor cores take int8 in no other layout."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _row_totals(codes: Tensor, zero_point: Tensor) -> Tensor:
    """Or zeros if the zero point is 0, which only the device knows."""
    channels, depth = codes.shape
    totals = zero_point.new_empty(channels)
    arguments = codes, zero_point, totals, channels, codes.stride(0), depth, _TOTALS_HEIGHT, _TOTALS_WIDTH
    launch(_totals_kernel, ceil_div(channels, _TOTALS_HEIGHT), codes.device, *arguments)
    return totals


@triton.jit
def _row_starts(matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Rows past the end repeat the last, and so need no mask."""
    return matrix + tl.minimum(row, rows - 1).to(tl.int64) * stride


@triton.jit
def _load_slice(starts: tl.tensor, columns: tl.tensor, DEPTH: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if DEPTH % WIDTH == 0:
        return tl.load(starts + columns)
    else:
        return tl.load(starts + columns, columns < DEPTH, other=0)


@triton.jit
def _totals_kernel(
    weight: tl.tensor,
    zero_point: tl.tensor,
    totals: tl.tensor,
    channels: tl.tensor,
    weight_stride: tl.tensor,
    DEPTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    starts = _row_starts(weight, channel, channels, weight_stride)[:, None]
    sums = tl.zeros((HEIGHT, WIDTH), tl.int32)
    if tl.load(zero_point) != 0:
        for start in range(0, DEPTH, WIDTH):
            sums += _load_slice(starts, tl.arange(0, WIDTH)[None, :] + start, DEPTH, WIDTH).to(tl.int32)
    tl.store(totals + channel, tl.sum(sums, axis=1), channel < channels)


@triton.jit
def _tile_position(rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    group, member = tl.program_id(0) // (columns * _GROUP), tl.program_id(0) % (columns * _GROUP)
    height = tl.minimum(rows - group * _GROUP, _GROUP)
    return group * _GROUP + member % height, member // height


@triton.jit(do_not_specialize=["tokens", "x_scale_stride"])
def _matmul_kernel(
    x: tl.tensor,
    x_scale: tl.tensor,
    zero_point: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    totals: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    x_stride: tl.tensor,
    x_scale_stride: tl.tensor,
    weight_stride: tl.tensor,
    DEPTH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    tile_row, tile_column = _tile_position(tl.cdiv(tokens, TILE_TOKENS), tl.cdiv(channels, TILE_CHANNELS))
    token = tile_row.to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    channel = tile_column * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    x_starts = _row_starts(x, token, tokens, x_stride)[:, None]
    weight_starts = _row_starts(weight, channel, channels, weight_stride)[None, :]

    sums = tl.zeros((TILE_TOKENS, TILE_CHANNELS), tl.int32)
    row_totals = tl.zeros((TILE_TOKENS, TILE_CHANNELS), tl.int32)
    for start in tl.range(0, DEPTH, TILE_DEPTH, loop_unroll_factor=UNROLL):
        columns = tl.arange(0, TILE_DEPTH) + start
        weights = _load_slice(weight_starts, columns[:, None], DEPTH, TILE_DEPTH)
        sums = tl.dot(_load_slice(x_starts, columns[None, :], DEPTH, TILE_DEPTH), weights, sums, out_dtype=tl.int32)
        if zero_point is not None and totals is None:
            ones = tl.full((TILE_TOKENS, TILE_DEPTH), 1, tl.int8)
            row_totals = tl.dot(ones, weights, row_totals, out_dtype=tl.int32)

    if totals is not None:
        row_totals = tl.load(totals + channel, channel < channels)[None, :]
    if zero_point is not None:
        sums -= tl.load(zero_point) * row_totals
    token_scale = tl.load(x_scale + token * x_scale_stride, token < tokens)
    values = sums.to(tl.float32) * (token_scale[:, None] * tl.load(scale + channel, channel < channels)[None, :])
    if bias is not None:
        values += load_floats(bias + channel, channel < channels)[None, :]
    inside = (token < tokens)[:, None] & (channel < channels)[None, :]
    tl.store(output + token[:, None] * channels + channel[None, :], narrow(values, output.dtype.element_ty), inside)
