"""The fused step of SGD, Lion and Muon: one pass over memory."""

from collections.abc import Sequence

import triton
import triton.language as tl

from .. import blocks, momentum
from ..commands import run_whole
from ..momentum import MomentumOptions
from ..optim import Launch, StepOperands, contiguous_commands
from . import step_tiles as tiles
from .block_codes import SIGNED_ZERO, block_scales, encode
from .floats import INFINITY, bits_of, from_bits, load_floats, widen
from .step_plan import plan_step
from .step_table import GRAD, PARAM, find_entry, pointer_at, step_count

_COUNTER_MASK = tl.constexpr(momentum.COUNTER_MASK)
_COUNTER_MULTIPLIER = tl.constexpr(momentum.COUNTER_MULTIPLIER)
_COUNTER_INCREMENT = tl.constexpr(momentum.COUNTER_INCREMENT)
_LEAST_COUNTER_SCALE, _MOST_COUNTER_SCALE = map(tl.constexpr, momentum.COUNTER_SCALES)
_LOWEST_CODE = tl.constexpr(1 / blocks.SIGNED_LEVELS**2)


def momentum_step(batch: Sequence[StepOperands], options: MomentumOptions) -> None:
    run_whole(contiguous_commands(plan_momentum_step, batch, options))


def plan_momentum_step(batch: Sequence[StepOperands], options: MomentumOptions) -> Launch:
    return plan_step(_kernel, batch, options, _hyperparameters)


def _hyperparameters(options: MomentumOptions) -> tuple[list[float], bool]:
    rate, sign = options.weight_decay, -1 if options.maximize else 1
    decays = (rate, 0) if options.decoupled_weight_decay else (0, rate * sign)
    coefficients = options.beta, options.weight * sign, options.update_beta, options.update_weight * sign
    return [*map(float, (*decays, *coefficients))], options.use_sign


@triton.jit
def _load_momentum(pointers: tl.tuple, tile: tl.tuple) -> tl.tuple:
    """Return the momentum, the gap between the codes around it, and its scale's bits."""
    values, scales = pointers
    offsets, mask, block, block_mask = tile
    if values.dtype.element_ty == tl.uint8:
        level = tl.load(values + offsets, mask, other=SIGNED_ZERO).to(tl.float32) - SIGNED_ZERO
        scale = tl.load(scales + block, block_mask, other=0.0)
        half_gap = tl.abs(level) * (scale * _LOWEST_CODE)
        return level * half_gap, half_gap + half_gap, bits_of(scale)
    else:
        gap, bits = tl.zeros(offsets.shape, tl.float32), tl.zeros(block.shape, tl.int32)
        return tl.load(values + offsets, mask, other=0.0), gap, bits


@triton.jit
def _store_momentum(pointers: tl.tuple, tile: tl.tuple, new: tl.tensor, dither: tl.tensor, old_bits: tl.tensor) -> None:
    values, scales = pointers
    offsets, mask, block, block_mask = tile
    if values.dtype.element_ty == tl.uint8:
        new = tl.where(tl.abs(new) < INFINITY, new, 0.0)
        scale = block_scales(new)
        tl.store(values + offsets, encode(new, scale, dither, True), mask)
        lowest = bits_of(scale) - _COUNTER_MASK // 2
        count = (old_bits & _COUNTER_MASK) * _COUNTER_MULTIPLIER + _COUNTER_INCREMENT
        counted = from_bits(lowest + ((count - lowest) & _COUNTER_MASK))
        in_range = (scale > _LEAST_COUNTER_SCALE) & (scale < _MOST_COUNTER_SCALE)
        tl.store(scales + block, tl.where(in_range, counted, scale), block_mask)
    else:
        tl.store(values + offsets, new, mask)


@triton.jit(do_not_specialize=["entries"])
def _kernel(
    table: tl.tensor,
    entries: tl.tensor,
    host_lr: tl.tensor,
    device_lr: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    decoupled_decay: tl.tensor,
    coupled_decay: tl.tensor,
    beta: tl.tensor,
    weight: tl.tensor,
    update_beta: tl.tensor,
    update_weight: tl.tensor,
    USE_SIGN: tl.constexpr,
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
    grad_factor = 1.0 if grad_scale is None else tl.div_rn(1.0, widen(tl.load(grad_scale)))
    entry = find_entry(table, entries)
    shape, noises = tiles.shape_of(entry, ALIGNED), tiles.noise_of(entry, step_count(entry))
    params, grads = pointer_at(entry + PARAM, PARAM_DTYPE, ALIGNED), pointer_at(entry + GRAD, GRAD_DTYPE, ALIGNED)
    momenta, corrections = (
        tiles.moment_pointers(entry, 0, QUANTIZED, ALIGNED),
        tiles.correction_pointers(entry, ALIGNED),
    )
    lr = host_lr if device_lr is None else widen(tl.load(device_lr))
    decay = 1 - lr * decoupled_decay

    start, end = tiles.block_range(entry, HEIGHT, BLOCK_DTYPE)
    while start < end:
        tile, noise = tiles.locate_tile(start + tl.arange(0, HEIGHT)[:, None], shape, noises, WIDTH)
        start += HEIGHT
        param, grad = tl.load(params + tile[0], tile[1], other=0.0), load_floats(grads + tile[0], tile[1])
        master = tiles.widen_param(param, corrections, tile, CORRECTION_BYTES)
        grad = grad * grad_factor + master * coupled_decay
        update = grad * update_weight
        if MOMENT_COUNT:
            old, gap, old_bits = _load_momentum(momenta, tile)
            update += old * update_beta
            new = old * beta + grad * weight
            # The reference says why only small changes are rounded stochastically.
            dither = tiles.later_noise(noise, old_bits).to(tl.float32) * tiles.DITHER_PER_NOISE
            _store_momentum(momenta, tile, new, tl.where(tl.abs(new - old) < gap, dither, 0.0), old_bits)
        if USE_SIGN:
            update = (update > 0).to(tl.float32) - (update < 0).to(tl.float32)
        tiles.store_param(params, corrections, tile, master * decay - update * lr, noise, STOCHASTIC, CORRECTION_BYTES)
