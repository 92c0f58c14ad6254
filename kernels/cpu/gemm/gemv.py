"""The int8 matmul as one GEMV per token, for a small M, where reading the weights takes longer than the arithmetic."""

import functools
from typing import Any

from numba import int32

from ..simd.memory import load, prefetch, scratch, write
from ..simd.runtime import Kernel, claim_task, inline
from ..simd.target import LANES
from ..simd.vectors import Vec, dot2, dot4, even_bytes, odd_bytes, reduce_add, registers, splat, subtract_words
from .activations import zero_point_of
from .job import HEADER_BYTES, GemmJob, store_outputs, token_at, token_preparer, wait_for_tokens

_PREFETCH_BYTES = 5120

_prepare_tokens = token_preparer(inline(lambda job, token: None))


@inline
def _accumulate_bytes(sums: Vec, codes: Vec, zero_point: int, weights: Vec) -> Vec:
    """Accumulate with VNNI. One operand must be unsigned, so the codes and their zero point are offset by 128."""
    offsets = dot4(splat(0), splat((zero_point + 128) * 0x0101_0101), weights)
    return sums + (dot4(splat(0), codes ^ 0x8080_8080, weights) - offsets)  # so no dot waits for the last


@inline
def _accumulate_words(sums: Vec, codes: Vec, zero_point: int, weights: Vec) -> Vec:
    """Accumulate without VNNI, in 16-bit words, which cannot saturate."""
    zero = splat((zero_point & 0xFFFF) * 0x0001_0001)
    even, odd = subtract_words(even_bytes(codes), zero), subtract_words(odd_bytes(codes), zero)
    return dot2(dot2(sums, even, even_bytes(weights)), odd, odd_bytes(weights))


@functools.cache
def worker(vnni: bool, unroll: int) -> Any:
    """Build the function with which a thread does its share of a job, `unroll` weight rows at a time."""
    accumulate = _accumulate_bytes if vnni else _accumulate_words

    @inline
    def multiply_rows(job: Any, codes: int, first_row: int) -> Vec:
        """Compute one token's dot products with `LANES` weight rows."""
        weight, dwords, last_row, zero_point = job.weight, job.K // 4, job.N - 1, zero_point_of(job)
        full, partials, sums = dwords & -LANES, registers(unroll), scratch(LANES)
        for top in range(first_row, first_row + LANES, unroll):
            ahead = weight + 4 * dwords * (top + unroll) + _PREFETCH_BYTES
            for row in range(unroll):
                partials[row] = splat(0)
                if full < dwords:
                    weights = load(int32, weight, min(top + row, last_row) * dwords + full, dwords % LANES)
                    partials[row] = accumulate(partials[row], load(int32, codes, full, LANES), zero_point, weights)
            for dword in range(0, full, LANES):
                for row in range(unroll):
                    prefetch(ahead + 4 * (unroll * dword + LANES * row))
                    weights = load(int32, weight, min(top + row, last_row) * dwords + dword, LANES)
                    partials[row] = accumulate(partials[row], load(int32, codes, dword, LANES), zero_point, weights)
            for row in range(unroll):
                write(int32, sums, top - first_row + row, reduce_add(partials[row]))
        return load(int32, sums, 0, LANES)

    def work(job: Any) -> None:
        _prepare_tokens(job)
        wait_for_tokens(job, job.M)

        # One task for each thread, since prefetching restarts with each task.
        height = -(-job.N // (job.threads * LANES)) * LANES
        while True:
            first_row = claim_task(job) * height
            if first_row >= job.N:
                return
            for row in range(first_row, min(first_row + height, job.N), LANES):
                for token in range(job.M):
                    store_outputs(job, token, row, multiply_rows(job, token_at(job, token) + HEADER_BYTES, row))

    return inline(work)


@functools.cache
def kernel(vnni: bool, unroll: int) -> Kernel:
    work = worker(vnni, unroll)

    def gemv(job: Any) -> None:
        work(job)

    return Kernel(gemv, GemmJob, f"_{vnni:d}{unroll}")
