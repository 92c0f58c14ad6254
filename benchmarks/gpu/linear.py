"""The int8 linear layer, from bf16 input to bf16 output. The first row is what `Int8DynamicConfig()` gives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qtensor import Int8DynamicConfig, Int8Weight, ops

from .tasks import Implementation, Task, Trial, relative_error

Forward = Callable[[], Tensor]

_ROTATION = Int8DynamicConfig()._rotation
_INPUT_SCALE = 0.04
_INT_MM = "_int_mm + epilogue"
_INT_MM_MIN_ROWS = 32  # torch._int_mm refuses 16 or fewer


def tasks(width: int, row_counts: list[int], device: str) -> list[Task]:
    def task(rows: int) -> Task:
        def implementation(name: str, make: Callable[..., Forward], weight_bytes: int = 1) -> Implementation:
            return Implementation(name, partial(_set_up, make, weight_bytes, rows, width, device), tolerance=0.03)

        implementations = [
            implementation("qtensor", partial(_qtensor, rotation=_ROTATION)),
            implementation("qtensor, in two ops", _in_two_ops),
            implementation("qtensor, not rotated", _qtensor),
            implementation("qtensor, static", partial(_qtensor, input_scale=_INPUT_SCALE, zero_point=3)),
            implementation("qtensor, static, symmetric", partial(_qtensor, input_scale=_INPUT_SCALE)),
            implementation("bf16", lambda *operands: partial(F.linear, *operands), weight_bytes=2),
            implementation(_INT_MM, _int_mm),
        ]
        targets = {_INT_MM: 1.0, "bf16": 1 / 1.5 if rows == max(row_counts) else 1.0}
        return Task(f"linear {rows}×{width}×{width}", implementations, targets)

    return [task(rows) for rows in row_counts]


def _set_up(make: Callable[..., Forward], weight_bytes: int, rows: int, width: int, device: str) -> Trial:
    x, weight, bias = (
        torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in [(rows, width), (width, width), (width,)]
    )
    forward = make(x, weight, bias)
    error = relative_error(forward(), F.linear(x.float(), weight.float(), bias.float()))
    operations = 2 * rows * width * width if weight_bytes == 1 else 0
    return Trial(forward, error, weight.numel() * weight_bytes + 2 * x.nbytes, operations)


def _qtensor(x: Tensor, weight: Tensor, bias: Tensor, **scheme: Any) -> Forward:
    return partial(F.linear, x, Int8Weight.from_float(weight, **scheme), bias)


def _in_two_ops(x: Tensor, weight: Tensor, bias: Tensor) -> Forward:
    """The quantizer and then the GEMM. Its device time shows what one launch gains or costs on a few rows."""
    quantized = Int8Weight.from_float(weight, rotation=_ROTATION)
    quantize = partial(ops.quantize_activations, x, quantized.smoothing, _ROTATION, None, None)
    return lambda: ops.int8_matmul(*quantize(), None, quantized.codes, quantized.scale, bias, x.dtype)


def _int_mm(x: Tensor, weight: Tensor, bias: Tensor) -> Forward:
    """`torch._int_mm` with an epilogue. Its input is quantized and padded beforehand, which is not timed."""
    quantized, rows = Int8Weight.from_float(weight), len(x)
    x_codes = (x.float() / _INPUT_SCALE).round().clamp(-128, 127).to(torch.int8)
    x_codes = F.pad(x_codes, (0, 0, 0, max(0, _INT_MM_MIN_ROWS - rows)))
    codes, scale = quantized.codes.T, quantized.scale * _INPUT_SCALE
    return lambda: torch.addcmul(bias, torch._int_mm(x_codes, codes)[:rows], scale).to(x.dtype)
