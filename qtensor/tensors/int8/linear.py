"""The product of an input and an Int8Weight."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ... import backend, ops

if TYPE_CHECKING:
    from .weight import Int8Weight


Plan = tuple[tuple[Any, ...], Callable[[Tensor], Tensor]]  # a fingerprint, and the launch that is valid while it holds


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


def shortcut(x: Tensor, weight: "Int8Weight", bias: Tensor | None, transposed: bool) -> Tensor | None:
    """`linear`, or None where autograd or dispatch must see the call.

    Preparing a call takes as long as a token's arithmetic, so a layer keeps its last launch, and repeats it if it can.
    """
    plan = None if ops.is_observed() else weight._plan
    if plan is not None and plan[0] == _fingerprint(x, weight, bias, transposed):
        return plan[1](x)
    with torch._C.DisableTorchFunctionSubclass():
        return _prepare_and_run(x, weight, bias, transposed)


def _prepare_and_run(x: Tensor, weight: "Int8Weight", bias: Tensor | None, transposed: bool) -> Tensor | None:
    format = weight._format
    if weight._view is not None or format.transposed != transposed or weight.requires_grad:
        return None
    if bias is not None and bias.shape != weight.scale.shape:
        return None
    if torch._C._is_any_autocast_enabled() and x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    is_traced = ops.is_observed() or torch._C._are_functorch_transforms_active()
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return None if is_traced else _FrozenLinear.apply(x, weight, bias)
    if is_traced or format.is_cut or not ops.fits_int8_linear(x, weight.codes, bias):
        return linear(x, weight, bias)
    # The weight was checked when it was made, so the op's own checks and dispatch can be left out.
    quantizer, device = (weight.smoothing, weight.rotation, weight.input_scale, weight.zero_point), x.device.type
    arguments = x, ops.ActivationQuantizer(*quantizer), weight.codes, weight.scale, bias
    planner = backend.planner("int8_linear", device)
    if planner and (fingerprint := _fingerprint(x, weight, bias, transposed)) and (launch := planner(*arguments)):
        weight._plan = fingerprint, launch
        return launch(x)
    return backend.kernel("int8_linear", device)(*arguments)


def _fingerprint(x: Tensor, weight: "Int8Weight", bias: Tensor | None, transposed: bool) -> tuple[Any, ...] | None:
    """All that a launch relies on, or None if the call must not be repeated."""
    if type(x) is not Tensor or not (bias is None or type(bias) in ops.PLAIN_TYPES):
        return None
    if torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active():
        return None
    if torch.is_grad_enabled():
        with torch._C.DisableTorchFunctionSubclass():
            if x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad):
                return None
    codes, scale, smoothing = weight.codes, weight.scale, weight.smoothing
    input_scale, zero_point = weight.input_scale, weight.zero_point
    try:
        return (
            (x.is_cpu, x.shape, x.dtype, x.is_contiguous(), x.is_neg(), not x.data_ptr()),
            (weight._format, weight._view, codes.shape, codes.data_ptr(), scale.data_ptr(), smoothing.data_ptr()),
            codes.is_contiguous() and scale.is_contiguous() and smoothing.is_contiguous(),
            None if input_scale is None or zero_point is None else (input_scale.data_ptr(), zero_point.data_ptr()),
            None if bias is None else (bias.data_ptr(), bias.shape, bias.dtype, bias.is_contiguous(), bias.is_neg()),
            (transposed, backend.planner("int8_linear", "cpu"), torch.get_num_threads()),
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
