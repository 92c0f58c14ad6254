"""The compiled Adam step. It passes over each block twice: to find its moments, and then to step and encode it.

With AVX2 each vector instruction counts. Each loop has a share of the slow roots and divisions, and no long chain.
"""

import functools
import math
from typing import Any, NamedTuple

from numba import float32

from ...blocks import MAX_BLOCK_SIZE
from ...optim import DITHER_PER_NOISE, INDEX_STRIDE
from ..simd.memory import (
    float_size,
    load,
    load_float,
    prefetch,
    read,
    scratch,
    store,
    write,
)
from ..simd.runtime import Kernel, inline
from ..simd.target import LANES
from ..simd.vectors import (
    Vec,
    absolute,
    bits_of,
    fma,
    maximum,
    minimum,
    registers,
    splat,
    sqrt,
    to_float,
    where,
)
from .codes import add_signed, add_unsigned, block_scale, load_unsigned, store_signed, store_unsigned
from .master_weights import load_param, store_param
from .step_loop import PREFETCH_ELEMENTS, block_loop, step_job_type

AdamJob = step_job_type("lr", "beta1", "beta2", "eps", "decay", "l2", "sign")

# A block is staged on the stack, in the L1 cache, until its scales are known. These are the offsets of its arrays.
_PITCH = MAX_BLOCK_SIZE + LANES  # a multiple of 4 kB would make loads wait for stores to the other arrays
_FIRST, _ROOT, _LARGEST_ROOT, _GRAD, _STAGED_ELEMENTS = range(0, 5 * _PITCH, _PITCH)


class _Moments(NamedTuple):
    """An address or a scale for each of exp_avg, exp_avg_sq and max_exp_avg_sq."""

    first: Any
    second: Any
    largest: Any


class _StepArgs(NamedTuple):
    """What the loops read from a job and an entry. No store can alias this copy, so it stays in registers."""

    params: int
    grads: int
    moments: _Moments
    high: int
    low: int
    stochastic_round: bool
    grad_factor: float
    beta1: float
    weight1: float
    beta2: float
    weight2: float
    rsqrt_bias2: float
    eps: float
    neg_step_size: float
    decay: float
    l2: float


@inline
def _step_args(job: Any, entry: Any, step: float) -> _StepArgs:
    return _StepArgs(
        params=entry.param,
        grads=entry.grad,
        moments=_Moments(entry.first, entry.second, entry.largest),
        high=entry.high,
        low=entry.low,
        stochastic_round=job.stochastic_round != 0,
        grad_factor=float32(job.grad_factor),
        beta1=float32(job.beta1),
        weight1=float32((1 - job.beta1) * job.sign),
        beta2=float32(job.beta2),
        weight2=float32(1 - job.beta2),
        rsqrt_bias2=float32(1 / math.sqrt(1 - job.beta2**step)),
        eps=float32(job.eps),
        neg_step_size=float32(-job.lr / (1 - job.beta1**step)),
        decay=float32(job.decay),
        l2=float32(job.l2 * job.sign),
    )


@inline
def _drop_overflows(staged: int, width: int, amsgrad: bool) -> _Moments:
    """Zero the moments of each element whose second moment is not finite, and return the new scales."""
    first_max = second_max = largest_max = splat(0)
    for offset in range(0, width, LANES):
        finite = load(float32, staged, _ROOT + offset, LANES) < math.inf
        first = where(finite, load(float32, staged, _FIRST + offset, LANES), 0)
        root = where(finite, load(float32, staged, _ROOT + offset, LANES), 0)
        largest_root = where(finite, load(float32, staged, _LARGEST_ROOT + offset, LANES), 0) if amsgrad else root
        store(float32, staged, _FIRST + offset, LANES, first)
        store(float32, staged, _ROOT + offset, LANES, root)
        store(float32, staged, _LARGEST_ROOT + offset, LANES, largest_root)
        first_max = maximum(first_max, bits_of(absolute(first)))
        second_max = maximum(second_max, bits_of(root * root))
        largest_max = maximum(largest_max, bits_of(largest_root * largest_root))
    return _Moments(block_scale(first_max), block_scale(second_max), block_scale(largest_max))


@functools.cache
def kernel(param_dtype: int, grad_dtype: int, quantized: bool, amsgrad: bool, master: bool, coupled: bool) -> Kernel:
    """Build one variant of the kernel. As run-time branches, these arguments would slow the step by a sixth."""

    @inline
    def average_vector(args: _StepArgs, scales: _Moments, at: int, count: int, staged: int, absmax: Any) -> None:
        moments = args.moments
        prefetch(args.grads + (at + PREFETCH_ELEMENTS) * float_size(grad_dtype))
        prefetch(args.params + (at + PREFETCH_ELEMENTS) * float_size(param_dtype))
        grad = load_float(grad_dtype, args.grads, at, count) * args.grad_factor
        if coupled:
            grad = fma(load_param(param_dtype, master, args, at, count), args.l2, grad)

        if quantized:
            prefetch(moments.first + at + PREFETCH_ELEMENTS)
            prefetch(moments.second + at + PREFETCH_ELEMENTS)
            first = add_signed(moments.first, at, count, scales.first * args.beta1, grad * args.weight1)
            second = add_unsigned(moments.second, at, count, scales.second * args.beta2, grad * args.weight2 * grad)
        else:
            first = fma(load(float32, moments.first, at, count), args.beta1, grad * args.weight1)
            second = fma(load(float32, moments.second, at, count), args.beta2, grad * args.weight2 * grad)
        largest = second
        if amsgrad and quantized:
            largest = maximum(load_unsigned(moments.largest, at, count, scales.largest), second)
        elif amsgrad:
            largest = maximum(load(float32, moments.largest, at, count), second)

        store(float32, staged, _FIRST, LANES, first)
        store(float32, staged, _ROOT, LANES, sqrt(second))
        if amsgrad:
            store(float32, staged, _LARGEST_ROOT, LANES, sqrt(largest))
        if quantized:
            store(float32, staged, _GRAD, LANES, grad)
            absmax[0], absmax[1] = maximum(absmax[0], bits_of(absolute(first))), maximum(absmax[1], bits_of(second))
            if amsgrad:
                absmax[2] = maximum(absmax[2], bits_of(largest))
        else:
            store(float32, moments.first, at, count, first)
            store(float32, moments.second, at, count, second)
            if amsgrad:
                store(float32, moments.largest, at, count, largest)

    @inline
    def encode_vector(args: _StepArgs, scales: _Moments, at: int, count: int, noise: Vec, staged: int) -> None:
        first = load(float32, staged, _FIRST, LANES)
        decaying = absolute(load(float32, staged, _GRAD, LANES)) < absolute(first)
        toward_zero = where(decaying, to_float(minimum(noise, 0)) * DITHER_PER_NOISE, 0)
        store_signed(args.moments.first, at, count, first, scales.first, toward_zero)
        store_unsigned(args.moments.second, at, count, load(float32, staged, _ROOT, LANES), scales.second, noise)
        if amsgrad:
            largest_root = load(float32, staged, _LARGEST_ROOT, LANES)
            store_unsigned(args.moments.largest, at, count, largest_root, scales.largest, noise)

    @inline
    def step_vector(args: _StepArgs, scales: _Moments, at: int, count: int, noise: Vec, staged: int) -> None:
        root = load(float32, staged, _LARGEST_ROOT if amsgrad else _ROOT, LANES)
        update = load(float32, staged, _FIRST, LANES) / fma(root, args.rsqrt_bias2, args.eps)
        param = fma(update, args.neg_step_size, load_param(param_dtype, master, args, at, count) * args.decay)
        store_param(param_dtype, master, args, at, count, param, noise)
        if quantized:
            encode_vector(args, scales, at, count, noise, staged)

    @inline
    def step_block(args: _StepArgs, entry: Any, block: int, start: int, width: int, first_noise: Vec) -> None:
        # The tail is peeled off, so that the loops over full vectors have no masks or branches.
        full, staged, absmax = width & -LANES, scratch(_STAGED_ELEMENTS), registers(3)
        absmax[0] = absmax[1] = absmax[2] = splat(0)
        scales = _Moments(
            read(float32, entry.first_scale, block) if quantized else float32(1),
            read(float32, entry.second_scale, block) if quantized else float32(1),
            read(float32, entry.largest_scale, block) if quantized and amsgrad else float32(1),
        )
        for offset in range(0, full, LANES):
            average_vector(args, scales, start + offset, LANES, staged + 4 * offset, absmax)
        if full < width:
            average_vector(args, scales, start + full, width % LANES, staged + 4 * full, absmax)

        scales, noise = _Moments(block_scale(absmax[0]), block_scale(absmax[1]), block_scale(absmax[2])), first_noise
        for offset in range(0, full, LANES):
            step_vector(args, scales, start + offset, LANES, noise, staged + 4 * offset)
            noise = noise + LANES * INDEX_STRIDE
        if full < width:
            step_vector(args, scales, start + full, width % LANES, noise, staged + 4 * full)
        if not quantized:
            return

        if not (scales.first < math.inf and scales.second < math.inf):
            scales = _drop_overflows(staged, width, amsgrad)
            for offset in range(0, width, LANES):
                noise = first_noise + offset * INDEX_STRIDE
                encode_vector(args, scales, start + offset, width - offset, noise, staged + 4 * offset)
        write(float32, entry.first_scale, block, scales.first)
        write(float32, entry.second_scale, block, scales.second)
        if amsgrad:
            write(float32, entry.largest_scale, block, scales.largest)

    variant = f"_adam{param_dtype}{grad_dtype}{quantized:d}{amsgrad:d}{master:d}{coupled:d}"
    return Kernel(block_loop(_step_args, step_block), AdamJob, variant)
