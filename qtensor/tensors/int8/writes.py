"""The ops that write to an Int8Weight."""

import functools
from typing import Any

import torch
from torch import Tensor

from ... import backend
from ..._compat import private, tree_leaves
from ..base import as_dense, aten, run_on_dense_values
from ..quantized import detach, write
from .chunk_writes import write_chunk
from .float_writes import add_floats, write_floats
from .merging import merging
from .weight import Int8Weight

_tracing_context = private("torch._guards:TracingContext.try_get")

# Besides add_ and sub_, the ops that compute a weight's new values from its present ones.
_UPDATES = (
    *(op.default for op in (aten.addmm_, aten.addmv_, aten.addr_, aten.addbmm_, aten.baddbmm_)),
    *(op.default for op in (aten.addcmul_, aten.addcdiv_, aten.index_add_, aten.scatter_add_)),
    *(aten.mul_.Tensor, aten.div_.Tensor, aten.lerp_.Scalar, aten.lerp_.Tensor, aten.add.out, aten.sub.out),
    *(
        getattr(packet, overload)
        for name in ("add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv")
        for packet in [getattr(aten, f"_foreach_{name}_")]
        for overload in packet.overloads()
    ),
)


@write.register
def write_weight(weight: Int8Weight, source: Tensor) -> None:
    target = weight._submatrix()
    base = source._as_base() if isinstance(source, Int8Weight) else None
    if target is not None and base is not None and base._format.transposed == target.transposed:
        if base.rotation != weight.rotation and _tracing_context() is not None:
            raise ValueError(
                f"A compiled graph cannot copy an Int8Weight with rotation={base.rotation} into one with "
                f"rotation={weight.rotation}: it would move only the codes. Copy it outside the compiled function."
            )
        write_chunk(weight._view_at(None), target.region, base)
    else:
        write_floats(weight, as_dense(source))
    _record_write(weight)


@Int8Weight.implements(private("torch:ops.aten._foreach_copy_.default"))
def foreach_copy_(destinations: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source, non_blocking)


@Int8Weight.implements(aten.add_.Tensor)  # an adapter is merged with this
def add_(weight: Tensor, other: Any, alpha: float = 1) -> Tensor:
    if not isinstance(weight, Int8Weight) or weight.is_meta or not weight.numel():
        return NotImplemented
    _check_untrained(weight)
    add_floats(weight, torch.as_tensor(as_dense(other), device=weight.device), alpha)
    _record_write(weight)
    return weight


def _record_write(weight: Int8Weight) -> None:
    """Inside dispatch, writes move no version counter. Autograd and the kernels' caches must learn of them."""
    torch.autograd.graph.increment_version([weight, *weight._inner.values()])
    backend.forget(weight._inner.values())


@Int8Weight.implements(aten.sub_.Tensor)  # and unmerged with this
def sub_(weight: Tensor, other: Any, alpha: float = 1) -> Tensor:
    return add_(weight, other, -alpha)


def _update_in_place(op: Any, weight: Tensor | list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    for written in tree_leaves(kwargs.get("out", weight)):
        _check_untrained(written)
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
