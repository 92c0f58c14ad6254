"""The int8 linear layer: quantizing activations, and the int8 matmul."""

import torch
from torch import Tensor

from ..activations import ActivationQuantizer, Int8Input, unfused_linear
from ..blocks import MIN_SCALE
from ..groups import looped_linear, sorting_linear

# 512 × 255 × 128 < 2²⁴, so an fp32 matmul of integers is exact up to this K. Few devices have an integer matmul.
_MAX_EXACT_K = 512


def quantize_activations(x: Tensor, quantizer: ActivationQuantizer) -> tuple[Tensor, Tensor]:
    """Smooth, rotate and quantize `x`. Returns int8 codes and a scale per row: `input_scale`, or else absmax / 127.

    A row with an inf or a NaN gets a NaN scale, so that it propagates to the output as it would in float.
    """
    smoothed, (_, _, input_scale, zero_point) = quantizer.transform(x), quantizer
    absmax = smoothed.abs().amax(dim=1)
    scale = (absmax * (1 / 127)).clamp(min=MIN_SCALE) if input_scale is None else input_scale
    scale = torch.where(absmax.isfinite(), scale, torch.nan)
    codes = (smoothed * scale.reciprocal()[:, None]).round().nan_to_num(0.0)
    if zero_point is not None:
        codes = codes + zero_point
    return codes.clamp(-128, 127).to(torch.int8).contiguous(), scale


def integer_sums(rows: Tensor, zero_point: Tensor | None, codes: Tensor) -> Tensor:
    """Compute `(rows − zero_point) @ codes.T` in int32."""
    centered = rows.float() if zero_point is None else rows.float() - zero_point
    sums = rows.new_zeros((rows.shape[0], codes.shape[0]), dtype=torch.int32)
    with torch.autocast(rows.device.type, enabled=False):
        for left, right in zip(centered.split(_MAX_EXACT_K, 1), codes.split(_MAX_EXACT_K, 1), strict=True):
            sums = sums + (left @ right.float().T).int()
    return sums


def int8_matmul(x: Int8Input, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Scale the rows and columns of the integer sums, and add the bias, in fp32."""
    output = integer_sums(x.codes, x.zero_point, codes).float() * (x.scale[:, None] * scale)
    return (output if bias is None else output + bias.float()).to(dtype)


int8_linear = unfused_linear(quantize_activations, int8_matmul)
int8_grouped_linear = looped_linear(int8_linear)
int8_routed_linear = sorting_linear(int8_grouped_linear)
