"""ConvRot (arXiv 2512.03673), the rotation of ComfyUI's int8 files, in terms of ours.

Its matrix is a Kronecker power of a 4 × 4 one. That equals a sign for each channel, then our rotation, and then a
permutation with signs. The first signs go into the smoothing, and the rest only moves codes, so nothing is rounded.
"""

import functools

import torch
from torch import Tensor

from ...kernels.hadamard import rotate

GROUP_SIZES = (256, 64, 16, 4, 1)  # 1 stands for no rotation


def group_size(width: int) -> int:
    """The largest group that divides this many input channels."""
    return next(size for size in GROUP_SIZES if width % size == 0)


def input_signs(width: int, group: int) -> Tensor:
    """The smoothing with which our rotation of `group` channels is ConvRot's."""
    return _matrix(group)[0].repeat(width // group)


def to_convrot(codes: Tensor, group: int) -> Tensor:
    """Reorder our `[out, in]` codes as ConvRot has them. The result is int16, since −128 may change its sign."""
    order, signs = (each.to(codes.device) for each in _permutation(group))
    return (codes.unflatten(1, (-1, group))[..., order] * signs).flatten(1)


def from_convrot(codes: Tensor, group: int) -> Tensor:
    """Invert `to_convrot`. The result is int16 too."""
    order, signs = (each.to(codes.device) for each in _permutation(group))
    return (codes.unflatten(1, (-1, group)) * signs)[..., order.argsort()].flatten(1)


def _matrix(group: int) -> Tensor:
    """ConvRot's symmetric matrix, in ±1."""
    matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(matrix) < group:
        matrix = torch.kron(matrix, 1 - 2 * torch.eye(4, dtype=torch.float32, device="cpu").flip(0))
    return matrix


@functools.cache
def _permutation(group: int) -> tuple[Tensor, Tensor]:
    """Which of our rotated channels each of ConvRot's is, and with which sign."""
    matrix = _matrix(group)
    overlaps = rotate(matrix * matrix[0], group)
    return overlaps.abs().argmax(dim=1), overlaps.sum(dim=1).sign().short()
