"""The inner loops of the int8 product where the processor multiplies bytes, four to a lane: VNNI.

It takes unsigned bytes times signed ones. So activations are offset by 128, and that offset is taken out again
together with the zero point.
"""

from typing import Any

from numba import int32

from .memory import load, prefetch, read, store, write
from .runtime import inline
from .simd import Vec, dot4, registers, splat, total
from .target import LANES

BYTES_PER_CODE = 1

_TO_UNSIGNED = 0x8080_8080
_PREFETCH_BYTES = 4096


@inline
def zero_bytes(job: Any) -> Vec:
    """The unsigned byte that stands for an activation of zero, in every position."""
    return splat(((read(int32, job.zero_point, 0) if job.zero_point else 0) + 128) * 0x0101_0101)


@inline
def store_packed(job: Any, at: int, codes: Vec) -> None:
    store(int32, job.packed, at, LANES, codes ^ _TO_UNSIGNED)


@inline
def row_products(job: Any, token: int, first_row: int, height: int, sums: int) -> None:
    quads, zero = job.quads, zero_bytes(job)
    for row in range(height):
        weight_row, x_row = job.weight + 4 * quads * (first_row + row), job.x + 4 * quads * token
        products = offsets = splat(0)
        for quad in range(0, quads, LANES):
            prefetch(weight_row + 4 * quad + _PREFETCH_BYTES)
            weights = load(int32, weight_row, quad, quads - quad)
            products = dot4(products, load(int32, x_row, quad, quads - quad) ^ _TO_UNSIGNED, weights)
            offsets = dot4(offsets, zero, weights)
        write(int32, sums, row, total(products - offsets))


def tile_product(tile_height: int, width: int) -> Any:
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
        zero = zero_bytes(job)
        for row in range(min(tile_height, job.channels - first_row)):
            offsets = splat(0)
            for quad in range(0, quads, LANES):
                offsets = dot4(offsets, zero, load(int32, weight, (first_row + row) * quads + quad, quads - quad))
            offset = total(offsets)
            for at in range(row * panel_tokens, (row + 1) * panel_tokens, LANES):
                store(int32, sums, at, LANES, load(int32, sums, at, LANES) - offset)

    return inline(multiply)
