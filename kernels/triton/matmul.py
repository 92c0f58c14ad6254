"""The int8 GEMM on tensor cores, with the zero point, scales and bias applied in its epilogue.

Subtracting the zero point from the activations would overflow int8, so the epilogue subtracts it times each weight
row's sum. K is a compile-time constant: a model has few distinct values, and the inner loop then needs no masks.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl

from .. import reference
from ..activations import Int8Input
from .floats import load_floats, narrow
from .runtime import ceil_div, launch, target_of
from .tiles import choose_tile, count_tiles, has_int8_cores

# Up to this M the GEMM is memory-bound, so it sums the weight rows for free. Above it, a separate kernel does so once.
_MAX_M_FOR_FUSED_ROW_SUMS = 64
_ROW_SUMS_HEIGHT, _ROW_SUMS_WIDTH = 8, 1024

_GROUP_M = tl.constexpr(8)  # rows of tiles that advance together, so that their operands stay in the L2 cache


def int8_matmul(x: Int8Input, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x_codes, x_scale, zero_point = x
    (M, K), N, device = x_codes.shape, codes.shape[0], x_codes.device
    target = target_of(device)
    if not has_int8_cores(target):
        return reference.int8_matmul(x, codes, scale, bias, dtype)
    x_codes, codes = _k_major(x_codes), _k_major(codes)
    row_sums = None
    if zero_point is not None and M > _MAX_M_FOR_FUSED_ROW_SUMS:
        row_sums = _row_sums(codes, zero_point)
    output = scale.new_empty((M, N), dtype=dtype)
    tile = choose_tile(target, M, N)
    launch(
        _matmul_kernel,
        count_tiles(tile, M, N),
        device,
        *(x_codes, x_scale, zero_point, codes, scale.contiguous(), row_sums),
        *(None if bias is None else bias.contiguous(), output),
        *(M, N, x_codes.stride(0), x_scale.stride(0), codes.stride(0)),
        *(K, tile.block_m, tile.block_n, tile.block_k, tile.unroll),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


def _k_major(matrix: Tensor) -> Tensor:
    """Make K the contiguous dimension, the only layout in which tensor cores take int8."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _row_sums(codes: Tensor, zero_point: Tensor) -> Tensor:
    """Sum each weight row. If the zero point is 0, which only the device knows, the sums are skipped and left 0."""
    N, K = codes.shape
    row_sums = zero_point.new_empty(N)
    arguments = codes, zero_point, row_sums, N, codes.stride(0), K, _ROW_SUMS_HEIGHT, _ROW_SUMS_WIDTH
    launch(_row_sums_kernel, ceil_div(N, _ROW_SUMS_HEIGHT), codes.device, *arguments)
    return row_sums


@triton.jit
def _row_starts(matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Pointers to the rows. Rows past the end repeat the last one, and so need no mask."""
    return matrix + tl.minimum(row, rows - 1).to(tl.int64) * stride


@triton.jit
def _load_slice(starts: tl.tensor, columns: tl.tensor, K: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if K % WIDTH == 0:
        return tl.load(starts + columns)
    else:
        return tl.load(starts + columns, columns < K, other=0)


@triton.jit
def _row_sums_kernel(
    weight: tl.tensor,
    zero_point: tl.tensor,
    row_sums: tl.tensor,
    N: tl.tensor,
    weight_stride: tl.tensor,
    K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    starts = _row_starts(weight, channel, N, weight_stride)[:, None]
    sums = tl.zeros((HEIGHT, WIDTH), tl.int32)
    if tl.load(zero_point) != 0:
        for start in range(0, K, WIDTH):
            sums += _load_slice(starts, tl.arange(0, WIDTH)[None, :] + start, K, WIDTH).to(tl.int32)
    tl.store(row_sums + channel, tl.sum(sums, axis=1), channel < N)


@triton.jit
def _tile_position(rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    group, index = tl.program_id(0) // (columns * _GROUP_M), tl.program_id(0) % (columns * _GROUP_M)
    height = tl.minimum(rows - group * _GROUP_M, _GROUP_M)
    return group * _GROUP_M + index % height, index // height


@triton.jit(do_not_specialize=["M", "x_scale_stride"])
def _matmul_kernel(
    x: tl.tensor,
    x_scale: tl.tensor,
    zero_point: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    row_sums: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    x_stride: tl.tensor,
    x_scale_stride: tl.tensor,
    weight_stride: tl.tensor,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    tile_row, tile_column = _tile_position(tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N))
    token = tile_row.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    channel = tile_column * BLOCK_N + tl.arange(0, BLOCK_N)
    x_starts = _row_starts(x, token, M, x_stride)[:, None]
    weight_starts = _row_starts(weight, channel, N, weight_stride)[None, :]

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    weight_sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in tl.range(0, K, BLOCK_K, loop_unroll_factor=UNROLL):
        columns = tl.arange(0, BLOCK_K) + start
        weights = _load_slice(weight_starts, columns[:, None], K, BLOCK_K)
        sums = tl.dot(_load_slice(x_starts, columns[None, :], K, BLOCK_K), weights, sums, out_dtype=tl.int32)
        if zero_point is not None and row_sums is None:
            ones = tl.full((BLOCK_M, BLOCK_K), 1, tl.int8)
            weight_sums = tl.dot(ones, weights, weight_sums, out_dtype=tl.int32)

    if row_sums is not None:
        weight_sums = tl.load(row_sums + channel, channel < N)[None, :]
    if zero_point is not None:
        sums -= tl.load(zero_point) * weight_sums
    token_scale = tl.load(x_scale + token * x_scale_stride, token < M)
    values = sums.to(tl.float32) * (token_scale[:, None] * tl.load(scale + channel, channel < N)[None, :])
    if bias is not None:
        values += load_floats(bias + channel, channel < N)[None, :]
    mask = (token < M)[:, None] & (channel < N)[None, :]
    tl.store(output + token[:, None] * N + channel[None, :], narrow(values, output.dtype.element_ty), mask)
