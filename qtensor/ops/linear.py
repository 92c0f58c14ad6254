"""The ops of an int8 layer's parts. A schema has no structs, so it lists the fields of each named tuple."""

from typing import Any

import torch
from torch import Tensor

from ..backend import kernel
from ..kernels.activations import ActivationQuantizer, Int8Input
from ..kernels.hadamard import MAX_ROTATION
from .library import FLOAT_DTYPES, FP32, INT8, INT32, check_power_of_two, define
from .validation import readable, readable_or_none

MAX_IN_FEATURES = 65_536  # this many terms of 255 × 128 still fit in int32

QUANTIZER_SCHEMA = "Tensor smoothing, int rotation, Tensor? input_scale, Tensor? zero_point"
WEIGHT_SCHEMA = "Tensor codes, Tensor scale, Tensor? bias"


def check_rotation(rotation: int) -> None:
    check_power_of_two("rotation", rotation, MAX_ROTATION)


def check_in_features(features: int) -> None:
    if not 0 < features <= MAX_IN_FEATURES:
        raise ValueError(f"An int8 matmul takes 1 to {MAX_IN_FEATURES} input features, not {features}.")


def validate_input(x: Tensor, quantizer: ActivationQuantizer, scales: int = 1) -> tuple[Tensor, ActivationQuantizer]:
    smoothing, rotation, input_scale, zero_point = quantizer
    check_rotation(rotation)
    x = readable("the input", x, (*x.shape[:-1], smoothing.numel()), FLOAT_DTYPES, smoothing.device)
    return x, ActivationQuantizer(
        readable("smoothing", smoothing, x.shape[-1:], FP32, x.device),
        rotation,
        readable_or_none("input_scale", input_scale, (scales,), FP32, x.device),
        readable_or_none("zero_point", zero_point, (1,), INT32, x.device),
    )


def validate_weight(
    x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    check_in_features(x.shape[-1])
    return (
        readable("the weight", codes, (scale.numel(), x.shape[-1]), INT8, x.device),
        readable("the weight's scale", scale, codes.shape[:1], FP32, x.device),
        readable_or_none("the bias", bias, codes.shape[:1], FLOAT_DTYPES, x.device),
    )


@define(
    f"quantize_activations(Tensor x, {QUANTIZER_SCHEMA}) -> (Tensor, Tensor)",
    lambda x, smoothing, *_: (x.new_empty(x.shape, dtype=torch.int8), smoothing.new_empty(x.shape[0])),
)
def quantize_activations(x: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    """`input_scale` may also hold a scale for each row, such as one that the ranks of a sharded layer agreed on."""
    if x.is_nested or x.ndim != 2 or not x.shape[1]:
        raise ValueError("quantize_activations takes a dense matrix with at least one column. Reshape the input.")
    quantizer = ActivationQuantizer(*fields)
    per_row = quantizer.input_scale is not None and quantizer.input_scale.numel() == len(x)
    x, quantizer = validate_input(x, quantizer, len(x) if per_row else 1)
    return kernel("quantize_activations", x.device.type)(x.detach(), quantizer)


@define(
    f"int8_matmul(Tensor x_codes, Tensor x_scale, Tensor? zero_point, {WEIGHT_SCHEMA}, ScalarType dtype) -> Tensor",
    lambda x, x_scale, zero_point, codes, scale, bias, dtype: x.new_empty((x.shape[0], codes.shape[0]), dtype=dtype),
)
def int8_matmul(x_codes: Tensor, *operands: Any) -> Tensor:
    (x_scale, zero_point, codes, scale, bias, dtype), (m, k) = operands, x_codes.shape
    x = Int8Input(
        readable("the input", x_codes, (m, k), INT8, x_codes.device),
        readable("the input's scale", x_scale, (m,), FP32, x_codes.device),
        readable_or_none("zero_point", zero_point, (1,), INT32, x_codes.device),
    )
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"An int8 matmul outputs fp32, bf16 or fp16, not {dtype}.")
    with torch.no_grad():
        return kernel("int8_matmul", x_codes.device.type)(x, *validate_weight(x_codes, codes, scale, bias), dtype)


@define(
    "dequantize_weight(Tensor codes, Tensor scale, Tensor smoothing, int rotation, ScalarType dtype) -> Tensor",
    lambda codes, *operands: codes.new_empty(codes.shape, dtype=operands[-1]),
)
def dequantize_weight(codes: Tensor, scale: Tensor, smoothing: Tensor, rotation: int, dtype: torch.dtype) -> Tensor:
    """The values of a matrix of codes, or of a stack of experts."""
    check_rotation(rotation)
    if codes.ndim not in (2, 3) or dtype not in FLOAT_DTYPES:
        raise ValueError(f"dequantize_weight turns 2-D or 3-D codes into floats, not {codes.ndim}-D ones into {dtype}.")
    (*experts, N, K), device = codes.shape, codes.device
    tensors = (
        readable("the weight", codes, codes.shape, INT8, device),
        readable("the weight's scale", scale, (*experts, N), FP32, device),
        readable("smoothing", smoothing, (*experts, K), FP32, device),
    )
    with torch.no_grad():
        values = kernel("dequantize_weight", device.type)(
            *(t if experts else t[None] for t in tensors), rotation, dtype
        )
    return values if experts else values.squeeze_(0)
