"""The product of an input and an Int8Weight."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import ops

if TYPE_CHECKING:
    from .int8_weight import Int8Weight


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


def shortcut(x: Tensor, weight: "Int8Weight", bias: Tensor | None = None, transposed: bool = False) -> Tensor | None:
    """`linear`, or None where autograd or dispatch must see the call."""
    if weight._window is not None or weight._format.transposed != transposed:
        return None
    if bias is not None and bias.shape != weight.scale.shape:
        return None
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return None
    if torch._C._is_any_autocast_enabled() and x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return linear(x, weight, bias)
