"""The rotation as a matmul, since its butterfly stages would take dozens of launches."""

import functools

import torch
from torch import Tensor

from .. import hadamard


def rotate(values: Tensor, block: int, gain: float = 1) -> Tensor:
    """Rotate the rows of a matrix in its own dtype, and multiply them by `gain`."""
    rows, width = values.shape
    tail = width % block
    with torch.autocast(values.device.type, enabled=False):
        blocks = values[:, : width - tail].reshape(-1, block) @ _matrix(block, gain, values.dtype, values.device)
        rotated = blocks.view(rows, width - tail)
        if tail:
            rotated = torch.cat([rotated, values[:, -tail:] @ _matrix(tail, gain, values.dtype, values.device)], dim=1)
    return rotated


@functools.cache
def _matrix(size: int, gain: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (hadamard.rotate(torch.eye(size, device="cpu"), hadamard.MAX_ROTATION) * gain).to(device, dtype)
