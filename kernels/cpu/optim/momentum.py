"""The fused step of SGD, Lion and Muon. It passes over each block twice: to step it, and to encode its momentum."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numba import float32, int32

from ...blocks import MAX_BLOCK_SIZE, SIGNED_LEVELS
from ...commands import run_whole
from ...momentum import COUNTER_INCREMENT, COUNTER_MASK, COUNTER_MULTIPLIER, COUNTER_SCALES, MomentumOptions
from ...optim import DITHER_PER_NOISE, INDEX_STRIDE, STEP_STRIDE, Launch, StepOperands, contiguous_commands
from ..simd.memory import DTYPE_IDS, float_size, load, load_float, prefetch, read, scratch, store, write
from ..simd.runtime import Kernel, inline
from ..simd.target import LANES
from ..simd.vectors import Vec, absolute, bits_of, fma, maximum, splat, to_float, where
from .codes import block_scale, load_levels, store_signed
from .master_weights import load_param, store_param
from .step_loop import PREFETCH_ELEMENTS, block_loop, plan_step, step_job_type

MomentumJob = step_job_type("lr", "beta", "weight", "update_beta", "update_weight", "decay", "l2", "use_sign")

# A block is staged on the stack, in the L1 cache, until its scale is known. These are the offsets of its arrays.
_MOMENTUM, _DITHER, _STAGED_ELEMENTS = range(0, 3 * MAX_BLOCK_SIZE, MAX_BLOCK_SIZE)


def momentum_step(batch: Sequence[StepOperands], options: MomentumOptions) -> None:
    run_whole(contiguous_commands(plan_momentum_step, batch, options))


def plan_momentum_step(batch: Sequence[StepOperands], options: MomentumOptions) -> Launch:
    return plan_step(batch, options.block_size, _variant_of, _configure)


def _variant_of(tensors: StepOperands) -> tuple[int, int, bool, bool]:
    """The arguments of `kernel`."""
    param, grad, _, _, scales, corrections, *_ = tensors
    return DTYPE_IDS[param.dtype], DTYPE_IDS[grad.dtype], bool(scales), bool(corrections)


def _configure(variant: Any, options: MomentumOptions) -> tuple[Kernel, Any, Sequence[float]]:
    lr, rate, sign = float(options.lr), options.weight_decay, -1 if options.maximize else 1
    decay, l2 = (1 - lr * rate, 0.0) if options.decoupled_weight_decay else (1.0, rate * sign)
    coefficients = options.beta, options.weight * sign, options.update_beta, options.update_weight * sign
    return kernel(*variant), MomentumJob, (lr, *coefficients, decay, l2, options.use_sign)


class _MomentumArgs(NamedTuple):
    """What the loops read from a job and an entry. No store can alias this copy, so it stays in registers."""

    params: int
    grads: int
    momentum: int  # 0 if there is none
    high: int
    low: int
    stochastic_round: bool
    grad_factor: float
    neg_lr: float
    beta: float
    weight: float
    update_beta: float
    update_weight: float
    decay: float
    l2: float
    use_sign: bool


@inline
def _step_args(job: Any, entry: Any, step: float) -> _MomentumArgs:
    return _MomentumArgs(
        params=entry.param,
        grads=entry.grad,
        momentum=entry.first,
        high=entry.high,
        low=entry.low,
        stochastic_round=job.stochastic_round != 0,
        grad_factor=float32(job.grad_factor),
        neg_lr=float32(-job.lr),
        beta=float32(job.beta),
        weight=float32(job.weight),
        update_beta=float32(job.update_beta),
        update_weight=float32(job.update_weight),
        decay=float32(job.decay),
        l2=float32(job.l2),
        use_sign=job.use_sign != 0,
    )


@inline
def _drop_non_finite(staged: int, width: int) -> float:
    """Zero each momentum that is not finite, and return the new scale."""
    absmax = splat(0)
    for offset in range(0, width, LANES):
        momentum = load(float32, staged, _MOMENTUM + offset, LANES)
        momentum = where(absolute(momentum) < math.inf, momentum, 0)
        store(float32, staged, _MOMENTUM + offset, LANES, momentum)
        absmax = maximum(absmax, bits_of(absolute(momentum)))
    return block_scale(absmax)


@functools.cache
def kernel(param_dtype: int, grad_dtype: int, quantized: bool, master: bool) -> Kernel:
    """Build one variant of the kernel."""

    @inline
    def step_vector(
        args: _MomentumArgs, unit: float, old_bits: int, at: int, count: int, noise: Vec, staged: int
    ) -> Vec:
        """Step one vector, and return its new momentum. `unit` is the lowest code's value, `old_bits` the scale's."""
        prefetch(args.grads + (at + PREFETCH_ELEMENTS) * float_size(grad_dtype))
        param = load_param(param_dtype, master, args, at, count)
        grad = fma(param, args.l2, load_float(grad_dtype, args.grads, at, count) * args.grad_factor)
        if quantized:
            prefetch(args.momentum + at + PREFETCH_ELEMENTS)
            level = load_levels(args.momentum, at, count)
            half_gap = absolute(level) * unit
            old = level * half_gap
        else:
            prefetch(args.params + (at + PREFETCH_ELEMENTS) * float_size(param_dtype))
            old = half_gap = load(float32, args.momentum, at, count) if args.momentum else splat(float32(0))

        update, new = fma(old, args.update_beta, grad * args.update_weight), fma(old, args.beta, grad * args.weight)
        if args.use_sign:
            update = where(update > 0, splat(float32(1)), where(update < 0, splat(float32(-1)), 0))
        store_param(param_dtype, master, args, at, count, fma(update, args.neg_lr, param * args.decay), noise)

        if quantized:
            dither = to_float(noise + old_bits * STEP_STRIDE) * DITHER_PER_NOISE
            store(float32, staged, _DITHER, LANES, where(absolute(new - old) < half_gap + half_gap, dither, 0))
            store(float32, staged, _MOMENTUM, LANES, new)
        elif args.momentum:
            store(float32, args.momentum, at, count, new)
        return new

    @inline
    def encode_vector(args: _MomentumArgs, scale: float, at: int, count: int, staged: int) -> None:
        # The loops share the prefetching, so that memory is busy during both.
        prefetch(args.params + (at + PREFETCH_ELEMENTS) * float_size(param_dtype))
        momentum, dither = load(float32, staged, _MOMENTUM, LANES), load(float32, staged, _DITHER, LANES)
        store_signed(args.momentum, at, count, momentum, scale, dither)

    @inline
    def step_block(args: _MomentumArgs, entry: Any, block: int, start: int, width: int, noise: Vec) -> None:
        # The tail is peeled off, so that the loops over full vectors have no masks or branches.
        full, staged, absmax = width & -LANES, scratch(_STAGED_ELEMENTS), splat(0)
        unit = read(float32, entry.first_scale, block) * float32(1 / SIGNED_LEVELS**2) if quantized else float32(1)
        old_bits = read(int32, entry.first_scale, block) if quantized else int32(0)
        for offset in range(0, full, LANES):
            new = step_vector(args, unit, old_bits, start + offset, LANES, noise, staged + 4 * offset)
            absmax, noise = maximum(absmax, bits_of(absolute(new))), noise + LANES * INDEX_STRIDE
        if full < width:
            new = step_vector(args, unit, old_bits, start + full, width % LANES, noise, staged + 4 * full)
            absmax = maximum(absmax, bits_of(absolute(new)))
        if not quantized:
            return

        scale = block_scale(absmax)
        if not scale < math.inf:
            scale = _drop_non_finite(staged, width)
        write(float32, entry.first_scale, block, scale)
        if COUNTER_SCALES[0] < scale < COUNTER_SCALES[1]:
            lowest = read(int32, entry.first_scale, block) - COUNTER_MASK // 2
            count = old_bits * COUNTER_MULTIPLIER + COUNTER_INCREMENT
            write(int32, entry.first_scale, block, lowest + ((count - lowest) & COUNTER_MASK))
        for offset in range(0, full, LANES):
            encode_vector(args, scale, start + offset, LANES, staged + 4 * offset)
        if full < width:
            encode_vector(args, scale, start + full, width % LANES, staged + 4 * full)

    variant = f"_momentum{param_dtype}{grad_dtype}{quantized:d}{master:d}"
    return Kernel(block_loop(_step_args, step_block), MomentumJob, variant)
