"""The grouped int8 linear layer: one launch quantizes all rows, and one multiplies them by all experts.

Only the device reads the offsets. The grid has as many rows of tiles as any offsets could need, and each program finds
its group by a scan over them. The rows past the last group form one more, which is filled with zeros.

Given an expert's id for each row instead, the quantizer sorts the rows as it writes them, and computes the offsets. The
GEMM puts each row back in its place.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from .. import reference
from ..activations import ActivationQuantizer
from .activations import choose_chunk, fill_with_ones, k_major, quantize_row
from .gemm_steps import multiply, row_starts, store_outputs, subtract_last_row, tile_position
from .hadamard import count_stages
from .runtime import ALIGNMENT, Pointer, address_of, allocator, bind, ceil_div, next_power_of_2, on_device, target_of
from .tiles import Tile, choose_grouped_tile, has_int8_cores

_BLOCK_IDS = tl.constexpr(256)


class _ExpertsProblem(NamedTuple):
    """All that the two launches are specialized for."""

    sizes: tuple[int, int, int, int]  # M, E, N and K
    slots: int  # ids for each row of the input, or 0 if it comes with offsets
    rotation: int
    tile: Tile
    device: torch.device
    pointers: tuple[Any, ...]  # x, the offsets or ids, smoothing, input_scale, zero_point, codes and scale
    strides: tuple[int, ...]  # of x and smoothing, of the codes' experts and rows, and of the scale


def int8_grouped_linear(x: Tensor, offsets: Tensor, *weight: Any) -> Tensor:
    operands = _dense(x, offsets, *weight)
    return (plan_int8_grouped_linear(*operands) or reference.int8_grouped_linear)(*operands)


def int8_routed_linear(x: Tensor, ids: Tensor, *weight: Any) -> Tensor:
    operands = _dense(x, ids, *weight)
    return (plan_int8_routed_linear(*operands) or reference.int8_routed_linear)(*operands)


def plan_int8_grouped_linear(x: Tensor, offsets: Tensor, *weight: Any) -> Callable[..., Tensor] | None:
    return _plan(len(x), 0, x, offsets, *weight)


def plan_int8_routed_linear(x: Tensor, ids: Tensor, *weight: Any) -> Callable[..., Tensor] | None:
    return _plan(len(ids), len(ids) // max(len(x), 1), x, ids, *weight)


def _dense(x: Tensor, routing: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor) -> tuple[Any, ...]:
    static = (None if each is None else each.contiguous() for each in quantizer[2:])
    quantizer = ActivationQuantizer(k_major(quantizer.smoothing), quantizer.rotation, *static)
    return k_major(x), routing.contiguous(), quantizer, k_major(codes), k_major(scale)


def _plan(
    M: int, slots: int, x: Tensor, routing: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor
) -> Callable[..., Tensor] | None:
    """Specialize the kernel, or return None if it needs a copy. The launch holds the addresses of the weight."""
    (smoothing, rotation, *static), (E, N, K) = quantizer, codes.shape
    tensors = x, routing, smoothing, *static, codes, scale
    is_dense = all(each is None or each.stride(-1) == 1 or each.shape[-1] == 1 for each in tensors)
    if not (is_dense and M * E * N and has_int8_cores(target_of(x.device))):
        return None
    strides = x.stride(0), smoothing.stride(0), *codes.stride()[:2], scale.stride(0)
    tile, pointers = choose_grouped_tile(target_of(x.device), M, E), tuple(map(Pointer.to, tensors))
    quantize, gemm = _bind(_ExpertsProblem((M, E, N, K), slots, rotation, tile, x.device, pointers, strides))
    smoothing_at, input_scale_at, zero_point_at, codes_at, scale_at = map(address_of, tensors[2:])

    # The workspace has the input's codes with a row of ones, its scales, the offsets, and each sorted row's place.
    lengths = (ALIGNMENT * ceil_div(length, ALIGNMENT) for length in ((M + 1) * K, 4 * M, 4 * E, 4 * M))
    scales_offset, offsets_offset, order_offset, workspace_bytes = itertools.accumulate(lengths)
    new_workspace = allocator((workspace_bytes,), torch.int8, x.device)
    new_output = allocator((M, N), x.dtype, x.device)

    def launches(stream: int, x: Tensor, routing: Tensor, *planned_operands: object) -> Tensor:
        workspace, output = new_workspace(), new_output()
        start, routing_at = workspace.data_ptr(), routing.data_ptr()
        ids, offsets, order = (
            (routing_at, start + offsets_offset, start + order_offset) if slots else (0, routing_at, 0)
        )
        scales = start + scales_offset
        quantize(stream, x.data_ptr(), ids, offsets, order, smoothing_at, input_scale_at, zero_point_at, start, scales)
        gemm(stream, start, codes_at, scales, zero_point_at, scale_at, offsets, order, output.data_ptr())
        return output

    return on_device(x.device, launches)


@functools.lru_cache(maxsize=1024)  # layers of one shape share their launches
def _bind(problem: _ExpertsProblem) -> tuple[Callable[..., None], Callable[..., None]]:
    (M, E, N, K), slots, rotation, tile, device, pointers, strides = problem
    x, routing, smoothing, input_scale, zero_point, codes, scale = pointers
    x_codes, x_scale, integers = map(Pointer, (torch.int8, torch.float32, torch.int32))
    ids, offsets, order = (routing, integers, integers) if slots else (None, routing, None)
    lanes, (chunk, warps) = next_power_of_2(E + 1), choose_chunk(K, device)
    pointers = x, ids, offsets, order, smoothing, input_scale, zero_point, x_codes, x_scale
    scalars = M, E, slots, *strides[:2], K, chunk, count_stages(rotation), lanes
    programs = M + 1 + (E if slots else 0)
    quantize = bind(_grouped_quantize_kernel, programs, device, pointers, *scalars, num_warps=warps)

    ones_rows = int(zero_point is not None)
    tile_rows = min(M, M // (tile.block_m - ones_rows) + E + 1)  # each group adds at most one partial tile
    pointers = x_codes, codes, x_scale, zero_point, scale, offsets, order, Pointer(x.dtype)
    scalars = M, E, N, tile_rows, *strides[2:], K, *tile[:3], tile.unroll, ones_rows, lanes
    programs, options = tile_rows * ceil_div(N, tile.block_n), {"num_warps": tile.warps, "num_stages": tile.stages}
    return quantize, bind(_grouped_gemm_kernel, programs, device, pointers, *scalars, **options)


@triton.jit
def expert_of_row(offsets: tl.tensor, row: tl.tensor, E: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Return the first expert whose offset lies past the row, or E if none does."""
    group = tl.arange(0, LANES)
    return tl.min(tl.where(tl.load(offsets + group, group < E, other=0) > row, group, E))


@triton.jit
def _expert_of_id(ids: tl.tensor, row: tl.tensor, M: tl.tensor, E: tl.tensor) -> tl.tensor:
    """Return E for an id that names no expert, or past the last row."""
    expert = tl.load(ids + row, row < M, other=-1)
    return tl.where((expert >= 0) & (expert < E), expert, E).to(tl.int32)


@triton.jit
def _count_rows_before(ids: tl.tensor, expert: tl.tensor, row: tl.tensor, M: tl.tensor, E: tl.tensor) -> tl.tensor:
    """Count the rows of lower experts, and the earlier rows of this one."""
    counts, start = tl.zeros((_BLOCK_IDS,), tl.int32), M * 0
    while start < M:
        other = start + tl.arange(0, _BLOCK_IDS)
        counts += (_expert_of_id(ids, other, M, E) < expert + (other < row).to(tl.int32)).to(tl.int32)
        start += _BLOCK_IDS
    return tl.sum(counts)


@triton.jit(do_not_specialize=["M", "E", "slots"])
def _grouped_quantize_kernel(
    x: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    smoothing: tl.tensor,
    input_scale: tl.tensor,
    zero_point: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    M: tl.tensor,
    E: tl.tensor,
    slots: tl.tensor,
    x_stride: tl.tensor,
    smoothing_stride: tl.tensor,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program for each row, one for the row of ones, and with ids one for each expert's offset."""
    row = tl.program_id(0)
    if row < M:
        if ids is None:
            expert, source, place = expert_of_row(offsets, row, E, LANES), row, row
        else:
            expert, source = _expert_of_id(ids, row, M, E), row // slots
            place = _count_rows_before(ids, expert, row, M, E)
            tl.store(order + place, row)
        if expert < E:
            values, factors = x + source.to(tl.int64) * x_stride, smoothing + expert.to(tl.int64) * smoothing_stride
            row_codes, index = codes + place.to(tl.int64) * K, (expert, expert)
            quantize_row(values, factors, input_scale, zero_point, index, row_codes, scales + place, K, CHUNK, STAGES)
    elif row == M:
        fill_with_ones(codes + row.to(tl.int64) * K, K, CHUNK)
    elif ids is not None:
        tl.store(offsets + (row - M - 1), _count_rows_before(ids, row - M - 1, M, M, E))


@triton.jit
def _larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right)


@triton.jit
def _ends_of(offsets: tl.tensor, group: tl.tensor, M: tl.tensor, E: tl.tensor) -> tl.tensor:
    """Where each group ends, clamped between the previous end and M. Group −1 ends at 0, and group E at M."""
    ends = tl.where(group < E, tl.load(offsets + group, (group >= 0) & (group < E), other=0), M)
    return tl.associative_scan(tl.minimum(tl.maximum(ends, 0), M), 0, _larger)


@triton.jit
def find_rows(
    offsets: tl.tensor, tile_row: tl.tensor, M: tl.tensor, E: tl.tensor, HEIGHT: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """Return a tile's group, its first row, and the group's end. A tile that no group needs has no rows."""
    group = tl.arange(0, LANES)
    starts, ends = _ends_of(offsets, group - 1, M, E), _ends_of(offsets, group, M, E)
    tiles = (ends - starts + (HEIGHT - 1)) // HEIGHT
    index = tile_row - (tl.cumsum(tiles, 0) - tiles)  # of the tile within each group
    is_own = (index >= 0) & (index < tiles)
    first = tl.sum(tl.where(is_own, starts + index * HEIGHT, 0))
    return tl.sum(tl.where(is_own, group, 0)), first, tl.sum(tl.where(is_own, ends, 0))


@triton.jit(do_not_specialize=["M", "E", "tile_rows"])
def _grouped_gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    x_scale: tl.tensor,
    zero_point: tl.tensor,
    scale: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    output: tl.tensor,
    M: tl.tensor,
    E: tl.tensor,
    N: tl.tensor,
    tile_rows: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    scale_stride: tl.tensor,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
    ONES_ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    tile_row, tile_column = tile_position(tl.program_id(0), tile_rows, tl.cdiv(N, BLOCK_N))
    expert, first, end = find_rows(offsets, tile_row, M, E, BLOCK_M - ONES_ROWS, LANES)
    if end == 0:
        return
    lane, channel = tl.arange(0, BLOCK_M), tile_column * BLOCK_N + tl.arange(0, BLOCK_N)
    token = (first + lane).to(tl.int64)
    is_token = (token < end) & (lane < BLOCK_M - ONES_ROWS)
    row = token if order is None else tl.load(order + token, is_token, other=0).to(tl.int64)  # of the output
    if expert == E:
        zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        mask = is_token[:, None] & (channel < N)[None, :]
        tl.store(output + row[:, None] * N + channel[None, :], zeros.to(output.dtype.element_ty), mask)
        return

    expert = expert.to(tl.int64)
    x_starts = x + tl.where(is_token, token, M) * K  # the rows to spare all read the row of ones
    weight_starts = row_starts(weight + expert * expert_stride, channel, N, weight_stride)
    sums = multiply(x_starts, weight_starts, K, BLOCK_K, UNROLL)
    if ONES_ROWS:
        sums = subtract_last_row(sums, zero_point + expert)
    token_scale = tl.load(x_scale + token, is_token)
    store_outputs(output, sums, token_scale, scale + expert * scale_stride, None, row, is_token, channel, N)
