"""The int8 GEMM on tensor cores, with the zero point, scales and bias applied in its epilogue."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from .gemm_steps import finish_tile, load_slice, multiply, row_starts, subtract_last_row, tile_position
from .runtime import Pointer, bind, ceil_div
from .tiles import Tile

MAX_DECODING_M = 64  # up to here the GEMM is memory-bound, and a row of ones gives the weight's row sums
_ROW_SUMS_HEIGHT, _ROW_SUMS_WIDTH = 8, 1024


class Gemm(NamedTuple):
    """All that a launch is specialized for."""

    M: int
    N: int
    K: int
    device: torch.device
    pointers: tuple[Pointer | None, ...]  # x, weight, x_scale, zero_point, scale, bias and output
    strides: tuple[int, int, int]  # of x, weight and x_scale

    @property
    def has_ones_row(self) -> bool:
        """Whether `x` must have a row of ones after its last."""
        return self.pointers[3] is not None and self.M <= MAX_DECODING_M

    @property
    def needs_row_sums(self) -> bool:
        return self.pointers[3] is not None and self.M > MAX_DECODING_M

    @property
    def row_sums(self) -> Pointer | None:
        return Pointer(torch.int32) if self.needs_row_sums else None


class BoundGemm(NamedTuple):
    """`run` takes a stream, the tensors x and weight, and addresses: of the other pointers, row sums and scratch.

    The scratch memory starts with int32 counters. They must be zero, and are so again afterwards.
    """

    run: Callable[..., None]
    counters: int = 0
    scratch_bytes: int = 0


def bind_tile(gemm: Gemm, tile: Tile) -> BoundGemm:
    M, N, K, device, pointers, strides = gemm
    tiles, splits = ceil_div(M, tile.block_m - gemm.has_ones_row) * ceil_div(N, tile.block_n), tile.split_k > 1
    counters = 16 * ceil_div(tiles, 16) if splits else 0  # padded, so that the partial sums after them are aligned
    pointers = *pointers, gemm.row_sums, Pointer(torch.int32) if splits else None
    constants = K, tile.block_m, tile.block_n, tile.block_k, tile.unroll, tile.split_k, int(gemm.has_ones_row)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    kernel = bind(_gemm_kernel, tiles * tile.split_k, device, pointers, M, N, *strides, counters, *constants, **options)

    def run(stream: int, x: Tensor, weight: Tensor, *addresses: int) -> None:
        kernel(stream, x.data_ptr(), weight.data_ptr(), *addresses)

    return BoundGemm(run, counters, 4 * (counters + tile.split_k * M * N) if splits else 0)


@functools.lru_cache(maxsize=1024)
def bind_row_sums(gemm: Gemm) -> Callable[[int, Tensor], Tensor | None]:
    """Return a function of a stream and the codes, which sums their rows if the GEMM needs that."""
    if not gemm.needs_row_sums:
        return lambda stream, codes: None
    _, N, K, device, pointers, strides = gemm
    scalars = N, strides[1], K, _ROW_SUMS_HEIGHT, _ROW_SUMS_WIDTH
    kernel = bind(_row_sums_kernel, ceil_div(N, _ROW_SUMS_HEIGHT), device, (pointers[1], gemm.row_sums), *scalars)

    def sum_rows(stream: int, codes: Tensor) -> Tensor:
        row_sums = codes.new_empty(N, dtype=torch.int32)
        kernel(stream, codes.data_ptr(), row_sums.data_ptr())
        return row_sums

    return sum_rows


@triton.jit
def _row_sums_kernel(
    weight: tl.tensor,
    row_sums: tl.tensor,
    N: tl.tensor,
    weight_stride: tl.tensor,
    K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    starts = row_starts(weight, channel, N, weight_stride)[:, None]
    sums = tl.zeros((HEIGHT, WIDTH), tl.int32)
    for start in range(0, K, WIDTH):
        sums += load_slice(starts, tl.arange(0, WIDTH)[None, :] + start, K, WIDTH).to(tl.int32)
    tl.store(row_sums + channel, tl.sum(sums, axis=1), channel < N)


@triton.jit
def _join_splits(
    sums: tl.tensor, partials: tl.tensor, mask: tl.tensor, pitch: tl.tensor, counter: tl.tensor, SPLIT_K: tl.constexpr
) -> tl.tuple:
    """Publish this program's sums. Return whether it is the tile's last to finish, and if so the total."""
    tl.store(partials + tl.program_id(0) % SPLIT_K * pitch, sums, mask)
    tl.debug_barrier()  # one thread releases the stores of all
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == SPLIT_K - 1
    if is_last:
        sums = tl.zeros_like(sums)
        for split in tl.static_range(SPLIT_K):
            sums += tl.load(partials + split * pitch, mask, other=0, cache_modifier=".cg")  # L1 is not coherent
        tl.store(counter, 0)
    return is_last, sums


@triton.jit(do_not_specialize=["M", "x_scale_stride"])
def _gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    x_scale: tl.tensor,
    zero_point: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    row_sums: tl.tensor,
    scratch: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    x_scale_stride: tl.tensor,
    counters: tl.tensor,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
    SPLIT_K: tl.constexpr,
    ONES_ROWS: tl.constexpr,
) -> None:
    tile, lane = tl.program_id(0) // SPLIT_K, tl.arange(0, BLOCK_M)
    tile_row, tile_column = tile_position(tile, tl.cdiv(M, BLOCK_M - ONES_ROWS), tl.cdiv(N, BLOCK_N))
    token = tile_row.to(tl.int64) * (BLOCK_M - ONES_ROWS) + lane
    if ONES_ROWS:
        token = tl.where(lane == BLOCK_M - 1, M, token)
    channel = tile_column * BLOCK_N + tl.arange(0, BLOCK_N)
    first_column = tl.program_id(0) % SPLIT_K * (K // SPLIT_K)
    x_starts = row_starts(x + first_column, token, M + ONES_ROWS, x_stride)
    weight_starts = row_starts(weight + first_column, channel, N, weight_stride)

    sums = multiply(x_starts, weight_starts, K // SPLIT_K, BLOCK_K, UNROLL)
    if ONES_ROWS:
        sums = subtract_last_row(sums, zero_point)
    is_last = True
    if SPLIT_K > 1:
        partials = scratch + counters + token[:, None] * N + channel[None, :]
        mask = (token < M)[:, None] & (channel < N)[None, :]
        is_last, sums = _join_splits(sums, partials, mask, M * N, scratch + tile, SPLIT_K)
    if is_last:
        finish_tile(output, sums, x_scale, x_scale_stride, zero_point, row_sums, scale, bias, token, channel, M, N)
