"""Writing floats into an Int8Weight, a few rows at a time. Its smoothing, its rotation and its input's scale stay.

New values are rounded to nearest. An update of the present values is dithered, or a small one would round away.
"""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.hadamard import rotate
from .format import IN, OUT, quantize_rows
from .margins import UNPLACED, Cut
from .merging import is_merging
from .rounding import Rows, add_steps, merge_steps
from .weight import Int8Weight

_BAND_ELEMENTS = 2**18  # rounding takes some twenty fp32 temporaries of this size
_ACCELERATOR_BAND_ELEMENTS = 2**22  # where each of its ops costs a launch
_EDITS_BEFORE_WARNING = 8
_REPLACING_CHANGE = 0.5  # relative to the weight. One so large replaces it, along with its rounding errors.

Region = tuple[slice, ...]  # of the codes, with a slice for each axis


class _Band(NamedTuple):
    """A few whole output channels of one matrix in a base tensor."""

    weight: Int8Weight
    expert: tuple[Any, ...]  # empty if there is a single matrix
    outputs: slice

    @property
    def smoothing(self) -> Tensor:
        return self.weight.smoothing[*self.expert, : _unpadded_width(self.weight)]

    @property
    def codes(self) -> Tensor:
        return self.of(self.weight.codes)[:, : _unpadded_width(self.weight)]

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[*self.expert, self.outputs]

    def values(self) -> Tensor:
        scaled = self.codes * self.of(self.weight.scale)[:, None]
        return rotate(scaled, self.weight.rotation) * self.smoothing

    def steps(self, update: Tensor, rows: Rows) -> Tensor:
        return rotate(update / self.smoothing, self.weight.rotation) / rows.scale[:, None]

    def rows(self) -> Rows:
        codes, record = self.codes, self.weight._shared.clipped
        clipped = torch.zeros_like(codes, dtype=torch.float32)
        if record is not None:
            column, steps = self.of(record).split(1, dim=1)
            clipped.scatter_(1, column.long(), steps)
        ids = torch.arange(self.outputs.start, self.outputs.stop, device=codes.device)
        return Rows(ids, codes, self.of(self.weight.scale), clipped)

    def store(self, rows: Rows) -> None:
        weight, index = self.weight, (*self.expert, rows.ids)
        weight.codes[*index, : _unpadded_width(weight)] = rows.codes
        weight.scale[index] = rows.scale
        if weight._shared.clipped is None and rows.clipped.any():
            with torch.inference_mode(False):  # so that a later write may update it
                weight._shared.clipped = weight.scale.new_zeros((*weight.scale.shape, 2))
        if weight._shared.clipped is not None:
            column = rows.clipped.abs().argmax(dim=1, keepdim=True)
            weight._shared.clipped[index] = torch.cat([column, rows.clipped.gather(1, column)], dim=1)

    def rounded(self, rows: Rows, values: Tensor) -> Rows:
        codes, scale = quantize_rows(values, self.smoothing, self.weight.rotation)
        return Rows(rows.ids, codes, scale, torch.zeros_like(rows.clipped))


class _Edit:
    """One write of floats, which stores its bands and warns of what it does to the weight."""

    def __init__(self, weight: Int8Weight) -> None:
        self.earlier_count = weight._shared.inexact_edits or 0
        self._count: int | None = None

    def store(self, band: _Band, old: Rows, new: Rows, *, inexact_edits: int) -> None:
        if not (torch.equal(new.codes, old.codes) and torch.equal(new.scale, old.scale)):
            self._warn(band.weight, inexact_edits)
            self._count = band.weight._shared.inexact_edits = max(inexact_edits, self._count or 0)
        band.store(new)

    def _warn(self, weight: Int8Weight, inexact_edits: int) -> None:
        if inexact_edits >= _EDITS_BEFORE_WARNING > max(self.earlier_count, self._count or 0):
            warnings.warn(
                "An Int8Weight has been edited many times in ways that round it again, so it drifts. If an adapter is "
                "merged and unmerged in a loop, merge it only once, and switch it off with disable_adapter().",
                stacklevel=1,
            )
        if weight.is_static and self._count is None:
            warnings.warn(
                "The weights of a static int8 model have changed, as in a merge, so its input scales may be stale and "
                "clip. Calibrate it again: "
                "qtensor.quantize_(model, qtensor.Int8StaticConfig(batches, recalibrate=True)).",
                stacklevel=1,  # one location, so that a model's many layers warn once
            )


def add_floats(view: Int8Weight, other: Tensor, alpha: float) -> None:
    """Add `alpha × other`. The sum is never formed in the weight's dtype, where bf16 would lose a small update."""
    view._check_unmixed()
    other = other.expand(view.shape)
    _check_writable(view, (_bounds(other) * alpha).to(view.dtype))
    weight, region, other = _locate(view, other, is_update=True)
    make_whole(weight, region)
    edit = _Edit(weight)
    for band, part in _bands(weight, region, other):
        old = band.rows()
        update = torch.zeros_like(old.codes, dtype=weight.dtype)
        update[:, region[IN]].add_(part, alpha=alpha)  # in one dtype, so that subtracting undoes adding
        new = add_steps(old, band.steps(update, old))
        shrinks = bool((new.scale.abs() < old.scale.abs() / 2).any())  # scales that only grow soon settle
        edit.store(band, old, new, inexact_edits=edit.earlier_count + shrinks)


def write_floats(view: Int8Weight, values: Tensor) -> None:
    """Store new values. They are rounded to nearest, except in a merge."""
    _check_writable(view, _bounds(values))
    if view.numel() < view.codes.numel():
        view._check_unmixed()
    weight, region, values = _locate(view, values, is_update=False)
    make_whole(weight, region, keep_values=is_merging.get() or view.numel() < view.codes.numel())
    edit = _Edit(weight)
    for band, part in _bands(weight, region, values):
        is_changed, old, new = _changed_rows(band, region[IN], part)
        if not len(new):
            continue
        # An edit started from the values in the weight's dtype. That rounding is no part of it.
        change = new - torch.where((new == old) | (new == 0), old, old.to(weight.dtype))
        rows = band.rows().select(is_changed)
        result = band.rounded(rows, new)
        if is_merging.get():
            is_merged, merged = merge_steps(rows, band.steps(change, rows))
            for field, merged_field in zip(result, merged, strict=True):
                field[is_merged] = merged_field
        is_edit = values.shape[OUT] == weight.codes.shape[OUT] and is_changed.all()
        is_edit = is_edit and change.norm() < _REPLACING_CHANGE * old.norm()
        edit.store(band, rows, result, inexact_edits=edit.earlier_count + 1 if is_edit else 0)


def requantize(weight: Int8Weight, region: Region, values: Tensor) -> None:
    """Put values, laid out as the codes are, into a base tensor. Output channels that change are rounded to nearest."""
    make_whole(weight, region)
    for band, part in _bands(weight, region, values):
        is_changed, _, new = _changed_rows(band, region[IN], part)
        band.store(band.rounded(band.rows().select(is_changed), new))


def make_whole(weight: Int8Weight, region: Region, *, keep_values: bool = True) -> None:
    """Part a base tensor from the weight that it was cut from, with whose codes and scales its own will not agree.

    If it cuts through blocks, it is rotated again from its own first channel. Padding beyond the region stays.
    """
    shared, cut = weight._shared, weight._format.cut
    width = max(_unpadded_width(weight), region[IN].stop)
    padding = weight.codes.shape[IN] - width
    needs_rotating = cut is not None and (cut.margin_width or cut.padding != padding or cut == UNPLACED)
    if needs_rotating and keep_values:
        blocks = weight._whole_blocks()
        everything = tuple(slice(0, size) for size in weight.codes.shape)
        for band, _ in _bands(weight, everything, weight.codes):
            values = weight._own_channels(band._replace(weight=blocks).values())[:, :width]
            codes, scale = quantize_rows(values, weight.smoothing[*band.expert, :width], weight.rotation)
            band.of(weight.codes)[:, :width] = codes
            band.of(weight.scale)[:] = scale
    elif needs_rotating:
        weight.codes.zero_()
    if needs_rotating:
        shared.clipped = None
    shared.format = shared.format.as_whole(width)._replace(cut=Cut(0, 0, padding) if padding else None)
    shared.margins = weight.codes.new_zeros((*weight.scale.shape, 0)) if padding else None
    shared.chunks = []


def _unpadded_width(weight: Int8Weight) -> int:
    cut = weight._format.cut
    return weight.codes.shape[IN] - (cut.padding if cut else 0)


def _bounds(values: Tensor) -> Tensor:
    return torch.stack([values.amin(), values.amax()]).float()


def _check_writable(view: Int8Weight, bounds: Tensor) -> None:
    if not bounds.isfinite().all():
        raise ValueError("An Int8Weight cannot hold inf or NaN. Check the values that are being copied into it.")
    touched = view._geometry.rows(view._base_matrix[1]) if view._format.grouped else slice(None)
    if view.input_scale is not None and view.input_scale[touched].isnan().any():
        raise ValueError(
            "This Int8Weight came from the meta device and has no input scale, which float values cannot give it. "
            "Load a checkpoint of Int8Weights into it, or load the floats first and then quantize."
        )


def _locate(view: Int8Weight, values: Tensor, *, is_update: bool) -> tuple[Int8Weight, Region, Tensor]:
    """Return the base tensor, a region of its codes that holds the view, and the values for that region."""
    weight, target = view._view_at(None), view._submatrix()
    if target is not None:
        values = values.mT if target.transposed else values
        return weight, target.region, values.expand(1, -1, -1) if isinstance(target.experts, int) else values
    rows = view._geometry.rows(view._base_matrix[1])
    shape = rows.stop - rows.start, *weight.shape[1:]
    whole = values.new_zeros(shape).flatten(1) if is_update else view._dequantize_rows(rows)
    view._geometry.on(whole, rows.start).copy_(values)
    region = [rows, *(slice(0, size) for size in shape[1:])]
    axes = weight._format.axes
    return weight, tuple(region[axis] for axis in axes), whole.view(shape).permute(axes)


def _bands(weight: Int8Weight, region: Region, values: Tensor) -> Iterator[tuple[_Band, Tensor]]:
    """Yield the bands that a region touches, each with its part of the region's values."""
    *experts, outputs, _ = region
    elements = _BAND_ELEMENTS if weight.is_cpu else _ACCELERATOR_BAND_ELEMENTS
    height = max(1, elements // weight.codes.shape[IN])
    indices = itertools.product(*(range(each.start, each.stop) for each in experts))
    for expert, matrix in zip(indices, values if experts else [values], strict=True):
        for start, part in zip(range(outputs.start, outputs.stop, height), matrix.split(height), strict=True):
            yield _Band(weight, expert, slice(start, start + len(part))), part


def _changed_rows(band: _Band, inputs: slice, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a mask of the output channels that the values change, and those channels in fp32, before and after."""
    old = band.values()
    new = old.clone()
    new[:, inputs] = torch.where(values == old[:, inputs].to(band.weight.dtype), old[:, inputs], values)
    is_changed = (new != old).any(dim=1)
    return is_changed, old[is_changed], new[is_changed]
