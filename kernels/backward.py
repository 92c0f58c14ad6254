"""The backward pass of a frozen layer: how every backend quantizes a gradient, and the pass that does not."""

from collections.abc import Callable

import torch
from torch import Tensor

from .groups import group_rows

# The output channels that share a step in a token's gradient. With one step for all, a head's largest entries would
# round the thousands of others to zero. A block's sums also fit in fp32, so a contraction may be of any length.
GRADIENT_BLOCK = 256
OUTLIERS = 4  # entries of a token's gradient that stay in fp32: the largest of every fourth channel, from each start
MIN_STEP = torch.finfo(torch.float32).tiny  # its reciprocal is finite

# Rounding errs in proportion to the gradient, so a product in which most of it cancels needs more bits. Attention's
# keys are such a case: their gradient follows what all queries share, to which the weights are nearly orthogonal.
# So where a panel of a token's product has a root mean square under MIN_SIGNAL times the norm of its channels' steps,
# a second pass multiplies the remainders of rounding, in finer steps. Others need only the first.
PANEL = 128  # input channels
MIN_SIGNAL = 550.0  # codes of a typical size, 38, turn steps into noise of 38 / √12 = 11. This keeps that under 2%.
FINE_LEVELS = 64  # in one step


def looped_backward(backward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Build an `int8_backward` from a function of one expert's rows and weight. Rows past the last group get zeros."""

    def grouped(
        grad: Tensor, offsets: Tensor | None, codes: Tensor, scale: Tensor, smoothing: Tensor, rotation: int
    ) -> Tensor:
        if offsets is None:
            return backward(grad, codes[0], scale[0], smoothing[0], rotation).to(grad.dtype)
        result = grad.new_empty((len(grad), codes.shape[2])).zero_()
        for group, rows in group_rows(offsets, len(grad)):
            result[rows] = backward(grad[rows], codes[group], scale[group], smoothing[group], rotation)
        return result

    return grouped


def float_backward(dequantize_weight: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Build a backward pass that multiplies by dequantized values, one expert at a time. It is differentiable."""

    def backward(grad: Tensor, codes: Tensor, scale: Tensor, smoothing: Tensor, rotation: int) -> Tensor:
        return grad @ dequantize_weight(codes[None], scale[None], smoothing[None], rotation, grad.dtype)[0]

    return looped_backward(backward)
