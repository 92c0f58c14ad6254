"""Copying values into an Int8Weight.

Another Int8Weight brings its scales along. A chunk of one cannot always do that at once, because the rest of the weight
may still need the old scales. It is then requantized, and also kept. When the other chunks have arrived, as they do
from a checkpoint that was sharded differently, all are copied in exactly.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import backend
from .. import packing
from ..base import as_dense, aten, run_on_dense_values
from ..quantized import detach, write
from .float_writes import add_floats, check_writable, requantize, write_floats
from .format import OUT
from .merging import merging
from .weight import Int8Weight, edits

Slices = tuple[slice, slice]  # of the codes

# Besides add_ and sub_, the ops that compute a weight's new values from its present ones.
_UPDATES = (
    *(op.default for op in (aten.addmm_, aten.addr_, aten.addbmm_, aten.baddbmm_, aten.addcmul_, aten.addcdiv_)),
    *(aten.mul_.Tensor, aten.div_.Tensor, aten.lerp_.Scalar, aten.lerp_.Tensor),
)


class _Chunk(NamedTuple):
    slices: Slices
    source: Int8Weight


class _PendingChunk(NamedTuple):
    chunk: _Chunk
    written: Tensor  # the fingerprint of its part of the weight, after the last write


# By the storage and the offset of the codes, which all views of a weight share.
_pending: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, list[_PendingChunk]]] = weakref.WeakKeyDictionary()


@write.register
def write_weight(weight: Int8Weight, source: Tensor) -> None:
    target = weight._submatrix()
    base = source._as_base() if isinstance(source, Int8Weight) else None
    if target is not None and base is not None and base._format.transposed == target.transposed:
        _check_same_scheme(weight, base)
        if not weight._format.grouped:
            _write_chunk(weight, _Chunk(target.slices, base))
        elif base._format.grouped and base.codes.shape[OUT:] == weight.codes.shape[OUT:]:
            for name, inner in weight._canonical()._inner.items():
                inner.copy_(base._inner[name])
        else:
            _for_each_expert(weight, base, write_weight)
        if base.codes in edits:  # a merge may edit a clone, and copy that back
            edits[weight.codes] = edits[base.codes]
        elif weight._view is None:
            edits.pop(weight.codes, None)
    elif weight._format.grouped:
        _for_each_expert(weight, as_dense(source), write_weight)
    else:
        write_floats(weight, as_dense(source))
        _take_pending(weight)
    backend.forget(weight._inner.values())


@Int8Weight.implements(aten.add_.Tensor)  # an adapter is merged with this
def add_(weight: Tensor, other: Any, alpha: float = 1) -> Tensor:
    if not isinstance(weight, Int8Weight) or weight.is_meta or not weight.numel():
        return NotImplemented
    _check_untrained(weight)
    if weight._format.grouped:
        update = torch.as_tensor(as_dense(other), device=weight.device).expand(weight.shape)
        _for_each_expert(weight, update, functools.partial(add_, alpha=alpha), is_update=True)
    else:
        add_floats(weight, as_dense(other), alpha)
        _take_pending(weight)
    backend.forget(weight._inner.values())
    return weight


@Int8Weight.implements(aten.sub_.Tensor)  # and unmerged with this
def sub_(weight: Tensor, other: Any, alpha: float = 1) -> Tensor:
    return add_(weight, other, -alpha)


def _update_in_place(op: Any, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    _check_untrained(weight)
    with merging():
        return run_on_dense_values(op, (weight, *args), kwargs)


for _op in _UPDATES:
    Int8Weight.implements(_op)(functools.partial(_update_in_place, _op))


@Int8Weight.implements(aten.detach.default)  # and `.data`, through which a hand-written optimizer steps
def detach_weight(weight: Int8Weight) -> Tensor:
    alias: Any = detach(weight)
    alias._is_detached_from_trained = weight.requires_grad and weight._is_trained
    return alias


def _check_untrained(weight: Tensor) -> None:
    if isinstance(weight, Int8Weight) and weight._is_trained:
        raise untrainable(f"A parameter of shape {list(weight.shape)}")


def untrainable(name: str) -> ValueError:
    return ValueError(
        f"{name} is an unfrozen Int8Weight, which cannot be trained: a step is far smaller than one int8 code. Freeze "
        "it with requires_grad_(False) and train an adapter such as LoRA, or keep its layer float with skip=."
    )


def _for_each_expert(
    weight: Int8Weight, values: Tensor, write: Callable[[Any, Tensor], Any], *, is_update: bool = False
) -> None:
    """Call `write` with each expert's part of a view, and with the same part of `values`. Experts share no scales."""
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


def _check_same_scheme(weight: Int8Weight, source: Int8Weight) -> None:
    if _scheme(source) != _scheme(weight):
        raise ValueError(
            f"An Int8Weight with {_scheme(source)} cannot be copied into one with {_scheme(weight)}. "
            "Quantize both models with the same config, or load the state dict with assign=True."
        )


def _write_chunk(weight: Int8Weight, new: _Chunk) -> None:
    chunks = [chunk for chunk in _take_pending(weight) if not _overlap(chunk.slices, new.slices)] + [new]
    if weight._view is None or any(each._format.is_cut for each in (new.source, weight, weight._canonical())):
        _copy_exactly(weight, chunks)
        return

    rest = weight.codes != 0  # the codes outside the chunks that other scales would change
    scale, smoothing = weight.scale.clone(), weight.smoothing.clone()
    for (outputs, inputs), source in chunks:
        rest[outputs, inputs] = False
        scale[outputs], smoothing[inputs] = source.scale, source.smoothing
    disturbs_rest = rest[scale != weight.scale].any() or rest[:, smoothing != weight.smoothing].any()
    if not disturbs_rest and all(torch.equal(smoothing[inputs], source.smoothing) for (_, inputs), source in chunks):
        _copy_exactly(weight, chunks)
        # Column shards that were requantized, each on its own rank, have different scales for one row.
        for slices, source in chunks:
            if not torch.equal(scale[slices[0]], source.scale):
                requantize(weight._view_of(slices, source._format.transposed), source.dequantize())
    else:
        requantize(weight, new.source.dequantize())
    if rest.any() or not _cover_their_rows(weight, chunks):
        chunks[-1] = _Chunk(new.slices, new.source._map_inner(torch.clone))
        pending = [_PendingChunk(chunk, _fingerprint(weight, chunk.slices)) for chunk in chunks]
        _pending.setdefault(weight.codes.untyped_storage(), {})[int(weight.codes.storage_offset())] = pending


def _take_pending(weight: Int8Weight) -> list[_Chunk]:
    """Remove the weight's pending chunks, and return those that nothing has overwritten since."""
    pending = _pending.get(weight.codes.untyped_storage(), {}).pop(int(weight.codes.storage_offset()), [])
    return [chunk for chunk, written in pending if torch.equal(written, _fingerprint(weight, chunk.slices))]


def _fingerprint(weight: Int8Weight, slices: Slices) -> Tensor:
    """Copy a part of the inner tensors as bytes, in which NaN, an unknown input scale, equals itself."""
    return packing.pack(_select(weight, slices).values())


def _select(weight: Int8Weight, slices: Slices) -> dict[str, Tensor]:
    return weight._format.inner.select(weight._inner, slices)


def _scheme(weight: Int8Weight) -> str:
    scales = "a static input scale" if weight.is_static else "dynamic input scales"
    return scales if weight.rotation == 1 else f"{scales} and a rotation of {weight.rotation}"


def _overlap(first: Slices, second: Slices) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first, second, strict=True))


def _cover_their_rows(weight: Int8Weight, chunks: list[_Chunk]) -> bool:
    """Whether no later chunk could share a row with these. Rows of padding never arrive."""
    widths = torch.zeros(weight.codes.shape[0], dtype=torch.int64)
    for (outputs, _), source in chunks:
        widths[outputs] += source.codes.shape[1]
    return bool(((widths == 0) | (widths == weight.codes.shape[1])).all())


def _copy_exactly(weight: Int8Weight, chunks: list[_Chunk]) -> None:
    for slices, source in chunks:
        for name, destination in _select(weight, slices).items():
            destination.copy_(source._inner[name])
