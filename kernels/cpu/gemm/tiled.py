"""The int8 GEMM in register tiles, with one output channel in each lane.

A permanently packed copy of the weights would undo the memory saving. So a thread packs `BLOCK_N` rows at a time, and
broadcasts the tokens' codes against them. The CPU multiplies unsigned bytes by signed ones, hence

    Σ w (x − zero point) = Σ (w + 128) (x − center) − 128 Σ (x − center) + (center − zero point) Σ w

where the center is zero, unless that instruction can saturate: see saturation.py.
"""

import functools
from typing import Any

from numba import int8, int32

from ..simd.memory import load, load_columns, read, scratch, store, write
from ..simd.runtime import Kernel, atomic_add, claim_task, inline
from ..simd.target import LANES
from ..simd.vectors import Vec, dot4, dot4_saturating, registers, splat
from . import saturation
from .activations import zero_point_of
from .job import HEADER_BYTES, SCALE, GemmJob, padded_k, store_outputs, token_at, token_preparer, wait_for_tokens
from .microkernels import BLOCK_N, BLOCK_VECTORS, LINE_BYTES, RegisterTile, microkernel, with_tile_registers

_SHIFT, _OFFSET, _REMAINDERS = range(SCALE + 1, SCALE + 4)  # this kernel's fields in a token's header
_SQUARE = LANES * LANES
MIN_M = 4  # for fewer tokens, the GEMV is faster
_BLOCK_M = 256  # more tokens would not fit in the cache, and fewer would pack the weights more often


@inline
def _remainders_at(job: Any, token: int) -> int:
    return job.workspace + job.remainders_offset + token * job.token_bytes * saturation.REMAINDER_BYTES_PER_CODE


@inline
def packing_buffer(job: Any, thread: int) -> int:
    return job.workspace + job.packed_offset + thread * BLOCK_N * padded_k(job.K)


@functools.cache
def worker(tile: RegisterTile) -> Any:
    """Build the function with which a thread does its share of a job, given its `packing_buffer`."""
    tile_m, tile_vectors, saturates, uses_amx = tile
    dot, multiply_tile, sums_size = dot4_saturating if saturates else dot4, microkernel(tile), tile_m * BLOCK_N
    max_stride = LINE_BYTES * (2 if uses_amx else 1)  # the other loops prefetch one line for each dword

    @inline
    def center_token(job: Any, token: int) -> None:
        header = token_at(job, token)
        codes, K, length = header + HEADER_BYTES, job.K, padded_k(job.K)
        code_sum = saturation.sum_of_codes(codes, K)
        center = code_sum // K if saturates else 0
        for k in range(K, length):
            write(int8, codes, k, center)
        write(int32, header, _SHIFT, center - zero_point_of(job))
        write(int32, header, _OFFSET, 128 * (code_sum - center * K))
        if saturates:
            write(int32, header, _REMAINDERS, saturation.split_pairs(codes, length, center, _remainders_at(job, token)))

    @inline
    def pack_rows(job: Any, first_row: int, packed: int) -> Vec:
        """Transpose `LANES` weight rows by dwords into `packed`, and return their row sums."""
        weight, dwords, last_row = job.weight, job.K // 4, job.N - 1
        row_sums, square = splat(0), scratch(_SQUARE)
        # Rows that lie a multiple of a kilobyte apart would evict one another from the L1 cache.
        in_place = dwords & -LANES if first_row + LANES <= job.N and job.K % 1024 else 0
        for dword in range(0, dwords, LANES):
            source, row_bytes = weight + 4 * (first_row * dwords + dword), 4 * dwords
            if dword >= in_place:
                source, row_bytes = square, 4 * LANES
                for i in range(LANES):
                    weights = load(int32, weight, min(first_row + i, last_row) * dwords + dword, dwords - dword)
                    store(int32, square, i * LANES, LANES, weights)
            for group in range(0, LANES, 4):
                columns = load_columns(source + 4 * group, row_bytes)
                for i in range(4):
                    row_sums = dot(row_sums, splat(0x0101_0101), columns[i])
                    store(int32, packed, (dword + group + i) * LANES, LANES, columns[i] ^ 0x8080_8080)
        return row_sums

    @inline
    def finish_token(job: Any, token: int, first_n: int, packed: int, pitch: int, row_sums: Any, sums: int) -> None:
        header, exact = token_at(job, token), registers(BLOCK_VECTORS)
        shift, offset = read(int32, header, _SHIFT), read(int32, header, _OFFSET)
        for vector in range(BLOCK_VECTORS):
            exact[vector] = load(int32, sums, vector * LANES, LANES) + row_sums[vector] * shift - offset
        for index in range(read(int32, header, _REMAINDERS) if saturates else 0):
            dword, four_codes = saturation.remainder(_remainders_at(job, token), index)
            for vector in range(BLOCK_VECTORS):
                weights = load(int32, packed + vector * pitch, dword * LANES, LANES)
                exact[vector] = dot(exact[vector], weights, splat(four_codes))
        for vector in range(BLOCK_VECTORS):
            if first_n + vector * LANES < job.N:
                store_outputs(job, token, first_n + vector * LANES, exact[vector])

    prepare_tokens = token_preparer(center_token)

    @inline
    def work(job: Any, packed: int) -> None:
        prepare_tokens(job)
        pitch, blocks = LANES * padded_k(job.K), -(-job.N // BLOCK_N)
        sums, row_sums = scratch(sums_size), registers(BLOCK_VECTORS)
        task = claim_task(job)
        while task // blocks * _BLOCK_M < job.M:
            first_token, first_n = task // blocks * _BLOCK_M, task % blocks * BLOCK_N
            end_token = min(first_token + _BLOCK_M, job.M)
            for vector in range(BLOCK_VECTORS):
                row_sums[vector] = pack_rows(job, first_n + vector * LANES, packed + vector * pitch)
            wait_for_tokens(job, job.M)

            # The next task is claimed early, so that its weights can arrive during this one's arithmetic.
            task = claim_task(job)
            tiles = -(-(end_token - first_token) // tile_m) * (BLOCK_VECTORS // tile_vectors)
            ahead, stride = job.weight + task % blocks * BLOCK_N * job.K, min(-(-4 * BLOCK_N // tiles), max_stride)
            for top in range(first_token, end_token, tile_m):
                codes = token_at(job, top) + HEADER_BYTES
                for vector in range(0, BLOCK_VECTORS, tile_vectors):
                    weights, tile_sums = packed + vector * pitch, sums + 4 * LANES * vector
                    multiply_tile(codes, job.token_bytes, job.K, weights, pitch, tile_sums, ahead, stride)
                    ahead += stride * (job.K // 4)
                for row in range(min(tile_m, end_token - top)):
                    finish_token(job, top + row, first_n, packed, pitch, row_sums, sums + 4 * BLOCK_N * row)

    return with_tile_registers(tile, work)


@functools.cache
def kernel(tile: RegisterTile) -> Kernel:
    work = worker(tile)

    def tiled_gemm(job: Any) -> None:
        work(job, packing_buffer(job, atomic_add(job, "claimed_buffers", 1)))

    return Kernel(tiled_gemm, GemmJob, f"_{tile}")
