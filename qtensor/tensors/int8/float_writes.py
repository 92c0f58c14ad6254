"""Writing floats into an Int8Weight. Its smoothing and its input's scale stay.

New values are rounded to nearest. An update of the present values is dithered, or a small one would round away.
"""

import warnings

import torch
from torch import Tensor

from ...kernels.hadamard import rotate
from .format import quantize_rows
from .merging import is_merging
from .rounding import add_steps, merge_steps
from .weight import Int8Weight, edits

_EDITS_BEFORE_WARNING = 8
_REPLACING_CHANGE = 0.5  # relative to the weight. One so large replaces it, along with its rounding errors.


def add_floats(weight: Int8Weight, other: Tensor | float, alpha: float) -> None:
    """Add `alpha × other`. The sum is never formed in the weight's dtype, where bf16 would lose a small update."""
    weight._check_uncut()
    update = weight.codes.new_zeros(weight._format.base_shape(weight.codes), dtype=weight.dtype)
    weight._geometry.on(update).add_(other, alpha=alpha)  # in one dtype, so that subtracting undoes adding
    check_writable(weight, update)
    steps = _steps(weight, update.T if weight._format.transposed else update, slice(None))
    codes, scale = add_steps(weight.codes, weight.scale, steps)
    shrinks = bool((scale < weight.scale / 2).any())  # scales that only grow soon settle
    _store(weight, slice(None), codes, scale, inexact_edits=edits.get(weight.codes, 0) + shrinks)


def write_floats(weight: Int8Weight, values: Tensor) -> None:
    """Store new values. They are rounded to nearest, except in a merge."""
    check_writable(weight, values)
    rows, old, new = _changed_rows(weight, values)
    if not len(new):
        return
    # An edit started from the values in the weight's dtype. That rounding is no part of it.
    change = new - torch.where((new == old) | (new == 0), old, old.to(weight.dtype))
    codes, scale = quantize_rows(new, weight.smoothing, weight.rotation)
    if is_merging.get():
        steps = _steps(weight, change, rows)
        merged, merged_codes, merged_scale = merge_steps(weight.codes[rows], weight.scale[rows], steps)
        codes[merged], scale[merged] = merged_codes, merged_scale
    is_edit = len(new) == len(rows) and change.norm() < _REPLACING_CHANGE * old.norm()
    count = edits.get(weight.codes, 0) + 1 if is_edit else 0
    _store(weight, rows, codes, scale, inexact_edits=count)


def requantize(weight: Int8Weight, values: Tensor) -> None:
    """Round the output channels that change to nearest."""
    rows, _, new = _changed_rows(weight, values)
    weight.codes[rows], weight.scale[rows] = quantize_rows(new, weight.smoothing, weight.rotation)


def check_writable(weight: Int8Weight, values: Tensor) -> None:
    if not values.isfinite().all():
        raise ValueError("An Int8Weight cannot hold inf or NaN. Check the values that are being copied into it.")
    touched = weight._geometry.rows(weight._base_matrix[1]) if weight._format.grouped else slice(None)
    if weight.input_scale is not None and weight.input_scale[touched].isnan().any():
        raise ValueError(
            "This Int8Weight came from the meta device and has no input scale, which float values cannot give it. "
            "Load Int8Weights into it, with dcp.load or qtensor.load: broadcast_from_rank0 sends only floats."
        )


def _changed_rows(weight: Int8Weight, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a mask of the output channels that the values change, and those channels in fp32, before and after."""
    old = weight._dequantize_rows(slice(None))
    new = old.clone()
    in_view = weight._geometry.on(new)
    in_view.copy_(torch.where(values == in_view.to(weight.dtype), in_view, values))
    if weight._format.transposed:
        old, new = old.T, new.T
    rows = (new != old).any(dim=1)
    return rows, old[rows], new[rows]


def _steps(weight: Int8Weight, update: Tensor, rows: Tensor | slice) -> Tensor:
    return rotate(update / weight.smoothing, weight.rotation) / weight.scale[rows, None]


def _store(weight: Int8Weight, rows: Tensor | slice, codes: Tensor, scale: Tensor, *, inexact_edits: int) -> None:
    if torch.equal(codes, weight.codes[rows]) and torch.equal(scale, weight.scale[rows]):
        return
    if inexact_edits >= _EDITS_BEFORE_WARNING > edits.get(weight.codes, 0):
        warnings.warn(
            "An Int8Weight has been edited many times in ways that round it again, so it drifts. If an adapter is "
            "merged and unmerged in a loop, merge it only once, and switch it off with disable_adapter().",
            stacklevel=1,
        )
    if weight.is_static:
        warnings.warn(
            "The weights of a static int8 model have changed, as in a merge, so its input scales may be stale and "
            "clip. Calibrate it again: qtensor.quantize_(model, qtensor.Int8StaticConfig(batches, recalibrate=True)).",
            stacklevel=1,  # one location, so that a model's many layers warn once
        )
    weight.codes[rows], weight.scale[rows] = codes, scale
    edits[weight.codes] = inexact_edits
