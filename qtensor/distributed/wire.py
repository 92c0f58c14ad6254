"""An Int8Weight as tensors whose shapes a receiver can predict, whatever rotation and cut the sender's has."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.hadamard import MAX_ROTATION
from ..tensors.int8.format import WeightFormat
from ..tensors.int8.margins import UNPLACED, Cut
from ..tensors.int8.weight import Int8Weight


def to_wire(weight: Int8Weight, *, with_margins: bool = True) -> dict[str, Tensor]:
    """Return the inner tensors of a base tensor, with its format as one more, and with margins of a fixed width."""
    tensors = weight._inner
    margins = tensors.pop("margins", weight.codes[..., :0])
    format = weight._format
    numbers = format.rotation, format.rotated_width, format.cut is not None, *(format.cut or UNPLACED)
    tensors["format"] = torch.tensor(numbers, dtype=torch.int32, device="cpu").to(weight.device, non_blocking=True)
    if with_margins:
        tensors["margins"] = F.pad(margins, (0, 2 * (MAX_ROTATION - 1) - margins.shape[-1]))
    return tensors


def from_wire(tensors: dict[str, Tensor], like: Int8Weight, format: WeightFormat | None = None) -> Int8Weight:
    """Invert `to_wire`, for a weight with the layout and the dtype of `like`. A known format spares reading it."""
    inner = dict(tensors)
    numbers, margins = inner.pop("format"), inner.pop("margins", None)
    format = format or read_format(numbers.tolist(), like._format)
    if format.cut is not None and margins is None:
        format = format._replace(cut=UNPLACED)
    if format.cut is not None and format.cut != UNPLACED and margins is not None:
        inner["margins"] = margins[..., : format.cut.margin_width].contiguous()
    return Int8Weight(inner, format, like.dtype)


def read_format(numbers: Sequence[int], like: WeightFormat) -> WeightFormat:
    rotation, rotated_width, is_cut, *cut = numbers
    return like._replace(rotation=rotation, rotated_width=rotated_width, cut=Cut(*cut) if is_cut else None)
