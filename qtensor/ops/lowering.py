"""The inference ops in terms of stock ones, for an exported program that runs without Python."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import private
from ..kernels.blocks import MIN_SCALE
from ..kernels.reference.linear import integer_sums
from .grouped_linear import int8_grouped_linear, int8_routed_linear
from .linear import int8_matmul, quantize_activations
from .planned_linear import int8_linear

_int_mm = private("torch:_int_mm")
_MIN_GPU_ROWS, _GPU_ALIGNMENT = 17, 8  # of `_int_mm`
_UNSIGNED = 128  # turns an int8 code into a uint8 one


def _hadamard(size: int, device: torch.device) -> Tensor:
    """An entry is negative if its row and column share an odd number of bits. A decomposition can hold no constant."""
    powers = 2.0 ** torch.arange(size.bit_length(), dtype=torch.float32, device=device)
    bits = (torch.arange(size, device=device)[:, None] / powers).floor() % 2
    return (1 - 2 * (bits @ bits.T % 2)) * size**-0.5


def _rotate(values: Tensor, block: int) -> Tensor:
    """Do as `hadamard.rotate`, by a matmul: a runtime would make a pass over memory for each op of each butterfly."""
    width = values.shape[-1]
    block = min(block, 1 << (width.bit_length() - 1))
    if block == 1:
        return values
    end = width - width % block
    rotated = (values[:, :end].reshape(-1, block) @ _hadamard(block, values.device)).view(-1, end)
    return rotated if end == width else torch.cat([rotated, _rotate(values[:, end:], block)], dim=1)


def _in_steps(x: Tensor, smoothing: Tensor, rotation: int, input_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the transformed rows in units of their scales, not yet rounded, and those scales."""
    values = _rotate(x.float() * smoothing, rotation)
    absmax = values.abs().amax(dim=1)
    scale = (absmax * (1 / 127)).clamp(min=MIN_SCALE) if input_scale is None else input_scale
    scale = torch.where(absmax.isfinite(), scale, torch.nan)
    return values * scale.reciprocal()[:, None], scale


def _round(steps: Tensor, zero_point: Tensor | None) -> Tensor:
    codes = steps.round() if zero_point is None else steps.round() + zero_point
    return codes.clamp(-128, 127).to(torch.int8)


def _sums(steps: Tensor, zero_point: Tensor | None, codes: Tensor) -> Tensor:
    """Round the rows to int8, and multiply them by the codes in int32."""
    if torch.onnx.is_in_onnx_export():
        return _onnx_sums(steps, zero_point, codes)
    rows, (outputs, inputs) = _round(steps, zero_point), codes.shape
    if rows.is_cpu and not torch.cpu.get_capabilities().get("avx512_vnni"):  # `_int_mm` would be a scalar loop
        return integer_sums(rows, zero_point, codes)
    if not rows.is_cpu:
        rows = F.pad(rows, (0, -inputs % _GPU_ALIGNMENT, 0, _MIN_GPU_ROWS))
        codes = F.pad(codes, (0, -inputs % _GPU_ALIGNMENT, 0, -outputs % _GPU_ALIGNMENT))
    sums = _int_mm(rows, codes.T)
    if zero_point is not None:
        sums = sums - zero_point * codes.sum(dim=1, dtype=torch.int32)
    return sums[: steps.shape[0], :outputs]


def _onnx_sums(steps: Tensor, zero_point: Tensor | None, codes: Tensor) -> Tensor:
    """Both operands are unsigned, since ONNX Runtime's kernel for signed weights saturates on x86 without VNNI."""
    middle = codes.new_full((), _UNSIGNED, dtype=torch.uint8)
    zero = middle if zero_point is None else (zero_point + _UNSIGNED).to(torch.uint8).view(())
    rows = torch.onnx.ops.symbolic(
        "QuantizeLinear", (steps, steps.new_ones(()), zero), dtype=torch.uint8, shape=steps.shape
    )
    columns = (codes.T.int() + _UNSIGNED).to(torch.uint8)  # a runtime folds this when it loads the model
    return torch.onnx.ops.symbolic(
        "MatMulInteger", (rows, columns, zero, middle), dtype=torch.int32, shape=(steps.shape[0], codes.shape[0])
    )


def _scaled(sums: Tensor, x_scale: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    # ONNX Runtime would fuse a product of both scales into the matmul, and then take one row's scale for all.
    output = sums.float() * scale * x_scale[:, None]
    return (output if bias is None else output + bias.float()).to(dtype)


def _quantize_activations(x: Tensor, *quantizer: Any) -> tuple[Tensor, Tensor]:
    smoothing, rotation, input_scale, zero_point = quantizer
    steps, scale = _in_steps(x, smoothing, rotation, input_scale)
    return _round(steps, zero_point), scale


def _int8_matmul(x_codes: Tensor, x_scale: Tensor, zero_point: Tensor | None, codes: Tensor, *epilogue: Any) -> Tensor:
    steps = x_codes.float() if zero_point is None else x_codes.float() - zero_point
    return _scaled(_sums(steps, zero_point, codes), x_scale, *epilogue)


def _int8_linear(x: Tensor, *operands: Any) -> Tensor:
    smoothing, rotation, input_scale, zero_point, codes, scale, bias = operands
    steps, x_scale = _in_steps(x.reshape(-1, x.shape[-1]), smoothing, rotation, input_scale)
    output = _scaled(_sums(steps, zero_point, codes), x_scale, scale, bias, x.dtype)
    return output.view(*x.shape[:-1], codes.shape[0])


def _by_experts(x: Tensor, ids: Tensor, *operands: Any) -> Tensor:
    """No stock op picks an integer matrix for each row. So every row meets every expert, and keeps one's result."""
    smoothing, rotation, input_scale, zero_point, codes, scale = operands
    experts, outputs, _ = codes.shape
    is_routed, ids = (ids >= 0) & (ids < experts), ids.long().clamp(0, experts - 1)
    steps, x_scale = _in_steps(x, smoothing[ids], rotation, None if input_scale is None else input_scale[ids])
    if zero_point is not None:
        steps = _round(steps, zero_point[ids, None]).float()
    sums = _sums(steps, None, codes.flatten(0, 1)).reshape(-1, experts, outputs)
    sums = sums.gather(1, ids[:, None, None].expand(-1, 1, outputs))[:, 0]
    if zero_point is not None:
        sums = sums - (zero_point[:, None] * codes.sum(dim=2, dtype=torch.int32))[ids]
    return torch.where(is_routed[:, None], _scaled(sums, x_scale, scale[ids], None, x.dtype), 0.0)


def _int8_grouped_linear(x: Tensor, offsets: Tensor, *operands: Any) -> Tensor:
    ids = (torch.arange(x.shape[0], device=x.device)[:, None] >= offsets).sum(dim=1)
    return _by_experts(x, ids, *operands)


def _int8_routed_linear(x: Tensor, ids: Tensor, *operands: Any) -> Tensor:
    return _by_experts(x.repeat_interleave(ids.shape[0] // x.shape[0], dim=0), ids, *operands)


LOWERINGS: dict[Any, Callable[..., Any]] = {
    quantize_activations: _quantize_activations,
    int8_matmul: _int8_matmul,
    int8_linear: _int8_linear,
    int8_grouped_linear: _int8_grouped_linear,
    int8_routed_linear: _int8_routed_linear,
}
