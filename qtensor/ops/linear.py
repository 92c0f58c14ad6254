"""The ops of the int8 linear layer. A schema has no structs, so it lists the fields of each named tuple."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backend import kernel, planner
from ..kernels.activations import ActivationQuantizer, Int8Input
from ..kernels.hadamard import MAX_ROTATION
from .library import FLOAT_DTYPES, FP32, INT8, INT32, PLAIN_TYPES, check_has_storage, check_power_of_two, define, expect

MAX_IN_FEATURES = 65_536  # this many terms of 255 × 128 still fit in int32

_QUANTIZER = "Tensor smoothing, int rotation, Tensor? input_scale, Tensor? zero_point"
_WEIGHT = "Tensor codes, Tensor scale, Tensor? bias"


def check_rotation(rotation: int) -> None:
    check_power_of_two("rotation", rotation, MAX_ROTATION)


def _check_input(x: Tensor, quantizer: ActivationQuantizer) -> None:
    check_rotation(quantizer.rotation)
    device = quantizer.smoothing.device
    expect("the input", x, (*x.shape[:-1], quantizer.smoothing.numel()), FLOAT_DTYPES, device)
    expect("smoothing", quantizer.smoothing, x.shape[-1:], FP32, device)
    expect("input_scale", quantizer.input_scale, (1,), FP32, device)
    expect("zero_point", quantizer.zero_point, (1,), INT32, device)


def _check_weight(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> None:
    if not 0 < x.shape[-1] <= MAX_IN_FEATURES:
        raise ValueError(f"An int8 matmul takes 1 to {MAX_IN_FEATURES} input features, not {x.shape[-1]}.")
    expect("the weight", codes, (scale.numel(), x.shape[-1]), INT8, x.device)
    check_has_storage("the weight", codes)
    expect("the weight's scale", scale, codes.shape[:1], FP32, x.device)
    expect("the bias", bias, codes.shape[:1], FLOAT_DTYPES, x.device)


@define(
    f"quantize_activations(Tensor x, {_QUANTIZER}) -> (Tensor, Tensor)",
    lambda x, smoothing, *_: (x.new_empty(x.shape, dtype=torch.int8), smoothing.new_empty(x.shape[0])),
)
def quantize_activations(x: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    _check_input(x, quantizer := ActivationQuantizer(*fields))
    if x.ndim != 2 or not x.shape[1]:
        raise ValueError(f"quantize_activations takes a matrix with at least one column, not {list(x.shape)}.")
    return kernel("quantize_activations", x.device.type)(x.detach(), quantizer)


@define(
    f"int8_matmul(Tensor x_codes, Tensor x_scale, Tensor? zero_point, {_WEIGHT}, ScalarType dtype) -> Tensor",
    lambda x, x_scale, zero_point, codes, scale, bias, dtype: x.new_empty((x.shape[0], codes.shape[0]), dtype=dtype),
)
def int8_matmul(x_codes: Tensor, *operands: Any) -> Tensor:
    (x_scale, zero_point, codes, scale, bias, dtype), (m, k) = operands, x_codes.shape
    expect("the input", x_codes, (m, k), INT8, x_codes.device)
    expect("the input's scale", x_scale, (m,), FP32, x_codes.device)
    expect("zero_point", zero_point, (1,), INT32, x_codes.device)
    _check_weight(x_codes, codes, scale, bias)
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"An int8 matmul outputs fp32, bf16 or fp16, not {dtype}.")
    with torch.no_grad():
        return kernel("int8_matmul", x_codes.device.type)(
            Int8Input(x_codes, x_scale, zero_point), codes, scale, bias, dtype
        )


@define(
    f"int8_linear(Tensor x, {_QUANTIZER}, {_WEIGHT}) -> Tensor",
    lambda x, *operands: x.new_empty((*x.shape[:-1], operands[-3].shape[0])),
)
def int8_linear(x: Tensor, *operands: Any) -> Tensor:
    *fields, codes, scale, bias = operands
    _check_input(x, quantizer := ActivationQuantizer(*fields))
    _check_weight(x, codes, scale, bias)
    with torch.no_grad():
        return kernel("int8_linear", x.device.type)(x, quantizer, codes, scale, bias)


def plan_int8_linear(
    x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None
) -> Callable[..., Tensor] | None:
    """Return the layer as a function of the input and the bias, or None if the call must go through the op.

    The weight and the shape of the bias must have been checked. A backend may specialize its kernel for the operands.
    """
    for tensor in (x,) if bias is None else (x, bias):
        if type(tensor) not in PLAIN_TYPES or tensor.dtype not in FLOAT_DTYPES or tensor.device != codes.device:
            return None
        if tensor.is_nested or tensor.layout is not torch.strided or tensor.is_neg() or not tensor.data_ptr():
            return None
    if not (x.ndim and x.shape[-1] == codes.shape[1] <= MAX_IN_FEATURES and codes.data_ptr()):
        return None
    plan, run = planner("int8_linear", x.device.type), kernel("int8_linear", x.device.type)
    return (plan and plan(x, quantizer, codes, scale, bias)) or (lambda x, bias: run(x, quantizer, codes, scale, bias))
