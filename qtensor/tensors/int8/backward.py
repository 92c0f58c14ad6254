"""Autograd for a product with a frozen Int8Weight.

Dispatch cannot tell a gradient from any other operand of `mm`, and so dequantizes. The functions that layers call are
therefore differentiated here, above dispatch, where their backward pass can run in int8.
"""

import math
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _compat, ops
from ...ops.launch_cache import is_functorch_active, is_traced
from ...ops.library import define_composite
from . import exporters
from .merging import is_merging
from .weight import Int8Weight

_base_of = attrgetter("_base")


def is_differentiated(x: Tensor, bias: Tensor | None = None) -> bool:
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return True
    return _compat.is_forward_ad_active()


def multiply(
    x: Tensor, weight: Tensor, transposed: bool, bias: Tensor | None = None, offsets: Tensor | None = None
) -> Tensor | None:
    """Multiply by a weight that is `[..., in, out]` if transposed. Return None if the call must stay as it is."""
    if _compat.is_exporting():
        return None
    if not torch.compiler.is_compiling():
        return _differentiable_product(x, weight, transposed, bias, offsets)
    with _compat.no_torch_function():
        return _op(x, weight, transposed, bias, offsets)


def batch_offsets(x: Tensor) -> Tensor:
    """Return the offsets that give each matrix of a 3-D tensor to one expert."""
    return torch.arange(1, x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1]


class SavedWeight:
    """A base tensor that is kept for the backward pass, and must not be written until then."""

    def __init__(self, weight: Int8Weight) -> None:
        # Not the parameter itself: `module.to` swaps that, which fails while any output's graph holds it.
        self._weight = weight._view_at(None)
        self._versions = _versions(weight)

    def unpack(self) -> Int8Weight:
        if _versions(self._weight) != self._versions:
            raise RuntimeError(
                f"An Int8Weight of shape {list(self._weight.shape)}, which is needed for gradient computation, has "
                "been modified by an inplace operation since the forward pass. Write to it after the backward pass."
            )
        return self._weight


def _versions(weight: Int8Weight) -> list[int]:
    return [_compat.version_of(tensor) for tensor in weight._inner.values() if not tensor.is_inference()]


def input_gradient(grad: Tensor, weight: Int8Weight, offsets: Tensor | None = None) -> Tensor:
    """Return the gradient of the input of a layer, or of experts. Without offsets, each has a matrix of `grad`."""
    whole = weight._whole_blocks()
    stack = [whole.codes, whole.scale, whole.smoothing]
    if not whole._format.grouped:
        stack = [tensor[None] for tensor in stack]
    elif offsets is None:
        offsets = batch_offsets(grad)
    # Under create_graph=True the result is differentiated in turn, which rounding would not allow.
    backward = ops.differentiable_backward if is_differentiated(grad) else ops.int8_backward
    *tokens, outputs = grad.shape
    rows = backward(grad.reshape(math.prod(tokens), outputs), offsets, *stack, whole.rotation)
    return weight._own_channels(rows.reshape(*tokens, rows.shape[1]))


def _product(x: Tensor, weight: Tensor, transposed: bool, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
    if offsets is not None:
        return _compat.GROUPED_MM(x, weight, offsets)
    if not transposed:
        return F.linear(x, weight, bias)
    return x @ weight if bias is None else torch.addmm(bias, x, weight)


def _differentiable_product(
    x: Tensor, weight: Any, transposed: bool, bias: Tensor | None = None, offsets: Tensor | None = None
) -> Tensor:
    with _compat.no_torch_function():
        if not _is_frozen_layer(x, weight, transposed, bias, offsets):
            return _product(x, weight, transposed, bias, offsets)
        exporters.check_not_onnx()
        if _compat.is_jit_tracing():
            exporters.prepare_for_jit_trace(weight, needs_grad=True)
        if _compat.is_forward_ad_active() or is_functorch_active():
            return _with_float_derivatives(x, weight, transposed, bias, offsets)
        if is_traced():  # modes, such as that of selective checkpointing, then see the ops of a float layer
            return _FrozenLinear.apply(x, weight, transposed, bias, offsets)
    return _FrozenLinear.apply(x, weight, transposed, bias, offsets)


def _is_frozen_layer(x: Tensor, weight: Any, transposed: bool, bias: Tensor | None, offsets: Tensor | None) -> bool:
    """Whether this product runs in int8, and needs no gradient for the weight."""
    if not isinstance(weight, Int8Weight) or isinstance(x, Int8Weight) or x.is_nested:
        return False
    base = None if weight.requires_grad or is_merging.get() else weight._as_base()
    if base is None or base._format.transposed != transposed:
        return False
    if base._format.grouped:
        return offsets is not None or (x.ndim == 3 and x.shape[0] == weight.shape[0])
    return bias is None or bias.shape == base.scale.shape


def _with_float_derivatives(
    x: Tensor, weight: Int8Weight, transposed: bool, bias: Tensor | None, offsets: Tensor | None
) -> Tensor:
    """Return the int8 output with all derivatives of the dequantized layer, for forward mode and `torch.func`."""
    output = _product(x.detach(), weight, transposed, None if bias is None else bias.detach(), offsets)
    values = weight.dequantize().to(output.dtype)
    exact = _product(x.to(output.dtype), values, transposed, None if bias is None else bias.to(output.dtype), offsets)
    return output + (exact - exact.detach())


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Int8Weight, transposed: bool, bias: Tensor | None, offsets: Tensor | None
    ) -> Tensor:
        if context.needs_input_grad[0]:
            _save(context, weight)
        context.offsets = offsets
        return _product(x, weight, transposed, bias, offsets).detach()  # the caller could not change a view in place

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, None, None, Tensor | None, None]:
        to_input, _, _, to_bias, _ = context.needs_input_grad
        x_grad = input_gradient(grad, _unpack(context), context.offsets) if to_input else None
        return x_grad, None, None, grad.reshape(-1, grad.shape[-1]).sum(dim=0) if to_bias else None, None


def _save(context: Any, weight: Int8Weight) -> None:
    """Keep a parameter from hooks that offload. Give autograd a temporary, such as gathered experts, to free."""
    with _compat.no_torch_function():
        owner, base = _base_of(weight), weight._canonical()
        if isinstance(weight if owner is None else owner, torch.nn.Parameter) or base.codes.is_inference():
            context.saved = SavedWeight(base)
        else:
            context.saved, context.description = None, (base._inner_names, base._format, base.dtype)
            context.save_for_backward(*base._inner.values())


def _unpack(context: Any) -> Int8Weight:
    if context.saved is not None:
        return context.saved.unpack()
    names, format, dtype = context.description
    return Int8Weight(dict(zip(names, context.saved_tensors, strict=True)), format, dtype)


_op = define_composite(
    "frozen_product(Tensor x, Tensor weight, bool transposed, Tensor? bias, Tensor? offsets) -> Tensor",
    _differentiable_product,
)
