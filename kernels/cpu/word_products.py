"""The inner loops of the int8 product without VNNI, where the processor's byte product would saturate.

Both sides are widened to 16 bits: the activations as they are packed, and the weights a few kilobytes at a time.
"""

from typing import Any

from numba import int32

from .memory import load, prefetch, read, scratch, store, write
from .runtime import inline
from .simd import Vec, dot2, even_bytes, odd_bytes, registers, splat, subtract_words, total
from .target import LANES

BYTES_PER_CODE = 2

_WIDENED_QUADS = 256  # of each row of a tile, at a time
_ROWS_AT_ONCE = 4  # they share the widening of the activations


@inline
def _zero_words(job: Any) -> Vec:
    return splat(((read(int32, job.zero_point, 0) if job.zero_point else 0) & 0xFFFF) * 0x0001_0001)


@inline
def store_packed(job: Any, at: int, codes: Vec) -> None:
    store(int32, job.packed, at, LANES, subtract_words(even_bytes(codes), _zero_words(job)))
    store(int32, job.packed, at + job.panel_tokens, LANES, subtract_words(odd_bytes(codes), _zero_words(job)))


@inline
def row_products(job: Any, token: int, first_row: int, height: int, sums: int) -> None:
    weight, quads, last_row = job.weight, job.quads, job.channels - 1
    x_row, zero, products = job.x + 4 * quads * token, _zero_words(job), registers(_ROWS_AT_ONCE)
    for top in range(first_row, first_row + height, _ROWS_AT_ONCE):
        ahead = weight + 4 * quads * (top + 2 * _ROWS_AT_ONCE)
        for row in range(_ROWS_AT_ONCE):
            products[row] = splat(0)
        for quad in range(0, quads, LANES):
            codes = load(int32, x_row, quad, quads - quad)
            even, odd = subtract_words(even_bytes(codes), zero), subtract_words(odd_bytes(codes), zero)
            for row in range(_ROWS_AT_ONCE):
                prefetch(ahead + 4 * (_ROWS_AT_ONCE * quad + LANES * row))
                weights = load(int32, weight, min(top + row, last_row) * quads + quad, quads - quad)
                products[row] = dot2(dot2(products[row], even, even_bytes(weights)), odd, odd_bytes(weights))
        for row in range(_ROWS_AT_ONCE):
            write(int32, sums, top - first_row + row, total(products[row]))


def tile_product(tile_height: int, width: int) -> Any:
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
