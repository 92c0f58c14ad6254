"""Writing into a 3-D Int8Weight. Its experts share no scales, so each is written as a 2-D weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .float_writes import check_writable
from .weight import Int8Weight, edits


def for_each_expert(
    weight: Int8Weight, values: Tensor, write: Callable[[Any, Tensor], Any], *, is_update: bool = False
) -> None:
    """Call `write` with each expert's part of a view, and with the same part of `values`."""
    if not isinstance(values, Int8Weight):
        check_writable(weight, values)  # before any expert has changed
    rows = weight._geometry.rows(weight._base_matrix[1])
    target = weight._submatrix()
    if target is None:  # then write whole experts
        whole = weight._dequantize_rows(rows)
        whole = torch.zeros_like(whole) if is_update else whole
        weight._geometry.on(whole, rows.start).copy_(values)
        values = whole.unflatten(1, weight._format.base_shape(weight.codes)[1:])
    before = edits.get(weight.codes)
    after = []
    for index, part in zip(range(rows.start, rows.stop), values if values.ndim == 3 else [values], strict=True):
        expert = weight._expert(index)
        if before is not None:
            edits[expert.codes] = before
        write(expert if target is None else expert._view_of(target.slices, target.transposed), part)
        if expert.codes in edits:
            after.append(edits[expert.codes])
    if after:
        edits[weight.codes] = max(after)
