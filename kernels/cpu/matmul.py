"""The int8 matrix product, with the zero point, scales and bias applied as each tile is stored.

Weights are read where they lie, row by row: a packed copy would undo the memory saving. It is the activations that
are packed, into panels with one token in each vector lane, and weights are broadcast against them.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from numba import float32, int32
from torch import Tensor

from . import byte_products, word_products
from .memory import FLOAT_KINDS, address_of, load, load_float, read, scratch, store_float
from .runtime import Kernel, claim_task, inline, job_type
from .simd import Vec, registers, to_float, transpose
from .target import AVX512, LANES, VNNI

_products: Any = byte_products if VNNI else word_products
_store_packed, _row_products, _WIDENING = _products.store_packed, _products.row_products, _products.BYTES_PER_CODE

_STRIP = 48  # weight rows to a task: a multiple of LANES and of every tile's height
_FEWEST_PACKED_TOKENS = 4
_THREAD_WORK = 1 << 16  # bytes that are worth another thread

# A tile's height in weight rows, by its width in vectors of tokens. Its sums must fit in the registers.
_TILE_HEIGHTS = {4: 6, 2: 8, 1: 8} if AVX512 else {1: 6}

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


def _pack_panels(job: Any) -> None:
    x, tokens, quads, panel_tokens = job.x, job.tokens, job.quads, job.panel_tokens
    square = registers(LANES)
    while True:
        first = claim_task(job) * LANES
        if first >= tokens:
            return
        start = first // panel_tokens * quads * _WIDENING * panel_tokens + first % panel_tokens
        for quad in range(0, quads, LANES):
            for i in range(LANES):
                square[i] = load(int32, x, min(first + i, tokens - 1) * quads + quad, quads - quad)
            transpose(square)
            for i in range(min(LANES, quads - quad)):
                _store_packed(job, start + (quad + i) * _WIDENING * panel_tokens, square[i])


@inline
def _store_outputs(job: Any, token: int, channel: int, sums: Vec) -> None:
    count = job.channels - channel
    values = to_float(sums) * (load(float32, job.scale, channel, count) * read(float32, job.x_scale, token))
    if job.bias:
        values = values + load_float(job.bias_kind, job.bias, channel, count)
    store_float(job.output_kind, job.output, token * job.channels + channel, count, values)


def _few_tokens(job: Any) -> None:
    """Plain dot products. Reading the weights takes longer than the arithmetic, so packing would gain nothing."""
    sums = scratch(_STRIP)
    while True:
        strip = claim_task(job) * _STRIP
        if strip >= job.channels:
            return
        height = min(_STRIP, job.channels - strip)
        for token in range(job.tokens):
            _row_products(job, token, strip, height, sums)
            for row in range(0, height, LANES):
                _store_outputs(job, token, strip + row, load(int32, sums, row, LANES))


@functools.cache
def _panel_kernel(width: int) -> Kernel:
    tile_height, panel_tokens, strip_size = _TILE_HEIGHTS[width], width * LANES, _STRIP * width * LANES

    multiply_tile = _products.tile_product(tile_height, width)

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

    return Kernel(panels, _Job, f"_{_WIDENING}_{width}x{tile_height}")


_pack_kernel = Kernel(_pack_panels, _PackJob, f"_{_WIDENING}")
_few_tokens_kernel = Kernel(_few_tokens, _Job, f"_{_WIDENING}")
