"""The Adam step."""

from collections.abc import Sequence

import torch

from ..adam import AdamOptions
from ..blocks import FINE_SHIFT, MOMENT_QMAPS, matrix_shape
from ..optim import DITHER_PER_NOISE, StepOperands
from .blocks import dequantize_blocks, encode
from .optim import load_grad, load_param, rounding_noise, step_chunks, store_param


def adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> None:
    """Update each parameter and its state in place. The moments are exp_avg, exp_avg_sq and maybe max_exp_avg_sq."""
    step_chunks(_step_chunk, batch, options)


def _step_chunk(tensors: StepOperands, options: AdamOptions) -> None:
    shape = matrix_shape(tensors.param.shape)
    param, grad = load_param(tensors).reshape(shape), load_grad(tensors, options.grad_scale).reshape(shape)
    stored = [moment.view(shape) for moment in tensors.moments]
    formats = [(MOMENT_QMAPS[i == 0], i == 0, options.block_size) for i in range(len(stored))]
    moments = [
        dequantize_blocks(moment, tensors.scales[i], *formats[i]) if tensors.scales else moment
        for i, moment in enumerate(stored)
    ]
    assert tensors.step is not None
    lr, step = options.lr.double().reshape(()), tensors.step.double()

    if options.maximize:
        grad = -grad
    if options.decoupled_weight_decay:
        param = param * (1 - lr * options.weight_decay).float()
    elif options.weight_decay:
        grad = grad + param * options.weight_decay
    moments[0] = moments[0] + (grad - moments[0]) * (1 - options.beta1)
    moments[1] = moments[1] * options.beta2 + grad * (1 - options.beta2) * grad
    if len(moments) == 3:
        moments[2] = torch.maximum(moments[2], moments[1])
    denominator = moments[-1].sqrt() * (1 - options.beta2**step).rsqrt().float() + options.eps
    param = param - moments[0] * (lr / (1 - options.beta1**step)).float() / denominator

    noise = rounding_noise(tensors, *shape)
    store_param(tensors, param.view(tensors.param.shape), noise.view(tensors.param.shape), options.stochastic_round)

    if not tensors.scales:
        for destination, moment in zip(stored, moments, strict=True):
            destination.copy_(moment)
        return
    # An element whose second moment has overflowed is reset, or it would set its whole block's scale.
    finite = moments[1].isfinite()
    high_bits = (noise >> (32 - FINE_SHIFT)) & (2**FINE_SHIFT - 1)
    dither = high_bits * 2.0**-FINE_SHIFT - 0.5
    # With round-to-nearest, a small first moment would not decay once its gradient vanishes, and the weight would drift
    # forever. So it is rounded stochastically there, but never away from zero, which would perturb small weights.
    toward_zero = torch.where(grad.abs() < moments[0].abs(), noise.clamp(max=0) * DITHER_PER_NOISE, 0.0)
    for i, moment in enumerate(moments):
        kept = torch.where(finite, moment, 0.0)
        codes, scale = encode(kept, *formats[i], toward_zero if i == 0 else dither)
        stored[i].copy_(codes)
        tensors.scales[i].copy_(scale)
