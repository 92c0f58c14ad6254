"""How an Int8Weight encodes its values, and which of its views its scales can follow."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.blocks import MIN_SCALE, row_chunks
from ...kernels.hadamard import rotate
from ..geometry import ViewGeometry
from ..inner import InnerSpec, InnerSpecs
from .margins import UNPLACED, Cut

EXPERT, OUT, IN = -3, -2, -1  # the axes of the codes

_INNER = InnerSpecs(
    codes=InnerSpec(torch.int8, axes=(OUT, IN), padding=0),
    scale=InnerSpec(torch.float32, axes=(OUT,), padding=1),
    smoothing=InnerSpec(torch.float32, axes=(IN,), padding=1),
    input_scale=InnerSpec(torch.float32, axes=(), padding=1),  # only a static layer has these two
    zero_point=InnerSpec(torch.int32, axes=(), padding=0),
    margins=InnerSpec(torch.int8, axes=(OUT,), padding=0),  # only if the input channels cut a rotation block
)
_GROUPED_INNER = InnerSpecs({name: spec._replace(axes=(EXPERT, *spec.axes)) for name, spec in _INNER.items()})


class WeightFormat(NamedTuple):
    transposed: bool  # the tensor is [in, out], as GPT-2's Conv1D keeps it. The codes are always [out, in].
    rotation: int = 1
    # The width of the rotated weight that these input channels are part of. A shard that floats are written to no
    # longer fits the others, and is a whole of its own from then on.
    rotated_width: int = 0
    cut: Cut | None = None
    grouped: bool = False  # a stack of experts, each with scales of its own
    is_mixed: bool = False  # only a part of a weight with another rotation has been copied in

    @property
    def is_cut(self) -> bool:
        """Whether the kernels cannot take the codes as they are."""
        return self.cut is not None or self.is_mixed

    @property
    def inner(self) -> InnerSpecs:
        return _GROUPED_INNER if self.grouped else _INNER

    def base_shape(self, codes: Tensor) -> torch.Size:
        return self.permute(codes.shape) if self.transposed else codes.shape

    def permute(self, shape: Sequence[int]) -> torch.Size:
        """Turn the codes' shape into the tensor's, or back."""
        return torch.Size(shape[axis] for axis in self.axes)

    @property
    def axes(self) -> tuple[int, ...]:
        """The axis of the codes that each dimension of the tensor stands for."""
        matrix = (IN, OUT) if self.transposed else (OUT, IN)
        return (EXPERT, *matrix) if self.grouped else matrix

    def as_whole(self, width: int) -> "WeightFormat":
        """Return the format of a weight of this width that was rotated on its own."""
        return self._replace(rotated_width=width if self.rotation > 1 else 0, cut=None, is_mixed=False)

    def of_columns(self, columns: slice, width: int) -> "WeightFormat":
        """Return the format of some of the input channels, of which there are `width`."""
        start, stop = columns.start, columns.stop
        if self.rotation == 1 or (start, stop) == (0, width):
            return self
        if self.cut == UNPLACED:
            return self._replace(cut=None) if start == stop or (start, stop) == (0, self.rotated_width) else self
        before, after, padding = self.cut or (0, 0, 0)
        end = min(stop, width - padding)
        if start >= end:
            cut = Cut(0, 0, stop - start)
        else:
            remaining = width - padding + after - end
            cut = Cut((before + start) % self.rotation, min(-(before + end) % self.rotation, remaining), stop - end)
        return self._replace(cut=cut if any(cut) else None)

    def holds(self, part: "WeightFormat", columns: slice, width: int) -> bool:
        """Whether codes in the format `part` lie in the same blocks when they are put at these input channels."""
        return (part.rotation, part.cut) == (self.rotation, self.of_columns(columns, width).cut)


def joined_format(parts: Sequence[tuple[slice, WeightFormat]], width: int) -> WeightFormat | None:
    """Return the format that holds each part at its input channels, if there is one. Channels after them are zero."""
    filled = [(columns, part) for columns, part in parts if columns.stop - columns.start > _cut_of(part).padding]
    _, first = min(filled or parts, key=lambda placed: placed[0].start)
    columns, last = max(filled or parts, key=lambda placed: placed[0].stop)
    if first.rotation == 1:
        return first if all(part.rotation == 1 for _, part in parts) else None
    if any(part.cut == UNPLACED for _, part in parts):
        return None
    widths = {part.rotated_width for _, part in filled}
    whole = first._replace(cut=None) if len(widths) == 1 else first.as_whole(width)
    cut = Cut(_cut_of(first).before, _cut_of(last).after, _cut_of(last).padding + width - columns.stop)
    for format in (whole, whole._replace(cut=cut if any(cut) else None)):
        if all(format.holds(part, columns, width) for columns, part in parts):
            return format
    return None


def _cut_of(format: WeightFormat) -> Cut:
    return format.cut or Cut(0, 0, 0)


def quantize_rows(matrix: Tensor, smoothing: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    """Return symmetric codes for a float matrix or a stack of them, and a scale for each row."""
    codes = matrix.new_empty(matrix.shape, dtype=torch.int8)
    scale = smoothing.new_empty(matrix.shape[:-1])
    if matrix.is_meta:
        return codes, scale
    for expert, rows in itertools.product(np.ndindex(*matrix.shape[:OUT]), row_chunks(*matrix.shape[OUT:])):
        values = rotate(matrix[*expert, rows] / smoothing[*expert, :], rotation)
        scale[*expert, rows] = (values.abs().amax(dim=1) / 127).clamp(min=MIN_SCALE)
        codes[*expert, rows] = (values / scale[*expert, rows, None]).round_()
    return codes, scale


class Submatrix(NamedTuple):
    """A view that is a range of output channels by a range of input channels, in one expert or in a range of them."""

    slices: tuple[slice, slice]  # of the codes' last two axes
    transposed: bool
    experts: int | slice | None  # an index drops the dimension. None if the base is a single matrix.

    @property
    def region(self) -> tuple[slice, ...]:
        """A slice for each axis of the codes."""
        if self.experts is None:
            return self.slices
        return self.experts if isinstance(self.experts, slice) else slice(self.experts, self.experts + 1), *self.slices


def find_submatrix(view: ViewGeometry, base_shape: Sequence[int], base_is_transposed: bool) -> Submatrix | None:
    size, stride, offset = view
    *groups, rows, columns = base_shape
    if len(size) not in (2, len(base_shape)):
        return None
    first = top = left = 0
    if view.numel:  # divmod would refuse symbolic sizes
        first, top, left = offset // (rows * columns), offset // columns % rows, offset % columns
    experts: int | slice | None = None
    if len(size) == 3:
        if view.numel and size[0] > 1 and stride[0] != rows * columns:
            return None
        experts, size, stride = slice(first, first + size[0]), size[1:], stride[1:]
        if experts.stop > groups[0]:
            return None
    elif groups:
        if first >= groups[0]:
            return None
        experts = first
    for flipped in (stride[0] < stride[1], stride[0] >= stride[1]):
        (height, width), (down, across) = (size[::-1], stride[::-1]) if flipped else (size, stride)
        is_dense = (height < 2 or down == max(columns, 1)) and (width < 2 or across == 1)
        if is_dense and top + height <= rows and left + width <= columns:
            slices = slice(top, top + height), slice(left, left + width)
            return Submatrix(slices[::-1] if base_is_transposed else slices, base_is_transposed != flipped, experts)
    return None
