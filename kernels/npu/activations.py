"""Quantizing activations to int8."""

import torch
import torch_npu
from torch import Tensor

from .. import reference
from .chips import check_dtype, is_310p
from .prepared import prepared


def quantize_activations(
    x: Tensor, smoothing: Tensor, rotation: int, input_scale: Tensor | None, zero_point: Tensor | None
) -> tuple[Tensor, Tensor]:
    if input_scale is None:
        return quantize_per_token(x, smoothing, rotation, zero_point)
    return quantize_statically(x, smoothing, rotation, input_scale, zero_point), input_scale.repeat(len(x))


def quantize_statically(
    x: Tensor, smoothing: Tensor, rotation: int, input_scale: Tensor, zero_point: Tensor | None
) -> Tensor:
    check_dtype(x.dtype, x.device)
    if rotation > 1 or not len(x):
        return reference.quantize_activations(x, smoothing, rotation, input_scale, zero_point)[0]
    reciprocal, offset = prepared(_static_operands, smoothing, input_scale, zero_point, x.dtype)
    return torch_npu.npu_quantize(x.to(reciprocal.dtype), reciprocal, offset, torch.qint8, -1, False)


def quantize_per_token(x: Tensor, smoothing: Tensor, rotation: int, zero_point: Tensor | None) -> tuple[Tensor, Tensor]:
    check_dtype(x.dtype, x.device)
    if rotation == 1 and len(x) and zero_point is None and x.dtype != torch.float32 and not is_310p(x.device):
        multipliers = prepared(_narrowed, smoothing, x.dtype)
        if multipliers.dtype == x.dtype:
            return torch_npu.npu_dynamic_quant(x, smooth_scales=multipliers)
    return reference.quantize_activations(x, smoothing, rotation, None, zero_point)


def _static_operands(
    smoothing: Tensor, input_scale: Tensor, zero_point: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    reciprocal = _narrowed(smoothing / input_scale, dtype)
    return reciprocal, None if zero_point is None else zero_point.to(reciprocal.dtype).repeat(len(reciprocal))


def _narrowed(multipliers: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in the input's dtype, as the operators want, or in fp32 if they are out of that dtype's range."""
    limits, magnitudes = torch.finfo(dtype), multipliers.abs()
    fits = ((magnitudes >= limits.tiny) & (magnitudes <= limits.max)).all()
    return multipliers.to(dtype if fits else torch.float32, copy=True)
