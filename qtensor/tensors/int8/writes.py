"""Storing values in an Int8Weight.

Another Int8Weight brings its scales along. A piece of one cannot always do that at once: the rest of the weight may
still need the old scales. It is then written by value and kept, and when the other pieces have come, as they do
from a checkpoint of another layout, all are pasted in exactly.
"""

import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...kernels.blocks import MIN_SCALE, row_chunks
from ...kernels.hadamard import rotate
from ..base import TensorSubclass

if TYPE_CHECKING:
    from .weight import Int8Weight, Rectangle

    Piece = tuple[Rectangle, Int8Weight]

_LEVELS = 127

# By the storage and the offset of the codes, which all views of a weight share.
_pieces: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, list[Piece]]]" = weakref.WeakKeyDictionary()


def quantize_rows(matrix: Tensor, smoothing: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    """Symmetric codes for a float matrix, and a scale for each row."""
    codes, scale = matrix.new_empty(matrix.shape, dtype=torch.int8), smoothing.new_empty(len(matrix))
    for rows in row_chunks(*matrix.shape):
        values = rotate(matrix[rows] / smoothing, rotation)
        scale[rows] = (values.abs().amax(dim=1) / _LEVELS).clamp(min=MIN_SCALE)
        codes[rows] = (values / scale[rows, None]).round_()
    return codes, scale


def write(weight: "Int8Weight", source: Tensor) -> None:
    place = weight._rectangle()
    piece = source._cropped() if isinstance(source, type(weight)) else None
    if place is None or piece is None or piece._format.transposed != place.transposed:
        values = source.dense() if isinstance(source, TensorSubclass) else source
        if not values.isfinite().all():
            raise ValueError("An Int8Weight cannot hold inf or NaN. Check the values that are being copied into it.")
        if weight.input_scale is not None and weight.input_scale.isnan():
            raise ValueError(
                "This Int8Weight came from the meta device and has no input scale, which float values cannot give it. "
                "Load Int8Weights into it, with dcp.load or qtensor.load: broadcast_from_rank0 sends floats alone."
            )
        _write_values(weight, values)
        _take_pieces(weight)
        return
    if _recipe(piece) != _recipe(weight):
        raise ValueError(
            f"An Int8Weight with {_recipe(piece)} cannot be copied into one with {_recipe(weight)}. "
            "Quantize both models with the same config, or load the state dict with assign=True."
        )
    pieces = [earlier for earlier in _take_pieces(weight) if not _overlap(earlier[0], place)] + [(place, piece)]
    has_no_values = piece._format.is_cut or weight._format.is_cut or weight._regular()._format.is_cut
    if weight._view is None or has_no_values:
        _paste(weight, pieces)
        return

    rest = weight.codes != 0
    scale, smoothing = weight.scale.clone(), weight.smoothing.clone()
    for (outputs, inputs, _), part in pieces:
        rest[outputs, inputs], scale[outputs], smoothing[inputs] = False, part.scale, part.smoothing
    disturbs_rest = rest[scale != weight.scale].any() or rest[:, smoothing != weight.smoothing].any()
    if not disturbs_rest and all(torch.equal(smoothing[at.inputs], part.smoothing) for at, part in pieces):
        _paste(weight, pieces)
        # Column shards that were written by value, each on its own rank, have different scales for one row.
        for at, part in pieces:
            if not torch.equal(scale[at.outputs], part.scale):
                _write_values(_view(weight, at), part.dequantize())
    else:
        _write_values(weight, piece.dequantize())
    if rest.any() or not _covers(weight, pieces):
        kept = [*pieces[:-1], (place, piece.clone())]
        _pieces.setdefault(weight.codes.untyped_storage(), {})[int(weight.codes.storage_offset())] = kept  # type: ignore[assignment]


def _recipe(weight: "Int8Weight") -> str:
    scales = "a static input scale" if weight.is_static else "dynamic input scales"
    return scales if weight.rotation == 1 else f"{scales} and a rotation of {weight.rotation}"


def _take_pieces(weight: "Int8Weight") -> "list[Piece]":
    return _pieces.get(weight.codes.untyped_storage(), {}).pop(int(weight.codes.storage_offset()), [])


def _overlap(first: "Rectangle", second: "Rectangle") -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first[:2], second[:2], strict=True))


def _covers(weight: "Int8Weight", pieces: "list[Piece]") -> bool:
    """Whether no piece to come could share a row with these. Rows of padding never come."""
    widths = torch.zeros(weight.codes.shape[0], dtype=torch.int64)
    for at, part in pieces:
        widths[at.outputs] += part.codes.shape[1]
    return bool(((widths == 0) | (widths == weight.codes.shape[1])).all())


def _view(weight: "Int8Weight", at: "Rectangle") -> "Int8Weight":
    root = weight._view_at(None)
    view = (root.T if root._format.transposed else root)[at.outputs, at.inputs]
    return view.T if at.transposed else view  # type: ignore[return-value]


def _paste(weight: "Int8Weight", pieces: "list[Piece]") -> None:
    for (outputs, inputs, _), part in pieces:
        weight.codes[outputs, inputs] = part.codes
        weight.scale[outputs] = part.scale
        weight.smoothing[inputs] = part.smoothing
        for name in weight._inner_names[3:]:
            weight._inner[name].copy_(part._inner[name])


def _write_values(weight: "Int8Weight", values: Tensor) -> None:
    """Quantize the output channels that change. The smoothing and the input's scale stay."""
    old = weight._dequantize_rows(slice(None))
    new = old.clone()
    in_view = weight._geometry.on(new)
    in_view.copy_(torch.where(values == in_view.to(weight.dtype), in_view, values))
    if weight._format.transposed:
        old, new = old.T, new.T
    changed = (new != old).any(dim=1)
    weight.codes[changed], weight.scale[changed] = quantize_rows(new[changed], weight.smoothing, weight.rotation)
