"""The step of SGD, Lion and Muon."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..blocks import SIGNED_LEVELS, SIGNED_ZERO, matrix_shape
from ..momentum import COUNTER_INCREMENT, COUNTER_MASK, COUNTER_MULTIPLIER, COUNTER_SCALES, MomentumOptions
from ..optim import DITHER_PER_NOISE, STEP_STRIDE, StepOperands
from .blocks import dequantize_blocks, encode, per_element
from .optim import load_grad, load_param, rounding_noise, step_chunks, store_param, wrap_to_int32


def momentum_step(batch: Sequence[StepOperands], options: MomentumOptions) -> None:
    """Update each parameter, and its momentum if it has one, in place."""
    step_chunks(_step_chunk, batch, options)


def _step_chunk(tensors: StepOperands, options: MomentumOptions) -> None:
    shape, lr = matrix_shape(tensors.param.shape), options.lr.double().reshape(())
    param, grad = load_param(tensors).reshape(shape), load_grad(tensors, options.grad_scale).reshape(shape)
    old = tensors.moments[0].view(shape) if tensors.moments else torch.zeros_like(grad)
    if tensors.scales:
        old = dequantize_blocks(old, tensors.scales[0], "power", True, options.block_size)
    noise = rounding_noise(tensors, *shape)

    if options.maximize:
        grad = -grad
    if options.decoupled_weight_decay:
        param = param * (1 - lr * options.weight_decay).float()
    elif options.weight_decay:
        grad = grad + param * options.weight_decay
    update = old * options.update_beta + grad * options.update_weight
    new = old * options.beta + grad * options.weight
    param = param - (update.sign() if options.use_sign else update) * lr.float()
    store_param(tensors, param.view(tensors.param.shape), noise.view(tensors.param.shape), options.stochastic_round)

    if tensors.scales:
        old_bits = tensors.scales[0].view(torch.int32).long()
        noise = wrap_to_int32(noise + per_element(old_bits * STEP_STRIDE, options.block_size, shape[1]))
        # Rounding to nearest adds half the variance that stochastic rounding does, but it would lose every change that
        # is smaller than the gap between two codes. So only those are rounded stochastically.
        unit = per_element(tensors.scales[0] * SIGNED_LEVELS**-2, options.block_size, shape[1])
        gap = 2 * (tensors.moments[0].view(shape).float() - SIGNED_ZERO).abs() * unit
        dither = torch.where((new - old).abs() < gap, noise * DITHER_PER_NOISE, 0.0)
        new, scale = encode(new.nan_to_num(0.0, 0.0, 0.0), "power", True, options.block_size, dither)
        tensors.scales[0].copy_(_with_next_count(scale, old_bits))
    if tensors.moments:
        tensors.moments[0].view(shape).copy_(new)


def _with_next_count(scale: Tensor, old_bits: Tensor) -> Tensor:
    """The float nearest to `scale` whose low bits follow those of the old scale."""
    lowest = scale.view(torch.int32) - COUNTER_MASK // 2
    bits = lowest + ((old_bits * COUNTER_MULTIPLIER + COUNTER_INCREMENT - lowest) & COUNTER_MASK)
    return torch.where((COUNTER_SCALES[0] < scale) & (scale < COUNTER_SCALES[1]), bits.int().view(torch.float32), scale)
