"""The backward pass of a frozen layer or of experts, as kernels/reference/backward.py defines it, in three launches.

One quantizes the gradient. One transposes the codes into a temporary, since tensor cores take int8 only with the
contracted dimension contiguous. Both pad the N output channels with zeros, to whole blocks. The third multiplies,
and a tile in which a product has cancelled goes on to the remainders.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl

from .. import backward
from .activations import k_major
from .floats import INFINITY, NAN_BITS, bits_of, from_bits, load_floats, narrow, round_to_int
from .gemm_steps import add_product, row_starts, tile_position, zero_sums
from .grouped import expert_of_row, find_rows
from .hadamard import count_stages, rotate
from .runtime import ceil_div, launch, next_power_of_2, target_of
from .tiles import choose_backward_tile, has_int8_cores
from .weights import dequantize_weight

_BLOCK = tl.constexpr(backward.GRADIENT_BLOCK)
_OUTLIERS = tl.constexpr(backward.OUTLIERS)
_MIN_STEP = tl.constexpr(backward.MIN_STEP)
_MIN_SIGNAL = tl.constexpr(backward.MIN_SIGNAL)
_FINE_LEVELS = tl.constexpr(backward.FINE_LEVELS)
_PANEL = tl.constexpr(backward.PANEL)

_QUANTIZED_BLOCKS = 8  # at a time
_TRANSPOSED_COLUMNS = 64


def int8_backward(
    grad: Tensor, offsets: Tensor | None, codes: Tensor, scale: Tensor, smoothing: Tensor, rotation: int
) -> Tensor:
    M, (E, N, K), device = len(grad), codes.shape, grad.device
    if not M * E * N * K:
        return grad.new_empty((M, K)).zero_()
    if not has_int8_cores(target_of(device)):
        return backward.float_backward(dequantize_weight)(grad, offsets, codes, scale, smoothing, rotation)
    grad, offsets = k_major(grad), None if offsets is None else offsets.contiguous()
    blocks, lanes = ceil_div(N, _BLOCK.value), next_power_of_2(E + 1)

    grad_codes, fine_codes = (codes.new_empty((M, blocks * _BLOCK.value)) for _ in range(2))
    steps, residuals, fine_residuals = (scale.new_empty((blocks, M)) for _ in range(3))
    noises, outliers = scale.new_empty(M), scale.new_empty((M, _OUTLIERS.value))
    outlier_channels = torch.empty_like(outliers, dtype=torch.int32)
    quantized = grad_codes, fine_codes, steps, residuals, fine_residuals, noises, outliers, outlier_channels
    scalars = M, E, grad.stride(0), N, _QUANTIZED_BLOCKS, lanes
    launch(_quantize_gradient_kernel, M, device, grad, offsets, scale.contiguous(), *quantized, *scalars)

    transposed, means = codes.new_empty((E, K, blocks * _BLOCK.value)), scale.new_empty((E, blocks, K))
    programs = E * blocks * ceil_div(K, _TRANSPOSED_COLUMNS)
    launch(_transpose_kernel, programs, device, codes, transposed, means, *codes.stride(), N, K, _TRANSPOSED_COLUMNS)

    tile, output = choose_backward_tile(target_of(device), M, E, rotation), grad.new_empty((M, K))
    tile_rows = ceil_div(M, tile.block_m) if offsets is None else min(M, M // tile.block_m + E + 1)
    tensors = *quantized, offsets, codes, transposed, means, smoothing.contiguous(), output
    constants = blocks, K, tile.block_m, tile.block_n, tile.unroll, count_stages(rotation), lanes
    sizes = M, E, tile_rows, *codes.stride(), *constants
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    launch(_backward_gemm_kernel, tile_rows * ceil_div(K, tile.block_n), device, *tensors, *sizes, **options)
    return output


@triton.jit
def _load_scaled(grad: tl.tensor, scale: tl.tensor, channel: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return load_floats(grad + channel, channel < N) * tl.load(scale + channel, channel < N, other=0.0)


@triton.jit
def _find_outliers(grad: tl.tensor, scale: tl.tensor, N: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Return the first channel at which each of the interleaved sets of channels is largest."""
    channels, largest = tl.arange(0, CHUNK), tl.zeros((CHUNK,), tl.float32)
    for start in range(0, N, CHUNK):
        magnitudes = tl.abs(_load_scaled(grad, scale, start + tl.arange(0, CHUNK), N))
        channels = tl.where(magnitudes > largest, start + tl.arange(0, CHUNK), channels)
        largest = tl.where(magnitudes > largest, magnitudes, largest)
    sets: tl.constexpr = (CHUNK // _OUTLIERS, _OUTLIERS)
    by_set = tl.reshape(largest, sets)
    return tl.min(tl.where(by_set == tl.max(by_set, axis=0)[None, :], tl.reshape(channels, sets), N), axis=0)


@triton.jit(do_not_specialize=["M", "E"])
def _quantize_gradient_kernel(
    grad: tl.tensor,
    offsets: tl.tensor,
    scale: tl.tensor,
    grad_codes: tl.tensor,
    fine_codes: tl.tensor,
    steps: tl.tensor,
    residuals: tl.tensor,
    fine_residuals: tl.tensor,
    noises: tl.tensor,
    outliers: tl.tensor,
    outlier_channels: tl.tensor,
    M: tl.tensor,
    E: tl.tensor,
    grad_stride: tl.tensor,
    N: tl.constexpr,
    HEIGHT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (N + _BLOCK - 1) // _BLOCK
    row = tl.program_id(0).to(tl.int64)
    grad += row * grad_stride
    if offsets is not None:  # nothing reads the codes of a row that has no expert
        scale += tl.minimum(expert_of_row(offsets, row, E, LANES), E - 1).to(tl.int64) * N
    found, entry = _find_outliers(grad, scale, N, HEIGHT * _BLOCK), row * _OUTLIERS + tl.arange(0, _OUTLIERS)
    tl.store(outliers + entry, _load_scaled(grad, scale, found, N))
    tl.store(outlier_channels + entry, tl.minimum(found, N - 1))
    skipped = tl.reshape(tl.broadcast_to(found[None, :], (_BLOCK // _OUTLIERS, _OUTLIERS)), (_BLOCK,))

    noise = tl.zeros((HEIGHT,), tl.float32)
    for first in range(0, blocks, HEIGHT):
        block = first + tl.arange(0, HEIGHT)
        channel = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
        values = tl.where(channel == skipped[None, :], 0.0, _load_scaled(grad, scale, channel, N))
        pairs = tl.sum(tl.reshape(tl.abs(values), (HEIGHT, _BLOCK // 2, 2)), axis=2)
        peak = from_bits(tl.max(bits_of(pairs) & 0x7FFF_FFFF, axis=1))  # as an integer, a NaN is the largest
        step = from_bits(tl.where(peak < INFINITY, bits_of(tl.maximum(peak * (1 / 127), _MIN_STEP)), NAN_BITS))
        levels = values * tl.div_rn(tl.full((HEIGHT,), 1.0, tl.float32), step)[:, None]
        rounded, index = round_to_int(levels), block.to(tl.int64) * M + row
        remainders = levels - rounded.to(tl.float32)
        fine = round_to_int(remainders * _FINE_LEVELS)
        tl.store(grad_codes + row * (blocks * _BLOCK) + channel, rounded.to(tl.int8), (block < blocks)[:, None])
        tl.store(fine_codes + row * (blocks * _BLOCK) + channel, fine.to(tl.int8), (block < blocks)[:, None])
        tl.store(steps + index, step, block < blocks)
        tl.store(residuals + index, tl.sum(remainders, axis=1), block < blocks)
        tl.store(fine_residuals + index, -tl.sum(fine.to(tl.float32), axis=1), block < blocks)
        noise += tl.minimum(tl.maximum(N - block * _BLOCK, 0), _BLOCK) * step * step
    tl.store(noises + row, tl.sum(noise, axis=0))


@triton.jit
def _transpose_kernel(
    codes: tl.tensor,
    transposed: tl.tensor,
    means: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Transpose some columns of one block of rows, and store their means."""
    blocks: tl.constexpr = (N + _BLOCK - 1) // _BLOCK
    parts: tl.constexpr = (K + WIDTH - 1) // WIDTH
    expert, block = (tl.program_id(0) // (parts * blocks)).to(tl.int64), tl.program_id(0) // parts % blocks
    row, column = block * _BLOCK + tl.arange(0, _BLOCK), tl.program_id(0) % parts * WIDTH + tl.arange(0, WIDTH)
    starts = codes + expert * expert_stride + row.to(tl.int64) * row_stride
    mask = (row < N)[:, None] & (column < K)[None, :]
    tile = tl.load(starts[:, None] + column.to(tl.int64)[None, :] * column_stride, mask, other=0)
    targets = transposed + (expert * K + column) * (blocks * _BLOCK)
    tl.store(targets[None, :] + row[:, None], tile, (column < K)[None, :])
    mean = tl.sum(tile.to(tl.int32), axis=0).to(tl.float32) / tl.minimum(N - block * _BLOCK, _BLOCK)
    tl.store(means + (expert * blocks + block) * K + column, mean, column < K)


@triton.jit
def _multiply_outliers(
    outliers: tl.tensor,
    outlier_channels: tl.tensor,
    codes: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    token: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    K: tl.constexpr,
) -> tl.tensor:
    totals = tl.zeros((token.shape[0], column.shape[0]), tl.float32)
    code_columns = codes + column.to(tl.int64)[None, :] * column_stride
    for index in range(_OUTLIERS):
        entry = token.to(tl.int64) * _OUTLIERS + index
        row = tl.load(outlier_channels + entry, token < end, other=0).to(tl.int64)
        gathered = tl.load(code_columns + row[:, None] * row_stride, (column < K)[None, :], other=0).to(tl.float32)
        totals = tl.fma(gathered, tl.load(outliers + entry, token < end)[:, None], totals)
    return totals


@triton.jit
def _add_blocks(
    totals: tl.tensor,
    code_starts: tl.tensor,
    steps: tl.tensor,
    residuals: tl.tensor,
    weight_starts: tl.tensor,
    means: tl.tensor,
    token: tl.tensor,
    is_in_pass: tl.tensor,
    column: tl.tensor,
    M: tl.tensor,
    unit: tl.tensor,
    BLOCKS: tl.constexpr,
    K: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Make one pass, over codes that count in `unit` steps."""
    for block in tl.range(0, BLOCKS, loop_unroll_factor=UNROLL):
        channel = block * _BLOCK + tl.arange(0, _BLOCK)
        weights = tl.load(weight_starts[None, :] + channel[:, None])
        sums = add_product(
            zero_sums(totals.shape[0], _PANEL), tl.load(code_starts[:, None] + channel[None, :]), weights
        )
        step = tl.load(steps + token, is_in_pass, other=0.0) * unit
        residual = tl.load(residuals + token, is_in_pass, other=0.0)
        levels = tl.fma(residual[:, None], tl.load(means + column, column < K)[None, :], sums.to(tl.float32))
        totals = tl.fma(levels, step[:, None], totals)
        steps, residuals, means = steps + M, residuals + M, means + K
    return totals


@triton.jit
def _store_tile(
    output: tl.tensor, values: tl.tensor, token: tl.tensor, end: tl.tensor, column: tl.tensor, K: tl.constexpr
) -> None:
    targets = output + token.to(tl.int64)[:, None] * K + column[None, :]
    tl.store(targets, narrow(values, output.dtype.element_ty), (token < end)[:, None] & (column < K)[None, :])


@triton.jit(do_not_specialize=["M", "E", "tile_rows"])
def _backward_gemm_kernel(
    grad_codes: tl.tensor,
    fine_codes: tl.tensor,
    steps: tl.tensor,
    residuals: tl.tensor,
    fine_residuals: tl.tensor,
    noises: tl.tensor,
    outliers: tl.tensor,
    outlier_channels: tl.tensor,
    offsets: tl.tensor,
    codes: tl.tensor,
    transposed: tl.tensor,
    means: tl.tensor,
    smoothing: tl.tensor,
    output: tl.tensor,
    M: tl.tensor,
    E: tl.tensor,
    tile_rows: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    BLOCKS: tl.constexpr,
    K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    tile_row, tile_column = tile_position(tl.program_id(0), tile_rows, tl.cdiv(K, WIDTH))
    if offsets is None:
        expert, first, end = tile_row * 0, tile_row * HEIGHT, M
    else:
        expert, first, end = find_rows(offsets, tile_row, M, E, HEIGHT, LANES)
    if end == 0:
        return
    token, span = first + tl.arange(0, HEIGHT), tile_column * WIDTH + tl.arange(0, WIDTH)
    if expert == E:
        _store_tile(output, tl.zeros((HEIGHT, WIDTH), tl.float32), token, end, span, K)
        return

    expert = expert.to(tl.int64)
    codes += expert * expert_stride
    transposed += expert * K * (BLOCKS * _BLOCK)
    means += expert * BLOCKS * K
    previous, totals = tl.zeros((HEIGHT, _PANEL), tl.float32), tl.zeros((HEIGHT, _PANEL), tl.float32)
    for panel in tl.range(WIDTH // _PANEL, disable_licm=True):  # two at once would overflow registers or shared memory
        left = tile_column * WIDTH + panel * _PANEL
        previous, column = totals, left + tl.arange(0, _PANEL)
        totals = _multiply_outliers(outliers, outlier_channels, codes, row_stride, column_stride, token, end, column, K)
        starts = row_starts(transposed, column, K, BLOCKS * _BLOCK)
        rows, wanted = row_starts(grad_codes, token, end, BLOCKS * _BLOCK), token < end
        totals = _add_blocks(
            totals, rows, steps, residuals, starts, means, token, wanted, column, M, 1, BLOCKS, K, UNROLL
        )
        squares = tl.where(wanted[:, None] & (column < K)[None, :], totals * totals, 0.0)
        signal = tl.sum(squares, axis=1) / tl.minimum(K - left, _PANEL)
        wanted = signal < _MIN_SIGNAL * _MIN_SIGNAL * tl.load(noises + token, token < end, other=0.0)
        if tl.max(wanted.to(tl.int32), axis=0) > 0:
            rows, unit = row_starts(fine_codes, token, end, BLOCKS * _BLOCK), 1 / _FINE_LEVELS
            totals = _add_blocks(
                totals, rows, steps, fine_residuals, starts, means, token, wanted, column, M, unit, BLOCKS, K, UNROLL
            )
    if WIDTH > _PANEL:
        totals = tl.reshape(tl.permute(tl.join(previous, totals), (0, 2, 1)), (HEIGHT, WIDTH))

    values = rotate(totals, span[None, :], K, STAGES) * tl.load(smoothing + expert * K + span, span < K)[None, :]
    _store_tile(output, values, token, end, span, K)
