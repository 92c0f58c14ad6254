"""The aten ops that an Int8Weight handles in int8."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.hadamard import rotate
from ..base import aten
from .chunk_writes import Chunk, fit_margins
from .format import IN, joined_format
from .linear import linear
from .margins import UNPLACED, Cut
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
    if weight is None or weight.ndim != 2 or weight._format.transposed:
        return NotImplemented
    weight._check_unmixed()
    codes = F.embedding(ids, weight.codes)
    if weight._format.cut is None or weight.margins is None:
        weight._check_uncut()
    else:
        codes = weight._format.cut.add_margins(codes, weight.margins[ids])
    rows = rotate(codes * F.embedding(ids, weight.scale[:, None]), weight.rotation)
    return (weight._own_channels(rows) * weight.smoothing).to(weight.dtype)


@Int8Weight.implements(aten.cat.default)  # full_tensor joins shards with this
def cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """Join slices of one weight. Other weights have no scales in common, and join as floats."""
    bases = [tensor._as_base() if isinstance(tensor, Int8Weight) else None for tensor in tensors]
    weights = [weight for weight in bases if weight is not None and not weight._format.is_mixed]
    if len(weights) < len(tensors) or not -weights[0].ndim <= dim < weights[0].ndim:
        return NotImplemented
    if len({(weight._format.axes, weight.dtype, weight.is_static) for weight in weights}) > 1:
        return NotImplemented
    # Padding and empty shards are zero under any scales and rotation, and theirs may be stale.
    first, *others = [weight for weight in weights if not weight.is_meta and weight.codes.any()] or weights[:1]
    specs, axis = first._format.inner, first._format.axes[dim]
    shared = [name for name in first._own_names if axis not in specs[name].axes]
    for other in others:
        if other.rotation != first.rotation or not all(torch.equal(first._inner[n], other._inner[n]) for n in shared):
            return NotImplemented
    if axis == IN:
        return _join_columns(weights, first)
    if any(weight._format.cut != first._format.cut for weight in weights if weight.rotation == first.rotation):
        return NotImplemented
    parts = [weight._inner for weight in weights]
    if first.margins is not None:
        for part in parts:
            part.setdefault("margins", first.margins.new_zeros((*part["codes"].shape[:IN], first.margins.shape[IN])))
    return Int8Weight(specs.join(parts, axis, first._inner), first._format, first.dtype)


def _join_columns(weights: list[Int8Weight], first: Int8Weight) -> Tensor:
    """Join weights along their input channels. All but zeros have the rotation and the row scales of `first`."""
    inner = {name: first._inner[name] for name in first._own_names}
    inner = first._format.inner.join([weight._inner for weight in weights], IN, inner)
    width = inner["codes"].shape[IN]
    if any(weight._format.cut == UNPLACED for weight in weights):
        cut = None if width == first._format.rotated_width else UNPLACED
        return Int8Weight(inner, first._format._replace(cut=cut), first.dtype)
    joined = Int8Weight(inner, first._format.as_whole(width), first.dtype)
    rows = [slice(0, size) for size in joined.codes.shape[:IN]]
    bounds = itertools.pairwise(itertools.accumulate((weight.codes.shape[IN] for weight in weights), initial=0))
    chunks = [
        Chunk((*rows, slice(start, stop)), weight)
        for (start, stop), weight in zip(bounds, weights, strict=True)
        if weight.rotation == first.rotation and start < stop
    ]
    if first.rotation == 1 or not chunks:
        return joined
    format = joined_format([(chunk.region[IN], chunk.source._format) for chunk in chunks], width)
    return joined if format is not None and fit_margins(joined, format, chunks) else NotImplemented


@Int8Weight.implements(aten.constant_pad_nd.default)  # uneven shards are padded for collectives
def pad(matrix: Int8Weight, widths: list[int], value: float = 0) -> Tensor:
    weight = matrix._as_base()
    if weight is None or value != 0 or len(widths) not in range(2, 2 * matrix.ndim + 1, 2):
        return NotImplemented
    by_dim = [widths[2 * dim : 2 * dim + 2] or [0, 0] for dim in reversed(range(matrix.ndim))]
    by_axis = [by_dim[dim] for dim in weight._format.axes]
    format, inner = weight._format, weight._inner
    left, right = by_axis[IN]
    if weight.rotation > 1 and (left or right < 0):  # which would move the blocks
        return NotImplemented
    if weight.rotation > 1 and right and format.cut != UNPLACED:
        before, after, padding = format.cut or (0, 0, 0)
        format = format._replace(cut=Cut(before, after, padding + right))
        inner.setdefault("margins", weight.codes[..., :0])
    return Int8Weight(format.inner.pad(inner, by_axis), format, weight.dtype)
