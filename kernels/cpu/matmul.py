"""The int8 matrix product, with the zero point, scales and bias applied as each tile is stored.

Weights are read where they lie, row by row: a packed copy would undo the memory saving. It is the activations that
are packed, into panels with one token in each vector lane, and four weights at a time are broadcast against them.
The processor multiplies unsigned bytes by signed ones, so activations are offset by 128, and that offset is taken
out again together with the zero point.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from numba import float32, int32
from torch import Tensor

from .memory import FLOAT_KINDS, address_of, load, load_float, prefetch, read, scratch, store, store_float, write
from .runtime import Kernel, claim_task, inline, job_type
from .simd import Vec, dot4, registers, splat, to_float, total, transpose
from .target import AVX512, LANES

_TO_UNSIGNED = 0x8080_8080
_STRIP = 48  # weight rows to a task: a multiple of LANES and of every tile's height
_FEWEST_PACKED_TOKENS = 4
_THREAD_WORK = 1 << 16  # bytes that are worth another thread
_PREFETCH_BYTES = 4096

# A tile's height in weight rows, by its width in vectors of tokens. Its sums must fit in the registers.
_TILE_HEIGHTS = {4: 6, 2: 8, 1: 8} if AVX512 else {2: 4, 1: 8}

# Depth is counted in quads: four bytes, one lane.
_PackJob = job_type("x", "tokens", "quads", "panel_tokens", "packed")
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
    bias = None if bias is None else bias.contiguous()
    quads, kernel = -(-depth // 4), _few_tokens_kernel
    if tokens >= _FEWEST_PACKED_TOKENS:
        width = _tile_width(tokens)
        x_codes, kernel = _pack(x_codes, width * LANES), _panel_kernel(width)
    output = scale.new_empty((tokens, channels), dtype=dtype)
    kernel(
        channels * depth * (1 + tokens // LANES) // _THREAD_WORK,
        *(x_codes.data_ptr(), x_scale.data_ptr(), address_of(zero_point), tokens, quads),
        *(
            codes.data_ptr(),
            scale.data_ptr(),
            channels,
            address_of(bias),
            0 if bias is None else FLOAT_KINDS[bias.dtype],
        ),
        *(output.data_ptr(), FLOAT_KINDS[dtype]),
    )
    return output


def _tile_width(tokens: int) -> int:
    """The widest tile that is not mostly padding."""
    vectors = -(-tokens // LANES)
    return next(width for width in _TILE_HEIGHTS if -vectors % width * 4 <= vectors)


def _pack(x_codes: Tensor, panel_tokens: int) -> Tensor:
    tokens, depth = x_codes.shape
    packed = x_codes.new_empty((-(-tokens // panel_tokens), depth // 4, panel_tokens), dtype=torch.int32)
    _pack_kernel(
        tokens * depth // _THREAD_WORK, x_codes.data_ptr(), tokens, depth // 4, panel_tokens, packed.data_ptr()
    )
    return packed


def _pack_panels(job: Any) -> None:
    x, tokens, quads, panel_tokens, packed = job.x, job.tokens, job.quads, job.panel_tokens, job.packed
    square = registers(LANES)
    while True:
        first = claim_task(job) * LANES
        if first >= tokens:
            return
        start = first // panel_tokens * quads * panel_tokens + first % panel_tokens
        for quad in range(0, quads, LANES):
            for i in range(LANES):
                square[i] = load(int32, x, min(first + i, tokens - 1) * quads + quad, quads - quad) ^ _TO_UNSIGNED
            transpose(square)
            for i in range(min(LANES, quads - quad)):
                store(int32, packed, start + (quad + i) * panel_tokens, LANES, square[i])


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


@functools.cache
def _panel_kernel(width: int) -> Kernel:
    tile_height, panel_tokens = _TILE_HEIGHTS[width], width * LANES
    tile_size, strip_size = tile_height * width, _STRIP * panel_tokens

    def panels(job: Any) -> None:
        weight, quads, channels, zero = job.weight, job.quads, job.channels, _zero_bytes(job)
        tile, square, sums = registers(tile_size), registers(LANES), scratch(strip_size)
        strips = -(-channels // _STRIP)
        while True:
            task = claim_task(job)
            if task >= strips * -(-job.tokens // panel_tokens):
                return
            first_token, strip = task // strips * panel_tokens, task % strips * _STRIP
            panel, height = job.x + 4 * quads * first_token, min(_STRIP, channels - strip)

            for top in range(0, height, tile_height):
                next_tile = weight + 4 * quads * (strip + top + tile_height)
                for i in range(tile_size):
                    tile[i] = splat(0)
                for quad in range(quads):
                    prefetch(next_tile + 4 * tile_height * quad)
                    for row in range(tile_height):
                        weights = splat(read(int32, weight, min(strip + top + row, channels - 1) * quads + quad))
                        for column in range(width):
                            activations = load(int32, panel, quad * panel_tokens + column * LANES, LANES)
                            tile[row * width + column] = dot4(tile[row * width + column], activations, weights)
                for i in range(tile_size):
                    store(int32, sums, top * panel_tokens + i * LANES, LANES, tile[i])
                for row in range(top, min(top + tile_height, height)):
                    offsets = splat(0)
                    for quad in range(0, quads, LANES):
                        offsets = dot4(offsets, zero, load(int32, weight, (strip + row) * quads + quad, quads - quad))
                    offset = total(offsets)
                    for at in range(row * panel_tokens, (row + 1) * panel_tokens, LANES):
                        store(int32, sums, at, LANES, load(int32, sums, at, LANES) - offset)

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
