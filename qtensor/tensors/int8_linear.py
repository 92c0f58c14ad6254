"""The product of an input and an Int8Weight."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import backend, ops

if TYPE_CHECKING:
    from .int8_weight import Int8Weight


class Plan(NamedTuple):
    """A layer's last call, ready to be repeated: describing it to the kernel takes as long as a token's arithmetic."""

    fingerprint: tuple[Any, ...]
    launch: Callable[[Tensor], Tensor]


def linear(x: Tensor, weight: "Int8Weight", bias: Tensor | None) -> Tensor:
    """`x`, in float or already in int8, times a weight that is a whole root."""
    outputs, inputs = weight.codes.shape
    if not x.ndim or x.shape[-1] != inputs:
        raise RuntimeError(f"An input of shape {list(x.shape)} does not fit an int8 layer of {inputs} input features.")
    if not inputs:  # an empty shard of a row-parallel layer
        zeros = x.new_zeros((*x.shape[:-1], outputs), dtype=x.dtype if x.is_floating_point() else weight.dtype)
        return zeros if bias is None else zeros + bias
    if x.dtype != torch.int8:
        weight._check_uncut()
        return ops.int8_linear(
            x,
            weight.smoothing,
            weight.rotation,
            weight.input_scale,
            weight.zero_point,
            weight.codes,
            weight.scale,
            bias,
        )
    if weight.input_scale is None:
        raise ValueError("This layer scales each token as it comes, so it cannot take int8 input. Pass floats.")
    rows = x.reshape(-1, inputs)
    x_scale = weight.input_scale.expand(rows.shape[0])
    output = ops.int8_matmul(rows, x_scale, weight.zero_point, weight.codes, weight.scale, bias, weight.dtype)
    return output.view(*x.shape[:-1], outputs)


def shortcut(
    input: Tensor, weight: "Int8Weight", bias: Tensor | None = None, transposed: bool = False
) -> Tensor | None:
    """`linear`, or None where autograd or dispatch must see the call."""
    x, format = input, weight._format
    if weight._window is not None or format.transposed != transposed or weight.requires_grad:
        return None
    if bias is not None and bias.shape != weight.scale.shape:
        return None
    if torch._C._is_any_autocast_enabled() and x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    is_traced = ops.is_observed() or torch._C._are_functorch_transforms_active()
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return None if is_traced else _FrozenLinear.apply(x, weight, bias)
    if is_traced or format.is_cut:
        return linear(x, weight, bias)
    plan = weight._plan
    if plan is not None and plan.fingerprint == _fingerprint(x, weight, bias):
        return plan.launch(x)
    return _plan_and_run(x, weight, bias)


def _plan_and_run(x: Tensor, weight: "Int8Weight", bias: Tensor | None) -> Tensor:
    if not ops.fits_int8_linear(x, weight.codes, bias):
        return linear(x, weight, bias)
    # The weight was checked when it was made, so the op's own checks and dispatch can be left out.
    quantizer, device = (weight.smoothing, weight.rotation, weight.input_scale, weight.zero_point), x.device.type
    arguments = x, *quantizer, weight.codes, weight.scale, bias
    planner = backend.kernel("plan_int8_linear", device)
    if planner and (launch := planner(*arguments)) and (fingerprint := _fingerprint(x, weight, bias)):
        weight._plan = Plan(fingerprint, launch)
        return launch(x)
    return backend.kernel("int8_linear", device)(*arguments)


def _fingerprint(x: Tensor, weight: "Int8Weight", bias: Tensor | None) -> tuple[Any, ...] | None:
    """All that a launch relies on."""
    if type(x) is not Tensor or not x.is_cpu or not (bias is None or type(bias) in ops.PLAIN_TYPES):
        return None
    codes, input_scale, zero_point = weight.codes, weight.input_scale, weight.zero_point
    try:
        return (
            (x.shape, x.dtype, x.is_contiguous(), x.is_neg(), not x.data_ptr()),
            (weight._format, codes.shape, codes.data_ptr(), weight.scale.data_ptr(), weight.smoothing.data_ptr()),
            None if input_scale is None or zero_point is None else (input_scale.data_ptr(), zero_point.data_ptr()),
            None if bias is None else (bias.data_ptr(), bias.dtype, bias.is_contiguous(), bias.is_neg()),
            (backend.kernel("plan_int8_linear", "cpu"), torch.get_num_threads()),
        )
    except RuntimeError:  # a sparse or nested input
        return None


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: "Int8Weight", bias: Tensor | None) -> Tensor:
        # Not the parameter itself: `module.to` swaps that, which fails while any output's graph holds it.
        context.weight = weight._view_at(None)
        return linear(x, weight, bias).detach()  # a view could not be changed in place by the caller

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (to_input, _, to_bias), x_grad = context.needs_input_grad, None
        if to_input:
            values = context.weight.dequantize().to(grad.dtype)
            x_grad = grad @ (values.T if context.weight._format.transposed else values)
        return x_grad, None, grad.reshape(-1, grad.shape[-1]).sum(dim=0) if to_bias else None
