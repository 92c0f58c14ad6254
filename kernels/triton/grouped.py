"""The grouped int8 linear layer: one launch quantizes all rows, and one multiplies them by all experts.

Only the device reads the offsets. The grid has as many rows of tiles as any offsets could need, and each program finds
its group by a scan over them. The rows past the last group form one more, which is filled with zeros.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import triton
import triton.language as tl

from .. import reference
from ..activations import ActivationQuantizer
from .activations import choose_chunk, fill_with_ones, k_major, quantize_row
from .gemm_steps import multiply, row_starts, store_outputs, subtract_last_row, tile_position
from .hadamard import count_stages
from .runtime import Pointer, address_of, bind, ceil_div, next_power_of_2, on_device, target_of
from .tiles import Tile, choose_grouped_tile, has_int8_cores


def int8_grouped_linear(
    x: Tensor, offsets: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor
) -> Tensor:
    M, (E, N, K), target = x.shape[0], codes.shape, target_of(x.device)
    if not (M * E * N and has_int8_cores(target)):
        return reference.int8_grouped_linear(x, offsets, quantizer, codes, scale)
    x, smoothing, codes, scale = map(k_major, (x, quantizer.smoothing, codes, scale))
    offsets, static = offsets.contiguous(), [None if each is None else each.contiguous() for each in quantizer[2:]]
    x_codes, x_scale, output = codes.new_empty((M + 1, K)), scale.new_empty(M), x.new_empty((M, N))
    tensors = x, offsets, smoothing, *static, codes, scale, x_codes, x_scale, output
    strides = x.stride(0), smoothing.stride(0), *codes.stride()[:2], scale.stride(0)
    tile, pointers = choose_grouped_tile(target, M, E), tuple(map(Pointer.to, tensors))
    _plan((M, E, N, K), quantizer.rotation, tile, x.device, pointers, strides)(*map(address_of, tensors))
    return output


@functools.lru_cache(maxsize=1024)
def _plan(
    sizes: tuple[int, ...], rotation: int, tile: Tile, device: torch.device, pointers: tuple, strides: tuple[int, ...]
) -> Callable[..., None]:
    def operands(x, offsets, smoothing, input_scale, zero_point, codes, scale, x_codes, x_scale, output):  # type: ignore[no-untyped-def]
        return (
            (x, offsets, smoothing, input_scale, zero_point, x_codes, x_scale),
            (x_codes, codes, x_scale, zero_point, scale, offsets, output),
        )

    (M, E, N, K), (quantizer_pointers, gemm_pointers) = sizes, operands(*pointers)
    lanes, (chunk, warps), ones_rows = (
        next_power_of_2(E + 1),
        choose_chunk(K, device),
        int(gemm_pointers[3] is not None),
    )
    scalars = M, E, *strides[:2], K, chunk, count_stages(rotation), lanes
    quantize = bind(_grouped_quantize_kernel, M + 1, device, quantizer_pointers, *scalars, num_warps=warps)

    tile_rows = min(M, M // (tile.block_m - ones_rows) + E + 1)  # each group adds at most one partial tile
    scalars = M, E, N, tile_rows, *strides[2:], K, *tile[:3], tile.unroll, ones_rows, lanes
    programs, options = tile_rows * ceil_div(N, tile.block_n), {"num_warps": tile.warps, "num_stages": tile.stages}
    gemm = bind(_grouped_gemm_kernel, programs, device, gemm_pointers, *scalars, **options)

    def launches(stream: int, *addresses: int) -> None:
        quantizer_addresses, gemm_addresses = operands(*addresses)
        quantize(stream, *quantizer_addresses)
        gemm(stream, *gemm_addresses)

    return on_device(device, launches)


@triton.jit
def expert_of_row(offsets: tl.tensor, row: tl.tensor, E: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Return the first expert whose offset lies past the row, or E if none does."""
    group = tl.arange(0, LANES)
    return tl.min(tl.where(tl.load(offsets + group, group < E, other=0) > row, group, E))


@triton.jit(do_not_specialize=["M", "E"])
def _grouped_quantize_kernel(
    x: tl.tensor,
    offsets: tl.tensor,
    smoothing: tl.tensor,
    input_scale: tl.tensor,
    zero_point: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    M: tl.tensor,
    E: tl.tensor,
    x_stride: tl.tensor,
    smoothing_stride: tl.tensor,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    expert = expert_of_row(offsets, row, E, LANES)
    x, smoothing, codes = x + row * x_stride, smoothing + expert.to(tl.int64) * smoothing_stride, codes + row * K
    if row == M:
        fill_with_ones(codes, K, CHUNK)
    elif expert < E:
        quantize_row(x, smoothing, input_scale, zero_point, (expert, expert), codes, scales + row, K, CHUNK, STAGES)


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
    if expert == E:
        zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        mask = is_token[:, None] & (channel < N)[None, :]
        tl.store(output + token[:, None] * N + channel[None, :], zeros.to(output.dtype.element_ty), mask)
        return

    expert = expert.to(tl.int64)
    x_starts = x + tl.where(is_token, token, M) * K  # the rows to spare all read the row of ones
    weight_starts = row_starts(weight + expert * expert_stride, channel, N, weight_stride)
    sums = multiply(x_starts, weight_starts, K, BLOCK_K, UNROLL)
    if ONES_ROWS:
        sums = subtract_last_row(sums, zero_point + expert)
    token_scale = tl.load(x_scale + token, is_token)
    store_outputs(output, sums, token_scale, scale + expert * scale_stride, None, token, is_token, channel, N)
