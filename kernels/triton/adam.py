"""The fused Adam step: one pass over memory."""

import math
import sys
from collections.abc import Sequence

import triton
import triton.language as tl

from ..adam import AdamOptions
from ..commands import run_whole
from ..optim import Launch, StepOperands, contiguous_commands
from . import step_tiles as tiles
from .floats import INFINITY, load_floats, widen
from .step_plan import plan_step
from .step_table import GRAD, PARAM, find_entry, pointer_at, step_count


def adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> None:
    run_whole(contiguous_commands(plan_adam_step, batch, options))


def plan_adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> Launch:
    return plan_step(_kernel, batch, options, _hyperparameters)


def _hyperparameters(options: AdamOptions) -> tuple[list[float], bool]:
    log_betas = [math.log(max(beta, sys.float_info.min)) for beta in (options.beta1, options.beta2)]
    weights = 1 - options.beta1, 1 - options.beta2
    sign = -1 if options.maximize else 1
    scalars = options.weight_decay, sign, *weights, options.beta2, *log_betas, options.eps
    return [*map(float, scalars)], options.decoupled_weight_decay


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """Compute `1 - exp(x)`, by its series near zero: fp32 would cancel there, and fp64 is slow on most GPUs."""
    series = 1 + x / 8
    for term in tl.static_range(7, 1, -1):
        series = 1 + x * series * (1 / term)
    return tl.where(x > -0.5, -x * series, 1 - tl.exp(x))


@triton.jit(do_not_specialize=["entries"])
def _kernel(
    table: tl.tensor,
    entries: tl.tensor,
    host_lr: tl.tensor,
    device_lr: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    weight_decay: tl.tensor,
    grad_factor: tl.tensor,
    weight1: tl.tensor,
    weight2: tl.tensor,
    beta2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    eps: tl.tensor,
    DECOUPLED: tl.constexpr,
    PARAM_DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    QUANTIZED: tl.constexpr,
    MOMENT_COUNT: tl.constexpr,
    CORRECTION_BYTES: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    ALIGNED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_DTYPE: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    if found_inf is not None and tl.load(found_inf) != 0:
        return
    if grad_scale is not None:
        grad_factor *= tl.div_rn(1.0, widen(tl.load(grad_scale)))
    entry = find_entry(table, entries)
    shape = tiles.shape_of(entry, ALIGNED)
    params, grads = pointer_at(entry + PARAM, PARAM_DTYPE, ALIGNED), pointer_at(entry + GRAD, GRAD_DTYPE, ALIGNED)
    firsts = tiles.moment_pointers(entry, 0, QUANTIZED, ALIGNED)
    seconds = tiles.moment_pointers(entry, 1, QUANTIZED, ALIGNED)
    largests = tiles.moment_pointers(entry, 2, QUANTIZED, ALIGNED)
    corrections = tiles.correction_pointers(entry, ALIGNED)

    step = step_count(entry)
    lr = host_lr if device_lr is None else widen(tl.load(device_lr))
    step_size, rsqrt_bias2 = lr / _one_minus_exp(step * log_beta1), tl.rsqrt(_one_minus_exp(step * log_beta2))
    decay = 1 - lr * weight_decay
    noises = tiles.noise_of(entry, step)

    start, end = tiles.block_range(entry, HEIGHT, BLOCK_DTYPE)
    while start < end:
        block = start + tl.arange(0, HEIGHT)[:, None]
        start += HEIGHT
        tile, noise = tiles.locate_tile(block, shape, noises, WIDTH)
        param = tl.load(params + tile[0], tile[1], other=0.0)
        grad = load_floats(grads + tile[0], tile[1]) * grad_factor
        first, second = tiles.load_moment(firsts, tile, 1.0, True), tiles.load_moment(seconds, tile, beta2, False)
        master = tiles.widen_param(param, corrections, tile, CORRECTION_BYTES)

        if DECOUPLED:
            master *= decay
        else:
            grad = tl.where(weight_decay != 0, grad + master * weight_decay, grad)
        first += (grad - first) * weight1
        second += grad * weight2 * grad
        largest = second
        if MOMENT_COUNT == 3:
            largest = tl.maximum(
                tiles.load_moment(largests, tile, 1.0, False), second, propagate_nan=tl.PropagateNan.ALL
            )
        inverse_root = tl.rsqrt(tl.sqrt(largest) * rsqrt_bias2 + eps)  # squaring it takes half as long as dividing
        master -= first * step_size * inverse_root * inverse_root
        tiles.store_param(params, corrections, tile, master, noise, STOCHASTIC, CORRECTION_BYTES)

        # The reference says why overflowed elements are dropped, and why the first moment only rounds toward zero.
        keep = second < INFINITY
        dither = noise.to(tl.float32) * tiles.DITHER_PER_NOISE
        toward_zero = tl.minimum(dither, 0.0) * (tl.abs(grad) < tl.abs(first)).to(tl.float32)
        tiles.store_moment(firsts, tile, first, keep, toward_zero, True)
        tiles.store_moment(seconds, tile, second, keep, noise, False)
        if MOMENT_COUNT == 3:
            tiles.store_moment(largests, tile, largest, keep, noise, False)
