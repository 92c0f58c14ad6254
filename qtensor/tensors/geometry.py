"""Where a view lies in the tensor that it was taken from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class ViewGeometry(NamedTuple):
    """The arguments of `as_strided`, on the values of the whole tensor laid out contiguously."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def contiguous(size: Sequence[int]) -> "ViewGeometry":
        stride = [1] * len(size)
        for dim in range(len(size) - 1, 0, -1):
            stride[dim - 1] = stride[dim] * max(size[dim], 1)
        return ViewGeometry(tuple(size), tuple(stride), 0)

    @staticmethod
    def of(tensor: Tensor) -> "ViewGeometry":
        return ViewGeometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def as_meta(self, dtype: torch.dtype) -> Tensor:
        """A tensor without data, on which PyTorch works out a view op's geometry and raises its usual errors."""
        return torch.empty(max(self.end, self.offset), dtype=dtype, device="meta").as_strided(*self)

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @property
    def end(self) -> int:
        """One past the last element in view."""
        reach = sum((size - 1) * stride for size, stride in zip(self.size, self.stride, strict=True))
        return self.offset + reach + 1 if self.numel else 0

    @property
    def is_contiguous(self) -> bool:
        expected = ViewGeometry.contiguous(self.size).stride
        return all(size == 1 or a == b for size, a, b in zip(self.size, self.stride, expected, strict=True))

    @property
    def is_expanded(self) -> bool:
        """Whether several elements share one place."""
        return any(size > 1 and stride == 0 for size, stride in zip(self.size, self.stride, strict=True))

    def rows(self, columns: int) -> slice:
        """The rows that the window touches, in a matrix of that width."""
        return slice(self.offset // columns, -(-self.end // columns)) if self.numel else slice(0, 0)

    def on(self, rows: Tensor, first_row: int = 0) -> Tensor:
        """The window, as a view of some contiguous rows of the matrix."""
        if not self.numel:
            return rows.new_empty(self.size)
        return rows.as_strided(self.size, self.stride, rows.storage_offset() + self.offset - first_row * rows.shape[1])
