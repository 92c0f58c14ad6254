"""Quantizing a gradient for the backward GEMM, as kernels/reference/backward.py defines it.

Each block of each token gets a slot: a header of 32-bit fields, and then the codes, padded with zeros. The slots of
one block lie together, so the GEMM reads them in order. Those of the remainders follow, for its second pass. Each token
also gets its outliers' channels, and their values.
"""

import math
from typing import Any

from numba import float32, int8, int32

from ...backward import FINE_LEVELS, GRADIENT_BLOCK, MIN_STEP, OUTLIERS
from ..simd.memory import load, load_float, read, scratch, store, write
from ..simd.runtime import inline
from ..simd.target import LANES
from ..simd.vectors import (
    Vec,
    absolute,
    bits_of,
    lane_ids,
    maximum,
    minimum,
    reduce_absmax,
    reduce_add,
    round_even,
    splat,
    swap_lanes,
    to_float,
    to_int,
    where,
)
from .job import HEADER_BYTES

# The offset is what the weights' shift by 128 adds to each sum. The noise, in a token's first slot, is the sum of the
# squares of all its channels' steps.
STEP, RESIDUAL, OFFSET, NOISE = range(4)
COARSE, FINE = range(2)
SLOT_BYTES = HEADER_BYTES + GRADIENT_BLOCK
OUTLIER_BYTES = 8 * OUTLIERS


@inline
def slot_at(job: Any, stage: int, block: int, token: int) -> int:
    return job.slots + ((stage * -(-job.N // GRADIENT_BLOCK) + block) * job.M + token) * SLOT_BYTES


@inline
def outlier(job: Any, token: int, index: int) -> tuple[int, float]:
    entries = job.outliers + token * OUTLIER_BYTES
    return min(read(int32, entries, index), job.N - 1), read(float32, entries, OUTLIERS + index)


@inline
def _load_scaled(job: Any, expert: int, token: int, n: int) -> Vec:
    grad = load_float(job.dtype_id, job.grad, token * job.N + n, job.N - n)
    return grad * load(float32, job.scale, expert * job.N + n, job.N - n)


@inline
def _find_outliers(job: Any, expert: int, token: int) -> Vec:
    """Give each lane the first channel at which it and the lanes that are `OUTLIERS` apart are largest, as a float."""
    largest, channels = splat(0.0), to_float(lane_ids())
    for n in range(0, job.N, LANES):
        magnitudes = absolute(_load_scaled(job, expert, token, n))
        channels = where(magnitudes > largest, to_float(lane_ids() + n), channels)
        largest = maximum(magnitudes, largest)
    peaks = maximum(largest, swap_lanes(largest, 4))
    channels = where(largest == maximum(peaks, swap_lanes(peaks, 8)), channels, math.inf)
    channels = minimum(channels, swap_lanes(channels, 4))
    return minimum(channels, swap_lanes(channels, 8))


@inline
def quantize_token(job: Any, expert: int, token: int) -> None:
    values, channels, outliers = scratch(GRADIENT_BLOCK), _find_outliers(job, expert, token), splat(0.0)
    noise = float32(0)
    for start in range(0, job.N, GRADIENT_BLOCK):
        block, peak_bits = start // GRADIENT_BLOCK, splat(0)
        for n in range(start, start + GRADIENT_BLOCK, LANES):
            scaled, is_outlier = _load_scaled(job, expert, token, n), to_float(lane_ids() + n) == channels
            outliers, rest = where(is_outlier, scaled, outliers), where(is_outlier, splat(0.0), scaled)
            store(float32, values, n - start, LANES, rest)
            peak_bits = maximum(peak_bits, bits_of(absolute(rest) + swap_lanes(absolute(rest), 1)))
        peak = reduce_absmax(peak_bits)
        step = max(peak * float32(1 / 127), float32(MIN_STEP)) if peak < math.inf else float32(math.nan)
        _fill_slots(slot_at(job, COARSE, block, token), slot_at(job, FINE, block, token), values, step)
        noise += float32(min(GRADIENT_BLOCK, job.N - start)) * step * step
    write(float32, slot_at(job, COARSE, 0, token), NOISE, noise)
    store(int32, job.outliers + token * OUTLIER_BYTES, 0, OUTLIERS, to_int(channels))
    store(float32, job.outliers + token * OUTLIER_BYTES, OUTLIERS, OUTLIERS, _sum_every_fourth(outliers))


@inline
def _fill_slots(slot: int, fine_slot: int, values: int, step: float) -> None:
    inverse, residuals, code_sums, fine_sums = float32(1) / step, splat(0.0), splat(0), splat(0)
    for n in range(0, GRADIENT_BLOCK, LANES):
        levels = maximum(load(float32, values, n, LANES) * inverse, -128)  # which replaces a NaN
        rounded = round_even(levels)
        remainders = levels - rounded
        codes, fine_codes = to_int(rounded), to_int(round_even(remainders * FINE_LEVELS))
        store(int8, slot + HEADER_BYTES, n, LANES, codes)
        store(int8, fine_slot + HEADER_BYTES, n, LANES, fine_codes)
        residuals, code_sums, fine_sums = residuals + remainders, code_sums + codes, fine_sums + fine_codes
    fine_sum = reduce_add(fine_sums)
    _write_header(slot, step, sum_lanes(residuals), reduce_add(code_sums))
    _write_header(fine_slot, step * float32(1 / FINE_LEVELS), float32(-fine_sum), fine_sum)


@inline
def _write_header(slot: int, step: float, residual: float, code_sum: int) -> None:
    write(float32, slot, STEP, step)
    write(float32, slot, RESIDUAL, residual)
    write(int32, slot, OFFSET, 128 * code_sum)


@inline
def _sum_every_fourth(values: Vec) -> Vec:
    values = values + swap_lanes(values, 8)
    return values + swap_lanes(values, 4)


@inline
def sum_lanes(values: Vec) -> float:
    values = _sum_every_fourth(values)
    values = values + swap_lanes(values, 2)
    total = scratch(LANES)
    store(float32, total, 0, LANES, values + swap_lanes(values, 1))
    return read(float32, total, 0)
