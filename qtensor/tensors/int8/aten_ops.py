"""The aten ops that an Int8Weight handles in int8."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.hadamard import rotate
from ..base import aten
from .format import EXPERT, IN
from .linear import linear
from .merging import is_merging
from .weight import Int8Weight


def as_right_operand(x: Tensor, matrix: Tensor) -> Int8Weight | None:
    """Return the weight, if `x @ matrix` is a layer's forward matmul.

    Backward multiplies by the other orientation. That falls back to dequantized values, as gradients must: they are
    nothing like the inputs that the scales were measured on. Nor is a rotation that is merged into the weight.
    """
    if not isinstance(matrix, Int8Weight) or isinstance(x, Int8Weight) or is_merging.get():
        return None
    weight = matrix._as_base()
    return weight if weight is not None and weight._format.transposed else None


@Int8Weight.implements(aten.mm.default)
def mm(x: Tensor, matrix: Tensor) -> Tensor:
    weight = as_right_operand(x, matrix)
    return NotImplemented if weight is None else linear(x, weight, None)


@Int8Weight.implements(aten.addmm.default)
def addmm(addend: Tensor, x: Tensor, matrix: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    weight = as_right_operand(x, matrix)
    if weight is None:
        return NotImplemented
    if beta == alpha == 1 and addend.shape == weight.scale.shape:
        return linear(x, weight, addend)
    output = linear(x, weight, None) * alpha
    return output + addend * beta if beta else output


@Int8Weight.implements(aten.matmul.default)  # an exported program may forbid decomposing this op and the next
def matmul(x: Tensor, matrix: Tensor) -> Tensor:
    return mm(x, matrix) if matrix.ndim == 2 else NotImplemented


@Int8Weight.implements(aten.linear.default)
def whole_linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    if matrix.ndim != 2:
        return NotImplemented
    return mm(x, matrix.t()) if bias is None else addmm(bias, x, matrix.t())


@Int8Weight.implements(aten.embedding.default)  # an embedding that is tied to a quantized head
def embedding(table: Tensor, ids: Tensor, *backward_options: object) -> Tensor:
    weight = table._as_base() if isinstance(table, Int8Weight) else None
    if weight is None or weight.ndim != 2 or weight._format.transposed or weight._format.is_cut:
        return NotImplemented
    rows = F.embedding(ids, weight.codes) * F.embedding(ids, weight.scale[:, None])
    return (rotate(rows, weight.rotation) * weight.smoothing).to(weight.dtype)


@Int8Weight.implements(aten.cat.default)  # full_tensor joins shards with this
def cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """Join slices of one weight. Other weights have no scales in common, and join as floats."""
    bases = [tensor._as_base() if isinstance(tensor, Int8Weight) else None for tensor in tensors]
    weights = [weight for weight in bases if weight is not None]
    if len(weights) < len(tensors) or not -weights[0].ndim <= dim < weights[0].ndim:
        return NotImplemented
    if len({(weight._format._replace(is_cut=False), weight.dtype, weight._inner_names) for weight in weights}) > 1:
        return NotImplemented
    # Padding and empty shards are zero under any scales, and theirs may be stale.
    first, *others = [weight for weight in weights if not weight.is_meta and weight.codes.any()] or weights[:1]
    format = first._format
    axis = format.axes[dim]
    shared = [name for name in first._inner_names if axis not in format.inner[name].axes]
    if not all(torch.equal(first._inner[name], other._inner[name]) for other in others for name in shared):
        return NotImplemented
    if axis == IN and format.rotation > 1:
        widths = [weight.codes.shape[IN] for weight in weights]
        splits_a_block = any(width % format.rotation for width in widths[:-1])
        is_cut = splits_a_block or any(weight._format.is_cut for weight in weights)
        format = format._replace(is_cut=is_cut and sum(widths) != format.rotated_width)
    elif axis == EXPERT:  # a collective stacks column shards
        format = format._replace(is_cut=any(weight._format.is_cut for weight in weights))
    return Int8Weight(format.inner.join([weight._inner for weight in weights], axis, first._inner), format, first.dtype)


@Int8Weight.implements(aten.constant_pad_nd.default)  # uneven shards are padded for collectives
def pad(matrix: Int8Weight, widths: list[int], value: float = 0) -> Tensor:
    weight = matrix._as_base()
    if weight is None or value != 0 or len(widths) not in range(2, 2 * matrix.ndim + 1, 2):
        return NotImplemented
    by_dim = [widths[2 * dim : 2 * dim + 2] or [0, 0] for dim in reversed(range(matrix.ndim))]
    by_axis = [by_dim[dim] for dim in weight._format.axes]
    format = weight._format._replace(is_cut=True) if weight.rotation > 1 and any(by_axis[IN]) else weight._format
    return Int8Weight(format.inner.pad(weight._inner, by_axis), format, weight.dtype)
