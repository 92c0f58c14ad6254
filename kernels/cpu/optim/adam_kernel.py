"""The compiled Adam step. It passes over each block twice: to step it, and then to encode its new moments.

With AVX2, arithmetic bounds it rather than memory, so each vector instruction in the two loops counts.
"""

import functools
import math
from typing import Any, NamedTuple

from numba import float32, int64

from ...blocks import MAX_BLOCK_SIZE
from ...optim import DITHER_PER_NOISE, INDEX_STRIDE, SEED_STRIDE, STEP_STRIDE
from ..simd.memory import BF16, float_size, load, load_float, prefetch, read, scratch, store, store_bf16, store_float, write
from ..simd.runtime import Kernel, claim_task, inline, job_type, struct, struct_reader
from ..simd.target import LANES
from ..simd.vectors import Vec, absolute, bits_of, fma, lane_numbers, maximum, minimum, registers, splat, sqrt, to_float, where
from .master_weights import load_master, store_master
from .power_codes import add_signed, add_unsigned, block_scale, load_unsigned, store_signed, store_unsigned

Entry = struct(
    *("param", "grad", "step", "seed", "first_index", "index_stride"),
    *("columns", "blocks_per_row", "blocks", "blocks_per_task", "first_task", "end_task"),
    *("first", "second", "largest", "first_scale", "second_scale", "largest_scale", "high", "low"),
)
_entry_at = struct_reader(Entry)
_Job = job_type(
    *("entries", "tasks", "block_size", "stochastic_round"),
    doubles=("lr", "beta1", "beta2", "eps", "decay", "l2", "sign"),
)

_PREFETCH_ELEMENTS = 1024

# A block waits on the stack, in the L1 cache, until its scales are known. These are its rows' first elements.
_FIRST, _ROOT, _LARGEST_ROOT, _DITHER, _FIRST_DITHER, _WAITING = range(0, 6 * MAX_BLOCK_SIZE, MAX_BLOCK_SIZE)


class _Moments(NamedTuple):
    """An address, or a scale, for each."""

    first: Any
    second: Any
    largest: Any


class _Task(NamedTuple):
    """What the loops need of a job and an entry. As a copy it can stay in registers: no store can change it."""

    params: int
    grads: int
    moments: _Moments
    high: int
    low: int
    stochastic_round: bool
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    unbias: float
    eps: float
    descent: float
    decay: float
    l2: float


@inline
def _task(job: Any, entry: Any, step: float) -> _Task:
    return _Task(
        params=entry.param,
        grads=entry.grad,
        moments=_Moments(entry.first, entry.second, entry.largest),
        high=entry.high,
        low=entry.low,
        stochastic_round=job.stochastic_round != 0,
        beta1=float32(job.beta1),
        gain1=float32((1 - job.beta1) * job.sign),
        beta2=float32(job.beta2),
        gain2=float32(1 - job.beta2),
        unbias=float32(1 / math.sqrt(1 - job.beta2**step)),
        eps=float32(job.eps),
        descent=float32(-job.lr / (1 - job.beta1**step)),
        decay=float32(job.decay),
        l2=float32(job.l2 * job.sign),
    )


@inline
def _drop_overflows(waiting: int, width: int, amsgrad: bool) -> _Moments:
    """Zero the moments of each element whose second is not finite, and give the scales of what is left."""
    first_peak = second_peak = largest_peak = splat(0)
    for offset in range(0, width, LANES):
        finite = load(float32, waiting, _ROOT + offset, LANES) < math.inf
        first = where(finite, load(float32, waiting, _FIRST + offset, LANES), 0)
        root = where(finite, load(float32, waiting, _ROOT + offset, LANES), 0)
        largest_root = where(finite, load(float32, waiting, _LARGEST_ROOT + offset, LANES), 0) if amsgrad else root
        store(float32, waiting, _FIRST + offset, LANES, first)
        store(float32, waiting, _ROOT + offset, LANES, root)
        store(float32, waiting, _LARGEST_ROOT + offset, LANES, largest_root)
        first_peak = maximum(first_peak, bits_of(absolute(first)))
        second_peak = maximum(second_peak, bits_of(root * root))
        largest_peak = maximum(largest_peak, bits_of(largest_root * largest_root))
    return _Moments(block_scale(first_peak), block_scale(second_peak), block_scale(largest_peak))


@functools.cache
def kernel(param_kind: int, grad_kind: int, quantized: bool, amsgrad: bool, corrected: bool, coupled: bool) -> Kernel:
    """The arguments are compiled in: as run-time branches they slow the step by a sixth."""

    @inline
    def step_vector(task: _Task, scales: _Moments, at: int, count: int, noise: Vec, waiting: int, peaks: Any) -> None:
        params, moments = task.params, task.moments
        prefetch(task.grads + (at + _PREFETCH_ELEMENTS) * float_size(grad_kind))
        grad = load_float(grad_kind, task.grads, at, count)
        if corrected:
            param = load_master(param_kind, params, task.high, task.low, at, count)
        else:
            param = load_float(param_kind, params, at, count)
        if coupled:
            grad = fma(param, task.l2, grad)

        if quantized:
            prefetch(moments.first + at + _PREFETCH_ELEMENTS)
            first = add_signed(moments.first, at, count, scales.first * task.beta1, grad * task.gain1)
            second = add_unsigned(moments.second, at, count, scales.second * task.beta2, grad * task.gain2 * grad)
        else:
            first = fma(load(float32, moments.first, at, count), task.beta1, grad * task.gain1)
            second = fma(load(float32, moments.second, at, count), task.beta2, grad * task.gain2 * grad)
        largest = second
        if amsgrad and quantized:
            largest = maximum(load_unsigned(moments.largest, at, count, scales.largest), second)
        elif amsgrad:
            largest = maximum(load(float32, moments.largest, at, count), second)

        param = fma(first / fma(sqrt(largest), task.unbias, task.eps), task.descent, param * task.decay)
        if corrected:
            store_master(param_kind, params, task.high, task.low, at, count, param, noise)
        elif param_kind == BF16 and task.stochastic_round:
            store_bf16(params, at, count, param, noise & 0xFFFF)
        else:
            store_float(param_kind, params, at, count, param)

        if quantized:
            dither, faded = to_float(noise) * DITHER_PER_NOISE, absolute(grad) < absolute(first)
            store(float32, waiting, _DITHER, LANES, dither)
            store(float32, waiting, _FIRST_DITHER, LANES, where(faded, minimum(dither, 0), 0))
            store(float32, waiting, _FIRST, LANES, first)
            store(float32, waiting, _ROOT, LANES, sqrt(second))
            peaks[0], peaks[1] = maximum(peaks[0], bits_of(absolute(first))), maximum(peaks[1], bits_of(second))
            if amsgrad:
                store(float32, waiting, _LARGEST_ROOT, LANES, sqrt(largest))
                peaks[2] = maximum(peaks[2], bits_of(largest))
        else:
            store(float32, moments.first, at, count, first)
            store(float32, moments.second, at, count, second)
            if amsgrad:
                store(float32, moments.largest, at, count, largest)

    @inline
    def encode_vector(task: _Task, scales: _Moments, at: int, count: int, waiting: int) -> None:
        # The loops share the prefetching, so that memory is busy during both.
        prefetch(task.params + (at + _PREFETCH_ELEMENTS) * float_size(param_kind))
        prefetch(task.moments.second + at + _PREFETCH_ELEMENTS)
        first, first_dither = load(float32, waiting, _FIRST, LANES), load(float32, waiting, _FIRST_DITHER, LANES)
        root, dither = load(float32, waiting, _ROOT, LANES), load(float32, waiting, _DITHER, LANES)
        store_signed(task.moments.first, at, count, first, scales.first, first_dither)
        store_unsigned(task.moments.second, at, count, root, scales.second, dither)
        if amsgrad:
            largest_root = load(float32, waiting, _LARGEST_ROOT, LANES)
            store_unsigned(task.moments.largest, at, count, largest_root, scales.largest, dither)

    @inline
    def step_block(task: _Task, entry: Any, block: int, start: int, width: int, noise: Vec) -> None:
        # Whole vectors have loops of their own, which are then free of masks and branches.
        whole, waiting, peaks = width & -LANES, scratch(_WAITING), registers(3)
        peaks[0] = peaks[1] = peaks[2] = splat(0)
        scales = _Moments(
            read(float32, entry.first_scale, block) if quantized else float32(1),
            read(float32, entry.second_scale, block) if quantized else float32(1),
            read(float32, entry.largest_scale, block) if quantized and amsgrad else float32(1),
        )
        for offset in range(0, whole, LANES):
            step_vector(task, scales, start + offset, LANES, noise, waiting + 4 * offset, peaks)
            noise = noise + LANES * INDEX_STRIDE
        if whole < width:
            step_vector(task, scales, start + whole, width % LANES, noise, waiting + 4 * whole, peaks)
        if not quantized:
            return

        scales = _Moments(block_scale(peaks[0]), block_scale(peaks[1]), block_scale(peaks[2]))
        if not (scales.first < math.inf and scales.second < math.inf):
            scales = _drop_overflows(waiting, width, amsgrad)
        write(float32, entry.first_scale, block, scales.first)
        write(float32, entry.second_scale, block, scales.second)
        if amsgrad:
            write(float32, entry.largest_scale, block, scales.largest)
        for offset in range(0, whole, LANES):
            encode_vector(task, scales, start + offset, LANES, waiting + 4 * offset)
        if whole < width:
            encode_vector(task, scales, start + whole, width % LANES, waiting + 4 * whole)

    def adam(job: Any) -> None:
        cursor = 0
        while True:
            number = claim_task(job)
            if number >= job.tasks:
                return
            while number >= _entry_at(job.entries, cursor).end_task:
                cursor += 1
            entry = _entry_at(job.entries, cursor)
            step = read(float32, entry.step, 0)
            task = _task(job, entry, step)
            noise = lane_numbers() * INDEX_STRIDE + (entry.seed * SEED_STRIDE + int64(step) * STEP_STRIDE)
            first_block = (number - entry.first_task) * entry.blocks_per_task
            row, column = first_block // entry.blocks_per_row, first_block % entry.blocks_per_row * job.block_size
            for block in range(first_block, min(first_block + entry.blocks_per_task, entry.blocks)):
                start, width = row * entry.columns + column, min(job.block_size, entry.columns - column)
                index = entry.first_index + row * entry.index_stride + column
                step_block(task, entry, block, start, width, noise + index * INDEX_STRIDE)
                column += width
                if column == entry.columns:
                    row, column = row + 1, 0

    return Kernel(adam, _Job, f"_{param_kind}{grad_kind}{quantized:d}{amsgrad:d}{corrected:d}{coupled:d}")
