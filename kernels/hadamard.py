"""The block Hadamard rotation, which spreads an outlier channel over its block before quantization."""

import torch
from torch import Tensor

MAX_ROTATION = 256
BUTTERFLY_GAIN = 0.5**0.5  # makes each butterfly stage orthonormal


def rotate(values: Tensor, block: int) -> Tensor:
    """Rotate each `block` elements of the last dimension. This is its own inverse, and a block of 1 does nothing.

    Each butterfly stage skips an incomplete group, so a ragged tail is rotated in blocks of descending size.
    """
    width, half = values.shape[-1], 1
    while half < block and 2 * half <= width:
        end = width - width % (2 * half)
        low, high = values[..., :end].unflatten(-1, (-1, 2, half)).unbind(-2)
        mixed = torch.stack([low + high, low - high], dim=-2).flatten(-3) * BUTTERFLY_GAIN
        values = torch.cat([mixed, values[..., end:]], dim=-1) if end < width else mixed
        half *= 2
    return values
