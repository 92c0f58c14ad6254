"""The int8 product as plain dot products. With few tokens, reading the weights takes longer than the arithmetic."""

import functools
from typing import Any

from numba import int32

from ..simd.memory import load, prefetch, scratch, write
from ..simd.runtime import Kernel, claim_task, inline
from ..simd.target import LANES
from ..simd.vectors import Vec, dot2, dot4, even_bytes, odd_bytes, registers, splat, subtract_words, total
from .activations import zero_point_of
from .job import HEADER_BYTES, Job, store_outputs, token_at, token_preparer, wait_for_tokens

_ROWS_AT_ONCE = 4  # they share the work on the token's codes
_PREFETCH_BYTES = 4096

_prepare_tokens = token_preparer(inline(lambda job, token: None))


@inline
def _add_byte_products(sums: Vec, codes: Vec, zero_point: int, weights: Vec) -> Vec:
    """One side must be unsigned, so the codes and their zero point are offset by 128."""
    offsets = dot4(splat(0), splat((zero_point + 128) * 0x0101_0101), weights)
    return dot4(sums, codes ^ 0x8080_8080, weights) - offsets


@inline
def _add_word_products(sums: Vec, codes: Vec, zero_point: int, weights: Vec) -> Vec:
    zero = splat((zero_point & 0xFFFF) * 0x0001_0001)
    even, odd = subtract_words(even_bytes(codes), zero), subtract_words(odd_bytes(codes), zero)
    return dot2(dot2(sums, even, even_bytes(weights)), odd, odd_bytes(weights))


@functools.cache
def kernel(vnni: bool) -> Kernel:
    add_products = _add_byte_products if vnni else _add_word_products

    @inline
    def multiply_rows(job: Any, codes: int, first_row: int) -> Vec:
        """The sums for a vector's worth of weight rows."""
        weight, quads, last_row, zero_point = job.weight, job.depth // 4, job.channels - 1, zero_point_of(job)
        whole, products, sums = quads & -LANES, registers(_ROWS_AT_ONCE), scratch(LANES)
        for top in range(first_row, first_row + LANES, _ROWS_AT_ONCE):
            ahead = weight + 4 * quads * (top + _ROWS_AT_ONCE) + _PREFETCH_BYTES
            for row in range(_ROWS_AT_ONCE):
                products[row] = splat(0)
                if whole < quads:
                    weights = load(int32, weight, min(top + row, last_row) * quads + whole, quads % LANES)
                    products[row] = add_products(products[row], load(int32, codes, whole, LANES), zero_point, weights)
            for quad in range(0, whole, LANES):
                for row in range(_ROWS_AT_ONCE):
                    prefetch(ahead + 4 * (_ROWS_AT_ONCE * quad + LANES * row))
                    weights = load(int32, weight, min(top + row, last_row) * quads + quad, LANES)
                    products[row] = add_products(products[row], load(int32, codes, quad, LANES), zero_point, weights)
            for row in range(_ROWS_AT_ONCE):
                write(int32, sums, top - first_row + row, total(products[row]))
        return load(int32, sums, 0, LANES)

    def few_tokens(job: Any) -> None:
        _prepare_tokens(job)
        wait_for_tokens(job)

        # One task for each thread, since prefetching has to get going anew in each.
        height = -(-job.channels // (job.threads * LANES)) * LANES
        while True:
            first_row = claim_task(job) * height
            if first_row >= job.channels:
                return
            for row in range(first_row, min(first_row + height, job.channels), LANES):
                for token in range(job.tokens):
                    store_outputs(job, token, row, multiply_rows(job, token_at(job, token) + HEADER_BYTES, row))

    return Kernel(few_tokens, Job, f"_{vnni:d}")
