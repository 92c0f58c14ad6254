"""The int8 product in tiles of registers, with one output channel in each lane.

A packed copy of the weights would undo the memory saving. So a thread transposes one strip of rows at a time, and
broadcasts the tokens' codes against it. The processor multiplies unsigned bytes by signed ones, hence

    Σ w (x − zero point) = Σ (w + 128) (x − center) − 128 Σ (x − center) + (center − zero point) Σ w

where the center is zero, unless that product saturates: see saturation.py.
"""

import functools
from typing import Any

from numba import int8, int32

from ..simd.memory import load, load_columns, prefetch, read, scratch, store, write
from ..simd.runtime import Kernel, advance, claim_task, inline
from ..simd.target import LANES
from ..simd.vectors import Vec, dot4, dot4_saturating, registers, splat
from . import saturation
from .activations import zero_point_of
from .job import HEADER_BYTES, OFFSET, REMAINDERS, SHIFT, Job, padded_depth, store_outputs, token_at, token_preparer, wait_for_tokens

_LINE_BYTES = 64
_SQUARE = LANES * LANES
_STRIP_VECTORS = 2  # so that no two threads write to one cache line, even of 16-bit outputs
STRIP = _STRIP_VECTORS * LANES
_TASK_TOKENS = 256  # more would crowd their codes out of the cache, and fewer would transpose the weights more often


@inline
def _remainders_at(job: Any, token: int) -> int:
    return job.workspace + job.remainders_offset + token * job.token_bytes * saturation.REMAINDER_BYTES_PER_CODE


@functools.cache
def kernel(tile_tokens: int, tile_vectors: int, saturates: bool) -> Kernel:
    """A tile's sums must fit in the registers."""
    dot, tile_size, sums_size = dot4_saturating if saturates else dot4, tile_tokens * tile_vectors, tile_tokens * STRIP

    @inline
    def center_token(job: Any, token: int) -> None:
        header = token_at(job, token)
        codes, depth, length = header + HEADER_BYTES, job.depth, padded_depth(job.depth)
        code_sum = saturation.sum_of_codes(codes, depth)
        center = code_sum // depth if saturates else 0
        for k in range(depth, length):
            write(int8, codes, k, center)
        write(int32, header, SHIFT, center - zero_point_of(job))
        write(int32, header, OFFSET, 128 * (code_sum - center * depth))
        if saturates:
            write(int32, header, REMAINDERS, saturation.cut(codes, length, center, _remainders_at(job, token)))

    @inline
    def transpose_rows(job: Any, first_row: int, panel: int) -> Vec:
        """Lay out a vector's worth of weight rows, a quad of each at a time, and give their sums."""
        weight, quads, last_row = job.weight, job.depth // 4, job.channels - 1
        row_sums, square = splat(0), scratch(_SQUARE)
        # Rows that lie a multiple of a kilobyte apart would evict one another from the L1 cache.
        in_place = quads & -LANES if first_row + LANES <= job.channels and job.depth % 1024 else 0
        for quad in range(0, quads, LANES):
            source, row_bytes = weight + 4 * (first_row * quads + quad), 4 * quads
            if quad >= in_place:
                source, row_bytes = square, 4 * LANES
                for i in range(LANES):
                    weights = load(int32, weight, min(first_row + i, last_row) * quads + quad, quads - quad)
                    store(int32, square, i * LANES, LANES, weights)
            for group in range(0, LANES, 4):
                columns = load_columns(source + 4 * group, row_bytes)
                for i in range(4):
                    row_sums = dot(row_sums, splat(0x0101_0101), columns[i])
                    store(int32, panel, (quad + group + i) * LANES, LANES, columns[i] ^ 0x8080_8080)
        return row_sums

    @inline
    def multiply_tile(job: Any, token: int, panels: int, panel_bytes: int, sums: int, ahead: int, pace: int) -> None:
        """It may run on past the last token: the workspace has room for that."""
        codes, token_bytes, tile = token_at(job, token) + HEADER_BYTES, job.token_bytes, registers(tile_size)
        for i in range(tile_size):
            tile[i] = splat(0)
        for quad in range(job.depth // 4):
            prefetch(ahead + pace * quad)
            for row in range(tile_tokens):
                four_codes = splat(read(int32, codes + row * token_bytes, quad))
                for column in range(tile_vectors):
                    weights = load(int32, panels + column * panel_bytes, quad * LANES, LANES)
                    tile[row * tile_vectors + column] = dot(tile[row * tile_vectors + column], weights, four_codes)
        for i in range(tile_size):
            store(int32, sums, i // tile_vectors * STRIP + i % tile_vectors * LANES, LANES, tile[i])

    @inline
    def finish_token(job: Any, token: int, strip: int, panels: int, panel_bytes: int, row_sums: Any, sums: int) -> None:
        header, exact = token_at(job, token), registers(_STRIP_VECTORS)
        shift, offset = read(int32, header, SHIFT), read(int32, header, OFFSET)
        for vector in range(_STRIP_VECTORS):
            exact[vector] = load(int32, sums, vector * LANES, LANES) + row_sums[vector] * shift - offset
        for index in range(read(int32, header, REMAINDERS) if saturates else 0):
            quad, four_codes = saturation.remainder(_remainders_at(job, token), index)
            for vector in range(_STRIP_VECTORS):
                weights = load(int32, panels + vector * panel_bytes, quad * LANES, LANES)
                exact[vector] = dot(exact[vector], weights, splat(four_codes))
        for vector in range(_STRIP_VECTORS):
            if strip + vector * LANES < job.channels:
                store_outputs(job, token, strip + vector * LANES, exact[vector])

    prepare_tokens = token_preparer(center_token)

    def many_tokens(job: Any) -> None:
        prepare_tokens(job)
        panel_bytes, strips = LANES * padded_depth(job.depth), -(-job.channels // STRIP)
        panels = job.workspace + job.strips_offset + advance(job, "claimed_strips", 1) * _STRIP_VECTORS * panel_bytes
        sums, row_sums = scratch(sums_size), registers(_STRIP_VECTORS)
        task = claim_task(job)
        while task // strips * _TASK_TOKENS < job.tokens:
            first_token, strip = task // strips * _TASK_TOKENS, task % strips * STRIP
            end_token = min(first_token + _TASK_TOKENS, job.tokens)
            for vector in range(_STRIP_VECTORS):
                row_sums[vector] = transpose_rows(job, strip + vector * LANES, panels + vector * panel_bytes)
            wait_for_tokens(job)

            # The next task is claimed early, so that its weights can arrive during this one's arithmetic.
            task = claim_task(job)
            tiles = -(-(end_token - first_token) // tile_tokens) * (_STRIP_VECTORS // tile_vectors)
            ahead, pace = job.weight + task % strips * STRIP * job.depth, min(-(-4 * STRIP // tiles), _LINE_BYTES)
            for top in range(first_token, end_token, tile_tokens):
                for vector in range(0, _STRIP_VECTORS, tile_vectors):
                    tile_sums = sums + 4 * LANES * vector
                    multiply_tile(job, top, panels + vector * panel_bytes, panel_bytes, tile_sums, ahead, pace)
                    ahead += pace * (job.depth // 4)
                for row in range(min(tile_tokens, end_token - top)):
                    finish_token(job, top + row, strip, panels, panel_bytes, row_sums, sums + 4 * STRIP * row)

    return Kernel(many_tokens, Job, f"_{tile_tokens}x{tile_vectors}_{saturates:d}")
