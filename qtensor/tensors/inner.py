"""Declarations of a quantized tensor's inner tensors, and the slicing, joining and padding that follow from them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

InnerTensors = Mapping[str, Tensor]


class InnerSpec(NamedTuple):
    dtype: torch.dtype
    axes: tuple[int, ...]  # the axis of the codes that each of its leading dimensions follows. Empty if it is shared.
    padding: float  # its value where the quantized tensor is padded with zeros

    def shape(self, codes_shape: Sequence[int]) -> tuple[int, ...]:
        """Its shape, if it has no dimension of its own."""
        return tuple(codes_shape[axis] for axis in self.axes) or (1,)


class InnerSpecs(dict[str, InnerSpec]):
    """The inner tensors of one format, by name. Each method takes any subset of them."""

    def select(self, tensors: InnerTensors, index: Sequence[Any]) -> dict[str, Tensor]:
        """Return the views that belong to `codes[index]`."""
        return {
            name: tensor[tuple(index[axis] for axis in self[name].axes)] if self[name].axes else tensor
            for name, tensor in tensors.items()
        }

    def join(self, parts: Sequence[InnerTensors], axis: int, shared: InnerTensors) -> dict[str, Tensor]:
        """Concatenate along an axis of the codes. Tensors that do not follow it are copied from `shared`."""
        return {
            name: torch.cat([part[name] for part in parts], self[name].axes.index(axis))
            if axis in self[name].axes
            else tensor.clone()
            for name, tensor in shared.items()
        }

    def pad(self, tensors: InnerTensors, widths: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """Return copies that are padded by `widths[axis]`, a count before and one after, along each axis."""
        padded = {}
        for name, tensor in tensors.items():
            sides = [widths[axis] for axis in self[name].axes] + [(0, 0)] * (tensor.ndim - len(self[name].axes))
            padded[name] = F.pad(tensor, [width for side in sides[::-1] for width in side], value=self[name].padding)
        return padded
