"""The int8 matrix product, with the zero point, scales and bias applied as each tile is stored.

Weights are read where they lie, row by row: a packed copy would undo the memory saving. It is the activations that
are packed, into panels with one token in each vector lane, and four weights at a time are broadcast against them.
The processor multiplies unsigned bytes by signed ones, so activations are offset by 128, and that offset is taken
out again together with the zero point.

Without VNNI the byte product saturates. Both sides are then widened to 16 bits: the activations as they are packed,
and the weights a few kilobytes at a time.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from numba import float32, int32
from torch import Tensor

from .memory import FLOAT_KINDS, address_of, load, load_float, prefetch, read, scratch, store, store_float, write
from .runtime import Kernel, claim_task, inline, job_type
from .simd import Vec, dot2, dot4, even_bytes, odd_bytes, registers, splat, to_float, total, transpose
from .target import AVX512, LANES, VNNI

_TO_UNSIGNED = 0x8080_8080
_STRIP = 48  # weight rows to a task: a multiple of LANES and of every tile's height
_FEWEST_PACKED_TOKENS = 4
_THREAD_WORK = 1 << 16  # bytes that are worth another thread
_PREFETCH_BYTES = 4096

# A tile's height in weight rows, by its width in vectors of tokens. Its sums must fit in the registers.
_TILE_HEIGHTS = {4: 6, 2: 8, 1: 8} if AVX512 else {2: 6, 1: 8}
_WIDENING = 1 if VNNI else 2
_WIDENED_QUADS = 256  # of each row of a tile, at a time

# Depth is counted in quads: four bytes, one lane.
_PackJob = job_type("x", "zero_point", "tokens", "quads", "panel_tokens", "packed")
_Job = job_type(
    *("x", "x_scale", "zero_point", "tokens", "quads"),
    *("weight", "scale", "channels", "bias", "bias_kind", "output", "output_kind"),
)


def int8_matmul(
    x_codes: Tensor,
    x_scale: Tensor,
    zero_point: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    (tokens, depth), channels = x_codes.shape, codes.shape[0]
    if depth % 4:
        x_codes, codes = F.pad(x_codes, (0, -depth % 4)), F.pad(codes, (0, -depth % 4))
    x_codes, x_scale, codes, scale = x_codes.contiguous(), x_scale.contiguous(), codes.contiguous(), scale.contiguous()
    output, depth = scale.new_empty((tokens, channels), dtype=dtype), codes.shape[1]
    packed = x_codes.new_empty(packed_bytes(tokens, depth))
    launch_matmul(
        x_codes.data_ptr(), x_scale.data_ptr(), packed.data_ptr(), tokens, zero_point, codes, scale, bias, output
    )
    return output


def packed_bytes(tokens: int, depth: int) -> int:
    return 0 if tokens < _FEWEST_PACKED_TOKENS else (tokens + 4 * LANES) * depth * _WIDENING


def launch_matmul(
    x: int,
    x_scale: int,
    packed: int,
    tokens: int,
    zero_point: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    output: Tensor,
) -> None:
    """The first three are addresses, the last of `packed_bytes` to work in. The depth is a multiple of 4."""
    (channels, depth), zero, kernel = codes.shape, address_of(zero_point), _few_tokens_kernel
    if tokens >= _FEWEST_PACKED_TOKENS:
        width = _tile_width(tokens)
        _pack_kernel(tokens * depth // _THREAD_WORK, x, zero, tokens, depth // 4, width * LANES, packed)
        x, kernel = packed, _panel_kernel(width)
    bias = None if bias is None else bias.contiguous()
    kernel(
        channels * depth * (1 + tokens // LANES) // _THREAD_WORK,
        *(x, x_scale, zero, tokens, depth // 4, codes.data_ptr(), scale.data_ptr(), channels),
        *((0, 0) if bias is None else (bias.data_ptr(), FLOAT_KINDS[bias.dtype])),
        *(output.data_ptr(), FLOAT_KINDS[output.dtype]),
    )


@functools.lru_cache(maxsize=1024)
def _tile_width(tokens: int) -> int:
    """The widest tile that is not mostly padding."""
    vectors = -(-tokens // LANES)
    return next(width for width in _TILE_HEIGHTS if -vectors % width * 4 <= vectors)


@inline
def _centered_words(unsigned_bytes: Vec, zero: Vec) -> Vec:
    """Bytes 0 and 2 of each lane, less the zero point, as two words."""
    return (((unsigned_bytes & 0xFF) - zero) & 0xFFFF) ^ ((((unsigned_bytes >> 16) & 0xFF) - zero) << 16)


def _pack_panels(job: Any) -> None:
    x, tokens, quads, panel_tokens, packed = job.x, job.tokens, job.quads, job.panel_tokens, job.packed
    square, zero = registers(LANES), _zero_bytes(job) & 0xFF
    while True:
        first = claim_task(job) * LANES
        if first >= tokens:
            return
        start = first // panel_tokens * quads * _WIDENING * panel_tokens + first % panel_tokens
        for quad in range(0, quads, LANES):
            for i in range(LANES):
                square[i] = load(int32, x, min(first + i, tokens - 1) * quads + quad, quads - quad) ^ _TO_UNSIGNED
            transpose(square)
            for i in range(min(LANES, quads - quad)):
                at = start + (quad + i) * _WIDENING * panel_tokens
                if VNNI:
                    store(int32, packed, at, LANES, square[i])
                else:
                    store(int32, packed, at, LANES, _centered_words(square[i], zero))
                    store(int32, packed, at + panel_tokens, LANES, _centered_words(square[i] >> 8, zero))


@inline
def _zero_bytes(job: Any) -> Vec:
    """The unsigned byte that stands for an activation of zero, in every position."""
    return splat(((read(int32, job.zero_point, 0) if job.zero_point else 0) + 128) * 0x0101_0101)


@inline
def _store_outputs(job: Any, token: int, channel: int, sums: Vec) -> None:
    count = job.channels - channel
    values = to_float(sums) * (load(float32, job.scale, channel, count) * read(float32, job.x_scale, token))
    if job.bias:
        values = values + load_float(job.bias_kind, job.bias, channel, count)
    store_float(job.output_kind, job.output, token * job.channels + channel, count, values)


def _few_tokens(job: Any) -> None:
    """Plain dot products. Reading the weights takes longer than the arithmetic, so packing would gain nothing."""
    x, weight, quads, zero = job.x, job.weight, job.quads, _zero_bytes(job)
    sums = scratch(_STRIP)
    while True:
        strip = claim_task(job) * _STRIP
        if strip >= job.channels:
            return
        height = min(_STRIP, job.channels - strip)
        for token in range(job.tokens):
            for row in range(height):
                weight_row, x_row = weight + 4 * quads * (strip + row), x + 4 * quads * token
                products = offsets = splat(0)
                for quad in range(0, quads, LANES):
                    prefetch(weight_row + 4 * quad + _PREFETCH_BYTES)
                    weights = load(int32, weight_row, quad, quads - quad)
                    products = dot4(products, load(int32, x_row, quad, quads - quad) ^ _TO_UNSIGNED, weights)
                    offsets = dot4(offsets, zero, weights)
                write(int32, sums, row, total(products - offsets))
            for row in range(0, height, LANES):
                _store_outputs(job, token, strip + row, load(int32, sums, row, LANES))


def _tile_of_bytes(tile_height: int, width: int) -> Any:
    tile_size, panel_tokens = tile_height * width, width * LANES

    def multiply(job: Any, panel: int, first_row: int, sums: int) -> None:
        weight, quads, last_row, tile = job.weight, job.quads, job.channels - 1, registers(tile_size)
        next_tile = weight + 4 * quads * (first_row + tile_height)
        for i in range(tile_size):
            tile[i] = splat(0)
        for quad in range(quads):
            prefetch(next_tile + 4 * tile_height * quad)
            for row in range(tile_height):
                weights = splat(read(int32, weight, min(first_row + row, last_row) * quads + quad))
                for column in range(width):
                    activations = load(int32, panel, quad * panel_tokens + column * LANES, LANES)
                    tile[row * width + column] = dot4(tile[row * width + column], activations, weights)
        for i in range(tile_size):
            store(int32, sums, i * LANES, LANES, tile[i])
        zero = _zero_bytes(job)
        for row in range(min(tile_height, job.channels - first_row)):
            offsets = splat(0)
            for quad in range(0, quads, LANES):
                offsets = dot4(offsets, zero, load(int32, weight, (first_row + row) * quads + quad, quads - quad))
            offset = total(offsets)
            for at in range(row * panel_tokens, (row + 1) * panel_tokens, LANES):
                store(int32, sums, at, LANES, load(int32, sums, at, LANES) - offset)

    return inline(multiply)


def _tile_of_words(tile_height: int, width: int) -> Any:
    tile_size, panel_tokens, widened_size = tile_height * width, width * LANES, tile_height * 2 * _WIDENED_QUADS

    def multiply(job: Any, panel: int, first_row: int, sums: int) -> None:
        weight, quads, last_row = job.weight, job.quads, job.channels - 1
        tile, widened = registers(tile_size), scratch(widened_size)
        next_tile = weight + 4 * quads * (first_row + tile_height)
        for i in range(tile_size):
            tile[i] = splat(0)
        for start in range(0, quads, _WIDENED_QUADS):
            count = min(_WIDENED_QUADS, quads - start)
            for row in range(tile_height):
                for quad in range(0, count, LANES):
                    weights = load(int32, weight, min(first_row + row, last_row) * quads + start + quad, count - quad)
                    store(int32, widened, 2 * row * _WIDENED_QUADS + quad, LANES, even_bytes(weights))
                    store(int32, widened, (2 * row + 1) * _WIDENED_QUADS + quad, LANES, odd_bytes(weights))
            for odd in range(2):
                pairs, activations = widened + 4 * odd * _WIDENED_QUADS, panel + 4 * (2 * start + odd) * panel_tokens
                ahead = next_tile + 2 * tile_height * (2 * start + odd * count)
                for quad in range(count):
                    prefetch(ahead + 2 * tile_height * quad)
                    for row in range(tile_height):
                        weights = splat(read(int32, pairs, 2 * row * _WIDENED_QUADS + quad))
                        for column in range(width):
                            words = load(int32, activations, 2 * quad * panel_tokens + column * LANES, LANES)
                            tile[row * width + column] = dot2(tile[row * width + column], words, weights)
        for i in range(tile_size):
            store(int32, sums, i * LANES, LANES, tile[i])

    return inline(multiply)


@functools.cache
def _panel_kernel(width: int) -> Kernel:
    tile_height, panel_tokens, strip_size = _TILE_HEIGHTS[width], width * LANES, _STRIP * width * LANES

    multiply_tile = (_tile_of_bytes if VNNI else _tile_of_words)(tile_height, width)

    def panels(job: Any) -> None:
        channels, square, sums = job.channels, registers(LANES), scratch(strip_size)
        strips = -(-channels // _STRIP)
        while True:
            task = claim_task(job)
            if task >= strips * -(-job.tokens // panel_tokens):
                return
            first_token, strip = task // strips * panel_tokens, task % strips * _STRIP
            panel, height = job.x + 4 * _WIDENING * job.quads * first_token, min(_STRIP, channels - strip)
            for top in range(0, height, tile_height):
                multiply_tile(job, panel, strip + top, sums + 4 * top * panel_tokens)

            for token in range(first_token, min(first_token + panel_tokens, job.tokens), LANES):
                for top in range(0, height, LANES):
                    for i in range(LANES):
                        square[i] = load(int32, sums, (top + i) * panel_tokens + token - first_token, LANES)
                    transpose(square)
                    for i in range(min(LANES, job.tokens - token)):
                        _store_outputs(job, token + i, strip + top, square[i])

    return Kernel(panels, _Job, f"_{width}")


_pack_kernel = Kernel(_pack_panels, _PackJob)
_few_tokens_kernel = Kernel(_few_tokens, _Job)
