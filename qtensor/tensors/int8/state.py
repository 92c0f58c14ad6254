"""What a write may replace in an Int8Weight, and every other weight on the same memory must then see."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, UntypedStorage

from .format import WeightFormat


@dataclass(eq=False)
class SharedState:
    format: WeightFormat
    margins: Tensor | None
    was_cut: bool  # when the weight was made. Unlike its format, ranks agree on this whatever they have loaded since.
    inexact_edits: int | None = None  # once floats have changed it, how many of those edits could not be undone
    clipped: Tensor | None = None  # `[out, 2]`: a column of each row, and by how much updates have overshot ±127 there
    chunks: list[Any] = field(default_factory=list)  # that have arrived, of a weight that is copied in piece by piece


_unpickled: "weakref.WeakKeyDictionary[UntypedStorage, SharedState]" = weakref.WeakKeyDictionary()


def state_for_unpickled(codes: Tensor, new: SharedState) -> SharedState:
    """Return one state for all weights that a pickle builds on the same codes, as it does for tied ones."""
    storage = codes.untyped_storage()
    if storage.nbytes() != codes.nbytes:
        return new
    earlier = _unpickled.setdefault(storage, new)
    return earlier if earlier.format == new.format else new
