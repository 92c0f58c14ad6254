"""The gradient of a frozen int8 layer's input, from the codes as they are stored."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backward import FINE_LEVELS, GRADIENT_BLOCK, MIN_SIGNAL, MIN_STEP, OUTLIERS, PANEL, looped_backward
from ..hadamard import rotate


def _backward(grad: Tensor, codes: Tensor, scale: Tensor, smoothing: Tensor, rotation: int) -> Tensor:
    """Compute `rotate((grad × scale) @ codes) × smoothing`, with `grad × scale` in int8 blocks, but for its outliers.

    What a block loses to rounding is summed, and multiplied by the mean of its rows of codes. A head's rows have much
    in common, which cancels only if the many small entries of a softmax's gradient still balance the large one.
    Panels in which the product has cancelled also get the remainders' product, less that part of it.
    """
    scaled, total = grad.float() * scale, scale.new_zeros((len(grad), codes.shape[1]))
    for start in range(min(OUTLIERS, len(codes))):
        channel = scaled[:, start::OUTLIERS].abs().argmax(dim=1, keepdim=True) * OUTLIERS + start
        total = total + scaled.gather(1, channel) * codes[channel[:, 0]]
        scaled.scatter_(1, channel, 0)
    refinement, noise = torch.zeros_like(total), scale.new_zeros((len(grad), 1))
    with torch.autocast(grad.device.type, enabled=False):
        for start in range(0, len(codes), GRADIENT_BLOCK):
            block = slice(start, start + GRADIENT_BLOCK)
            values, weights = scaled[:, block], codes[block].float()
            step, mean = _step(values), weights.mean(dim=0)
            levels = values * step.reciprocal()
            rounded = levels.round()
            remainders = levels - rounded
            total += step * (rounded @ weights + remainders.sum(dim=1, keepdim=True) * mean)
            fine = (remainders * FINE_LEVELS).round()
            refinement += step / FINE_LEVELS * (fine @ weights - fine.sum(dim=1, keepdim=True) * mean)
            noise += len(weights) * step.square()
    for panel, finer in zip(total.split(PANEL, dim=1), refinement.split(PANEL, dim=1), strict=True):
        has_cancelled = panel.square().mean(dim=1, keepdim=True) < MIN_SIGNAL**2 * noise
        panel += torch.where(has_cancelled, finer, 0)
    return rotate(total, rotation) * smoothing


def _step(values: Tensor) -> Tensor:
    """The step at which each pair of neighbors sums to at most 127 in magnitude, or NaN for a row that is not finite.

    Two products of such a pair and unsigned bytes fit in int16, in which x86 without VNNI adds them.
    """
    pairs = F.pad(values.abs(), (0, values.shape[1] % 2)).unflatten(1, (-1, 2))
    peak = pairs.sum(dim=2).amax(dim=1, keepdim=True)
    return torch.where(peak.isfinite(), (peak * (1 / 127)).clamp(min=MIN_STEP), torch.nan)


int8_backward = looped_backward(_backward)
