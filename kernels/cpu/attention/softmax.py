"""The softmax of one split of a row, and the merging of a row's splits."""

import math
from typing import Any

from numba import float32, uint8

from ..simd.memory import load, load_float, read, store, store_float
from ..simd.runtime import inline
from ..simd.target import LANES
from ..simd.vectors import Vec, absolute, bits_of, fma, from_bits, lane_ids, maximum, splat, swap_lanes, to_float, where
from .job import BOOL, PEAK, TOTAL, partial_at

_LOG2_E = math.log2(math.e)
_EXP2_SERIES = tuple(math.log(2) ** power / math.factorial(power) for power in reversed(range(7)))
_ROUNDER = 1.5 * 2**23  # adding this rounds a float to a whole number, and leaves that number in the low bits


@inline
def _filled(value: float) -> Vec:
    return splat(float32(value))


@inline
def _exp(x: Vec) -> Vec:
    """The exponential of numbers that are not positive. A NaN stays, and what would be subnormal becomes zero."""
    exponent = maximum(_filled(-127), x * _LOG2_E)
    rounded = exponent + _ROUNDER
    fraction, power = exponent - (rounded - _ROUNDER), _filled(0)
    for coefficient in _EXP2_SERIES:
        power = fma(power, fraction, coefficient)
    return power * from_bits((bits_of(rounded) + 127) << 23)


@inline
def _tanh(x: Vec) -> Vec:
    decay = _exp(absolute(x) * -2.0)
    return from_bits(bits_of((1.0 - decay) / (1.0 + decay)) | (bits_of(x) & 0x8000_0000))


@inline
def _max_in_all_lanes(x: Vec) -> Vec:
    x = maximum(x, swap_lanes(x, 8))
    x = maximum(x, swap_lanes(x, 4))
    x = maximum(x, swap_lanes(x, 2))
    return maximum(x, swap_lanes(x, 1))


@inline
def _sum_in_all_lanes(x: Vec) -> Vec:
    x = x + swap_lanes(x, 8)
    x = x + swap_lanes(x, 4)
    x = x + swap_lanes(x, 2)
    return x + swap_lanes(x, 1)


@inline
def _weight(logits: Vec, peak: Vec) -> Vec:
    return _exp(logits - where(peak > -math.inf, peak, 0.0))  # the peak is −inf if every token is masked


@inline
def _masked(job: Any, logits: Vec, index: int, count: int) -> Vec:
    if job.mask_dtype_id == BOOL:
        return logits + where(to_float(load(uint8, job.mask, index, count)) > 0.0, _filled(0), -math.inf)
    return logits + load_float(job.mask_dtype_id, job.mask, index, count)


@inline
def weigh_split(job: Any, row: int, first_token: int, tokens: int, scores: int, partial: int) -> None:
    """Turn a row's scaled dot products into weights in place, and record their statistics."""
    head, peak, total = row // job.L, _filled(-math.inf), _filled(0)
    mask_start = head // job.H * job.mask_batch_stride + head % job.H * job.mask_head_stride
    mask_start += row % job.L * job.mask_query_stride + first_token
    for token in range(0, tokens, LANES):
        logits, count = load(float32, scores, token, LANES), tokens - token
        if job.softcap:
            logits = _tanh(logits * (1 / job.softcap)) * job.softcap
        if job.mask:
            logits = _masked(job, logits, mask_start + token, count)
        logits = where(to_float(lane_ids()) < count, logits, -math.inf)
        peak = maximum(logits, peak)
        store(float32, scores, token, LANES, logits)
    peak = _max_in_all_lanes(peak)
    for token in range(0, tokens, LANES):
        weights = _weight(load(float32, scores, token, LANES), peak)
        total = total + weights
        store(float32, scores, token, LANES, weights)
    store(float32, partial, job.value_size + PEAK, 1, peak)
    store(float32, partial, job.value_size + TOTAL, 1, _sum_in_all_lanes(total))


@inline
def _statistic(job: Any, row: int, split: int, which: int) -> Vec:
    return splat(read(float32, partial_at(job, row, split), job.value_size + which))


@inline
def merge_splits(job: Any, row: int) -> None:
    """Write a row's output. Each split's peak is overwritten with its weight."""
    head, size = row // job.L % job.H, job.value_size
    sink = splat(read(float32, job.sinks, head)) if job.sinks else _filled(-math.inf)
    peak = sink
    for split in range(job.splits):
        peak = maximum(_statistic(job, row, split, PEAK), peak)
    total = _weight(sink, peak)
    for split in range(job.splits):
        weight = _weight(_statistic(job, row, split, PEAK), peak)
        total = fma(weight, _statistic(job, row, split, TOTAL), total)
        store(float32, partial_at(job, row, split), size + PEAK, 1, weight)
    inverse, kv_head = where(total == 0.0, total, 1.0 / total), head // (job.H // job.kv_heads)
    for channel in range(0, size, LANES):
        sums, count = _filled(0), size - channel
        for split in range(job.splits):
            part = load(float32, partial_at(job, row, split), channel, count)
            sums = fma(part, _statistic(job, row, split, PEAK), sums)
        scale = load(float32, job.value_scale, kv_head * size + channel, count)
        store_float(job.dtype_id, job.output, row * size + channel, count, sums * inverse * scale)
