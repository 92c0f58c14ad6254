"""The ops with which a mixture-of-experts layer multiplies by a 3-D Int8Weight."""

from typing import Any

import torch
from torch import Tensor

from ... import _compat, ops
from ...ops.grouped_linear import run_grouped_linear, run_routed_linear
from ...ops.launch_cache import is_traced
from ..base import aten
from . import backward, exporters
from .aten_ops import as_right_operand, mm
from .merging import is_merging
from .weight import Int8Weight


def grouped_linear(x: Tensor, offsets: Tensor, weight: Int8Weight) -> Tensor:
    """Multiply the rows of `x` up to each offset by the next expert of a weight that is a base tensor."""
    exporters.check_not_onnx()
    experts, outputs, inputs = weight.codes.shape
    if x.shape[-1] != inputs or offsets.shape != (experts,):
        raise RuntimeError(
            f"An input of shape {list(x.shape)} with offsets of shape {list(offsets.shape)} does not fit "
            f"{experts} int8 experts of {inputs} input features."
        )
    if not weight.codes.numel():  # an empty shard
        return x.new_zeros(x.shape[0], outputs)
    if weight._format.is_cut:
        x, weight = weight._in_whole_blocks(x)
        return grouped_linear(x, offsets, weight)
    return ops.int8_grouped_linear(x, offsets.to(torch.int32), *weight._quantizer, weight.codes, weight.scale)


def takes_ids(weight: Int8Weight, transposed: bool) -> bool:
    """Whether `routed_linear` can multiply by these experts, which are used as `[experts, in, out]` if transposed."""
    format = weight._format
    is_whole = weight._view is None and not format.is_cut and weight.codes.numel() > 0
    return is_whole and format.grouped and format.transposed == transposed


def routed_linear(x: Tensor, ids: Tensor, weight: Int8Weight) -> Tensor:
    """Multiply each row of `x` by the experts that its share of `ids` names, where they lie. It has no gradient."""
    run = run_routed_linear if _can_skip_dispatch(x, ids) else ops.int8_routed_linear
    return run(x, ids, *weight._quantizer, weight.codes, weight.scale)


def _can_skip_dispatch(x: Tensor, routing: Tensor) -> bool:
    return not is_traced() and type(x) is type(routing) is Tensor and not x.is_meta


def _batched_linear(x: Tensor, matrices: Tensor) -> Tensor:
    weight = as_right_operand(x, matrices)
    if weight is None or x.ndim != 3 or x.shape[0] != weight.shape[0]:
        return NotImplemented
    output = grouped_linear(x.flatten(0, 1), backward.batch_offsets(x), weight)
    return output.view(*x.shape[:2], weight.shape[2])


@Int8Weight.implements(aten.bmm.default)  # Llama 4
def bmm(left: Tensor, right: Tensor) -> Tensor:
    if isinstance(right, Int8Weight):
        is_one_matrix = len(right) == 1 or (len(right) and not right.stride(0))  # linear may expand its weight
        return mm(left, right[0]) if is_one_matrix else _batched_linear(left, right)
    assert isinstance(left, Int8Weight)
    output = bmm(right.mT, left.mT) if left._format.grouped else NotImplemented
    return output if output is NotImplemented else output.mT.contiguous()


@Int8Weight.implements(_compat.GROUPED_MM)
def grouped_mm(
    x: Tensor,
    matrices: Tensor,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if bias is not None or out_dtype not in (None, x.dtype) or matrices.ndim != 3:
        return NotImplemented
    if offsets is None:
        return _batched_linear(x, matrices)
    weight = as_right_operand(x, matrices)
    return NotImplemented if weight is None or x.ndim != 2 else grouped_linear(x, offsets, weight)


def _fast_bmm(left: Tensor, right: Tensor, *out_dtype: Any, **out: Any) -> Tensor | None:
    x = left if isinstance(right, Int8Weight) else right
    if out_dtype or out or not backward.is_differentiated(x):
        return None
    if not left.ndim == right.ndim == 3 or left.shape[0] != right.shape[0]:
        return None
    if x is left:
        return backward.multiply(x, right, transposed=True)
    output = backward.multiply(x.mT, left.mT, transposed=True)
    return None if output is None else output.mT.contiguous()


def fast_grouped_mm(
    x: Tensor, weight: Any, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None, **others: Any
) -> Tensor | None:
    if bias is not None or out_dtype is not None or others or not isinstance(weight, Int8Weight):
        return None
    if not backward.is_differentiated(x):
        return None if offs is None else _undispatched_grouped_mm(x, weight, offs)
    if weight.ndim != 3 or x.ndim != (3 if offs is None else 2):
        return None
    if offs is None:
        return _fast_bmm(x, weight)
    return backward.multiply(x, weight, transposed=True, offsets=offs.to(torch.int32))


def _undispatched_grouped_mm(x: Tensor, matrices: Int8Weight, offsets: Tensor) -> Tensor | None:
    """Multiply by a whole stack of experts, or by its transpose. Return None where dispatch must see the call."""
    format = matrices._format
    if not _can_skip_dispatch(x, offsets) or not format.grouped or format.is_cut or is_merging.get():
        return None
    E, N, K = matrices.codes.shape
    is_whole = matrices._view == (None if format.transposed else ((E, K, N), (N * K, 1, K), 0))
    if not (is_whole and E * N * K and x.shape[1:] == (K,) and offsets.shape == (E,) and offsets.dtype == torch.int32):
        return None
    with _compat.no_torch_function():
        if matrices.requires_grad or _compat.is_autocast_enabled():
            return None
    return run_grouped_linear(x, offsets, *matrices._quantizer, matrices.codes, matrices.scale)


Int8Weight._fast_paths |= dict.fromkeys((torch.bmm, Tensor.bmm), _fast_bmm)
Int8Weight._fast_paths[_compat.private("torch:_grouped_mm")] = fast_grouped_mm


@Int8Weight.implements(aten.index.Tensor)  # a user's experts may gather one for each token
def index(experts: Tensor, indices: list[Tensor | None]) -> Tensor:
    weight = experts._as_base() if isinstance(experts, Int8Weight) and experts.ndim == 3 else None
    if weight is None or len(indices) != 1 or (ids := indices[0]) is None or ids.ndim != 1:
        return NotImplemented
    return weight._map_inner(lambda inner: inner[ids])


@Int8Weight.implements(aten.index_select.default)
def index_select(experts: Tensor, dim: int, ids: Tensor) -> Tensor:
    weight = experts._as_base() if isinstance(experts, Int8Weight) and experts.ndim == 3 else None
    if weight is None or dim not in (0, -3):
        return NotImplemented
    return weight._map_inner(lambda inner: inner.index_select(0, ids))
