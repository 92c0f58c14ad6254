"""Quantizing activations to int8."""

import torch
import torch_npu
from torch import Tensor

from .. import reference
from ..activations import ActivationQuantizer
from ..prepared import prepared
from .chips import check_dtype, is_310p
from .rotation import rotate

_HEADROOM = 16  # a rotation can raise a peak 16 times, which must not overflow fp16


def quantize_activations(x: Tensor, quantizer: ActivationQuantizer) -> tuple[Tensor, Tensor]:
    if (input_scale := quantizer.input_scale) is None:
        return quantize_per_token(x, quantizer)
    if len(input_scale) != 1:
        return reference.quantize_activations(x, quantizer)
    return quantize_statically(x, quantizer), input_scale.repeat(len(x))


def quantize_statically(x: Tensor, quantizer: ActivationQuantizer) -> Tensor:
    check_dtype(x.dtype, x.device)
    if not len(x):
        return reference.quantize_activations(x, quantizer)[0]
    x, quantizer = _apply_rotation(x, quantizer)
    reciprocal, offset = prepared(_static_operands, quantizer.smoothing, *quantizer[2:], x.dtype)
    return torch_npu.npu_quantize(x.to(reciprocal.dtype), reciprocal, offset, torch.qint8, -1, False)


def quantize_per_token(x: Tensor, quantizer: ActivationQuantizer) -> tuple[Tensor, Tensor]:
    check_dtype(x.dtype, x.device)
    x, quantizer = _apply_rotation(x, quantizer)
    if len(x) and quantizer.zero_point is None and x.dtype != torch.float32:
        multipliers = prepared(_narrowed, quantizer.smoothing, x.dtype)
        if is_310p(x.device) and multipliers.dtype == x.dtype:
            return _quantize_on_310p(x, multipliers)
        if multipliers.dtype == x.dtype:
            return torch_npu.npu_dynamic_quant(x, smooth_scales=multipliers)
    return reference.quantize_activations(x, quantizer)


def _apply_rotation(x: Tensor, quantizer: ActivationQuantizer) -> tuple[Tensor, ActivationQuantizer]:
    """Smooth and rotate, scaled down to stay in range. Return that, and the quantizer that scales it up again."""
    if quantizer.rotation == 1:
        return x, quantizer
    shrunk, factors = prepared(_rotation_operands, quantizer.smoothing, x.dtype)
    rotated = rotate(x * shrunk, quantizer.rotation, 1 / _HEADROOM)
    return rotated.to(x.dtype), quantizer._replace(smoothing=factors, rotation=1)


def _rotation_operands(smoothing: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    shrunk, factor = _at_most_one(smoothing)
    return _narrowed(shrunk, dtype), (factor * _HEADROOM).repeat(len(smoothing))


def _quantize_on_310p(x: Tensor, multipliers: Tensor) -> tuple[Tensor, Tensor]:
    """vllm-ascend gives this chip's operator no multipliers. They are shrunk first, so that no product overflows."""
    shrunk, factor = prepared(_at_most_one, multipliers)
    codes, scale = torch_npu.npu_dynamic_quant(x * shrunk)
    return codes, scale * factor


def _at_most_one(multipliers: Tensor) -> tuple[Tensor, Tensor]:
    factor = multipliers.float().abs().amax().log2().ceil().exp2().clamp(min=1)
    return (multipliers / factor).to(multipliers.dtype), factor


def _static_operands(
    smoothing: Tensor, input_scale: Tensor, zero_point: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    reciprocal = _narrowed(smoothing / input_scale, dtype)
    return reciprocal, None if zero_point is None else zero_point.to(reciprocal.dtype).repeat(len(reciprocal))


def _narrowed(multipliers: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy to the input's dtype, as the operators require, or to fp32 if a value is out of that dtype's range."""
    limits, magnitudes = torch.finfo(dtype), multipliers.abs()
    fits = ((magnitudes >= limits.tiny) & (magnitudes <= limits.max)).all()
    return multipliers.to(dtype if fits else torch.float32, copy=True)
