"""The aten ops that an Int8Weight handles in int8."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import aten
from .linear import linear
from .weight import Int8Weight


def _as_right_operand(x: Tensor, matrix: Tensor) -> Int8Weight | None:
    """The weight, if `x @ matrix` is a layer's forward product.

    Backward multiplies by the other orientation. That falls back to dequantized values, as gradients must: they are
    nothing like the inputs that the scales were measured on.
    """
    weight = matrix._cropped() if isinstance(matrix, Int8Weight) and not isinstance(x, Int8Weight) else None
    return weight if weight is not None and weight._format.transposed else None


@Int8Weight.implements(aten.mm.default)
def mm(x: Tensor, matrix: Tensor) -> Tensor:
    weight = _as_right_operand(x, matrix)
    return NotImplemented if weight is None else linear(x, weight, None)


@Int8Weight.implements(aten.addmm.default)
def addmm(addend: Tensor, x: Tensor, matrix: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if (weight := _as_right_operand(x, matrix)) is None:
        return NotImplemented
    if beta == alpha == 1 and addend.shape == weight.scale.shape:
        return linear(x, weight, addend)
    product = linear(x, weight, None) * alpha
    return product + addend * beta if beta else product


@Int8Weight.implements(aten.bmm.default)  # linear on non-contiguous input expands the weight along the batch
def bmm(x: Tensor, matrices: Tensor) -> Tensor:
    if not isinstance(matrices, Int8Weight) or not len(matrices) or (len(matrices) > 1 and matrices.stride(0)):
        return NotImplemented
    return mm(x, matrices[0])


@Int8Weight.implements(aten.embedding.default)  # an embedding that is tied to a quantized head
def embedding(table: Tensor, ids: Tensor, *backward_options: object) -> Tensor:
    weight = table._cropped() if isinstance(table, Int8Weight) else None
    if weight is None or weight._format.transposed or weight.rotation > 1:
        return NotImplemented
    rows = F.embedding(ids, weight.codes) * F.embedding(ids, weight.scale[:, None]) * weight.smoothing
    return rows.to(weight.dtype)


@Int8Weight.implements(aten.cat.default)  # full_tensor joins shards with this
def cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """Pieces that were cut from one weight. Others have no scales in common, and join as floats."""
    cropped = [tensor._cropped() if isinstance(tensor, Int8Weight) else None for tensor in tensors]
    weights = [weight for weight in cropped if weight is not None]
    if len(weights) < len(tensors) or dim not in (-2, -1, 0, 1):
        return NotImplemented
    if len({(weight._format._replace(is_cut=False), weight.dtype, weight._inner_names) for weight in weights}) > 1:
        return NotImplemented
    axis = (dim + weights[0]._format.transposed) % 2
    joined = ("scale", "smoothing")[axis]
    shared = [name for name in weights[0]._inner_names if name not in ("codes", joined)]
    # Padding and empty shards are zero under any scales, and theirs may be stale.
    model, *others = [weight for weight in weights if not weight.is_meta and weight.codes.any()] or weights[:1]
    if not all(torch.equal(model._inner[name], other._inner[name]) for other in others for name in shared):
        return NotImplemented
    inner = {name: model._inner[name].clone() if name in shared else None for name in model._inner_names} | {
        "codes": torch.cat([weight.codes for weight in weights], axis),
        joined: torch.cat([weight._inner[joined] for weight in weights]),
    }
    format, widths = model._format, [weight.codes.shape[1] for weight in weights]
    if axis and format.rotation > 1:
        is_cut = any(weight._format.is_cut for weight in weights) or any(
            width % format.rotation for width in widths[:-1]
        )
        format = format._replace(is_cut=is_cut and sum(widths) != format.rotated_width)
    return Int8Weight(inner, format, model.dtype)  # type: ignore[arg-type]


@Int8Weight.implements(aten.constant_pad_nd.default)  # uneven shards are padded for collectives
def pad(matrix: Int8Weight, widths: list[int], value: float = 0) -> Tensor:
    if (weight := matrix._cropped()) is None or value != 0 or len(widths) not in (2, 4):
        return NotImplemented
    sides = [widths[:2], widths[2:] or [0, 0]]
    inputs, outputs = sides[::-1] if weight._format.transposed else sides
    inner = {name: tensor.clone() for name, tensor in weight._inner.items() if name != "codes"}
    inner["scale"], inner["smoothing"] = F.pad(weight.scale, outputs, value=1), F.pad(weight.smoothing, inputs, value=1)
    format = weight._format._replace(is_cut=True) if weight.rotation > 1 and any(inputs) else weight._format
    return Int8Weight({"codes": F.pad(weight.codes, [*inputs, *outputs])} | inner, format, weight.dtype)
