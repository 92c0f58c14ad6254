"""The geometry of a view: where its elements lie in its base tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def contiguous_strides(size: Sequence[int]) -> tuple[int, ...]:
    stride = [1] * len(size)
    for dim in range(len(size) - 1, 0, -1):
        stride[dim - 1] = stride[dim] * max(size[dim], 1)
    return tuple(stride)


class ViewGeometry(NamedTuple):
    """The arguments of `as_strided`, relative to a contiguous base tensor."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def contiguous(size: Sequence[int]) -> "ViewGeometry":
        return ViewGeometry(tuple(size), contiguous_strides(size), 0)

    @staticmethod
    def of(tensor: Tensor) -> "ViewGeometry":
        return ViewGeometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def as_meta(self, dtype: torch.dtype) -> Tensor:
        """Return a meta tensor, on which PyTorch works out a view op's geometry and raises its usual errors."""
        return torch.empty(max(self.end, self.offset), dtype=dtype, device="meta").as_strided(*self)

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @property
    def end(self) -> int:
        """The offset one past the view's last element."""
        extent = sum((size - 1) * stride for size, stride in zip(self.size, self.stride, strict=True))
        return self.offset + extent + 1 if self.numel else 0

    @property
    def is_contiguous(self) -> bool:
        expected = contiguous_strides(self.size)
        return all(size == 1 or a == b for size, a, b in zip(self.size, self.stride, expected, strict=True))

    @property
    def is_expanded(self) -> bool:
        """Whether several elements share one memory location."""
        return any(size > 1 and stride == 0 for size, stride in zip(self.size, self.stride, strict=True))

    def rows(self, columns: int) -> slice:
        """The rows that the view touches, in a matrix of that width."""
        return slice(self.offset // columns, -(-self.end // columns)) if self.numel else slice(0, 0)

    def on(self, rows: Tensor, first_row: int = 0) -> Tensor:
        """Apply this geometry to some contiguous rows of the base matrix, which start at `first_row`."""
        if not self.numel:
            return rows.new_empty(self.size)
        return rows.as_strided(self.size, self.stride, rows.storage_offset() + self.offset - first_row * rows.shape[1])
