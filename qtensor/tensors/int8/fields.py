"""The fields in which an Int8Weight is stored: its inner tensors, and settings that are numbers and strings."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from .. import pickling
from .format import IN, WeightFormat
from .margins import UNPLACED, Cut


def stored_settings(format: WeightFormat, dtype: torch.dtype) -> dict[str, Any]:
    settings = {
        "transposed": format.transposed,
        "rotation": format.rotation,
        "rotated_width": format.rotated_width,
        "is_cut": format.cut is not None,
        "dtype": str(dtype).removeprefix("torch."),
    }
    return settings if format.cut is None or format.cut == UNPLACED else settings | {"cut": list(format.cut)}


def parse_fields(fields: dict[str, Any]) -> tuple[dict[str, Tensor], WeightFormat, torch.dtype]:
    """Validate stored fields, and return a weight's inner tensors, format and dtype."""
    codes = fields["codes"]
    dtype = getattr(torch, fields["dtype"])
    if codes.ndim not in (2, 3) or dtype not in ops.FLOAT_DTYPES:
        raise ValueError(
            f"An Int8Weight is an fp32, bf16 or fp16 matrix, or a stack of them, not {dtype} {list(codes.shape)}."
        )
    cut = Cut(*fields.get("cut", UNPLACED)) if fields["is_cut"] else None
    format = WeightFormat(fields["transposed"], fields["rotation"], fields["rotated_width"], cut, codes.ndim == 3)
    ops.check_rotation(format.rotation)
    names = ["codes", "scale", "smoothing", *(("input_scale", "zero_point") if "input_scale" in fields else ())]
    shapes = {name: format.inner[name].shape(codes.shape) for name in names}
    if cut is not None and cut != UNPLACED:
        _check_cut(cut, format.rotation, codes.shape[IN])
        shapes["margins"] = (*codes.shape[:IN], cut.margin_width)
    for name, shape in shapes.items():
        pickling.check_tensor(name, fields[name], shape, format.inner[name].dtype, codes.device)
    return {name: fields[name] for name in shapes}, format, dtype


def check_zero_point(zero_point: Tensor | int) -> None:
    if isinstance(zero_point, Tensor) and (type(zero_point) is not Tensor or zero_point.is_meta):
        return
    for value in zero_point.flatten().tolist() if isinstance(zero_point, Tensor) else [zero_point]:
        if not -128 <= int(value) <= 127:
            raise ValueError(f"zero_point={int(value)} is not an int8. Subtract 128 from one made for uint8.")


def _check_cut(cut: Cut, rotation: int, width: int) -> None:
    if min(cut) < 0 or max(cut.before, cut.after) >= rotation or cut.padding > width or rotation == 1:
        raise ValueError(f"{cut} does not fit {width} input channels in blocks of {rotation}.")
