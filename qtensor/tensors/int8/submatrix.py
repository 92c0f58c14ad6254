"""Recognizing the views of an Int8Weight that its scales can follow."""

from collections.abc import Sequence
from typing import NamedTuple

from ..geometry import ViewGeometry


class Submatrix(NamedTuple):
    """A view that is a range of output channels by a range of input channels, in one expert or in a range of them."""

    slices: tuple[slice, slice]  # of the codes' last two axes
    transposed: bool
    experts: int | slice | None  # an index drops the dimension. None if the base is a single matrix.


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
