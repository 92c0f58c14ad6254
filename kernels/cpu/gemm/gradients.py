"""Quantizing a gradient for the backward GEMM, as kernels/reference/backward.py defines it.

Each block of each token gets a slot: a header of 32-bit fields, and then the codes, padded with zeros. The slots of
one block lie together, so the GEMM reads them in order.
"""

import math
from typing import Any

from numba import float32, int8, int32

from ...backward import GRADIENT_BLOCK, MIN_STEP
from ..simd.memory import load, load_float, read, scratch, store, write
from ..simd.runtime import inline
from ..simd.target import LANES
from ..simd.vectors import (
    Vec,
    absolute,
    bits_of,
    maximum,
    reduce_absmax,
    reduce_add,
    round_even,
    splat,
    swap_lanes,
    to_int,
)
from .job import HEADER_BYTES

STEP, RESIDUAL, OFFSET = range(3)  # the offset is what the weights' shift by 128 adds to each sum
SLOT_BYTES = HEADER_BYTES + GRADIENT_BLOCK


@inline
def slot_at(job: Any, block: int, token: int) -> int:
    return job.slots + (block * job.M + token) * SLOT_BYTES


@inline
def quantize_token(job: Any, expert: int, token: int) -> None:
    values = scratch(GRADIENT_BLOCK)
    for start in range(0, job.N, GRADIENT_BLOCK):
        peak_bits = splat(0)
        for n in range(0, GRADIENT_BLOCK, LANES):
            count = job.N - start - n
            grad = load_float(job.dtype_id, job.grad, token * job.N + start + n, count)
            scaled = grad * load(float32, job.scale, expert * job.N + start + n, count)
            store(float32, values, n, LANES, scaled)
            peak_bits = maximum(peak_bits, bits_of(absolute(scaled) + swap_lanes(absolute(scaled), 1)))
        _fill_slot(slot_at(job, start // GRADIENT_BLOCK, token), values, reduce_absmax(peak_bits))


@inline
def _fill_slot(slot: int, values: int, peak: float) -> None:
    step = max(peak * float32(1 / 127), float32(MIN_STEP)) if peak < math.inf else float32(math.nan)
    inverse, residuals, code_sums = float32(1) / step, splat(0.0), splat(0)
    for n in range(0, GRADIENT_BLOCK, LANES):
        levels = load(float32, values, n, LANES) * inverse
        rounded = maximum(round_even(levels), -127)  # which replaces a NaN
        store(int8, slot + HEADER_BYTES, n, LANES, to_int(rounded))
        residuals = residuals + (levels - rounded)
        code_sums = code_sums + to_int(rounded)
    write(float32, slot, STEP, step)
    write(float32, slot, RESIDUAL, _sum_lanes(residuals))
    write(int32, slot, OFFSET, 128 * reduce_add(code_sums))


@inline
def _sum_lanes(values: Vec) -> float:
    values = values + swap_lanes(values, 8)
    values = values + swap_lanes(values, 4)
    values = values + swap_lanes(values, 2)
    total = scratch(LANES)
    store(float32, total, 0, LANES, values + swap_lanes(values, 1))
    return read(float32, total, 0)
