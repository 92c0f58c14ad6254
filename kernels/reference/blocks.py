"""Blockwise quantize and dequantize."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..blocks import (
    BEND_BITS,
    CODE_BIAS,
    FINE_SHIFT,
    JUST_OVER_ONE,
    MIN_SCALE,
    SIGNED_LEVELS,
    SIGNED_ZERO,
    UNSIGNED_LEVELS,
    code_table,
    row_chunks,
    scale_shape,
)

_table_on = functools.cache(code_table)  # uploading one waits for the device


def quantize_blocks(values: Tensor, qmap: str, signed: bool, block_size: int) -> tuple[Tensor, Tensor]:
    """Quantize a matrix to codes and scales, rounding to nearest. Non-finite values become zero."""
    codes = values.new_empty(values.shape, dtype=torch.uint8)
    scale = values.new_empty(scale_shape(values.shape, block_size), dtype=torch.float32)
    for rows in row_chunks(values.shape[0], values.shape[1], values.device):
        finite = values[rows].float().nan_to_num(0.0, 0.0, 0.0)
        codes[rows], scale[rows] = encode(finite, qmap, signed, block_size, 0.0)
    return codes, scale


def dequantize_blocks(codes: Tensor, scale: Tensor, qmap: str, signed: bool, block_size: int) -> Tensor:
    """Decode a matrix of codes to fp32."""
    table = _table_on(qmap, signed, codes.device)
    values = scale.new_empty(codes.shape)
    for rows in row_chunks(codes.shape[0], codes.shape[1], codes.device):
        values[rows] = table[codes[rows].int()] * per_element(scale[rows], block_size, codes.shape[1])
    return values


def per_element(per_block: Tensor, block_size: int, columns: int) -> Tensor:
    return per_block.repeat_interleave(min(block_size, columns), dim=1)[:, :columns]


def encode(values: Tensor, qmap: str, signed: bool, block_size: int, dither: Tensor | float) -> tuple[Tensor, Tensor]:
    """Compute codes and scales. `dither`, under ±½, is added to a magnitude's place among the codes before rounding."""
    columns = values.shape[1]
    magnitudes = values.abs() if signed else values.clamp(min=0)
    blocks = F.pad(magnitudes, (0, -columns % block_size)).view(*scale_shape(values.shape, block_size), block_size)
    scale = blocks.amax(dim=2).clamp(min=MIN_SCALE)
    scales = per_element(scale, block_size, columns)
    if qmap == "dynamic":
        table = _table_on(qmap, signed, values.device)
        codes = torch.bucketize((values / scales).contiguous(), (table[:-1] + table[1:]) / 2, right=True)
    elif signed:
        levels = ((magnitudes / scales).sqrt() * SIGNED_LEVELS + dither).round()
        codes = SIGNED_ZERO + levels * values.sign()
    else:
        levels = (_power_levels if qmap == "power" else _two_slope_levels)(magnitudes, scales, dither)
        codes = levels.clamp(1, UNSIGNED_LEVELS) * magnitudes.sign()  # Adam divides by this, so only zero becomes zero
    return codes.to(torch.uint8), scale


def _power_levels(values: Tensor, scales: Tensor, dither: Tensor | float) -> Tensor:
    return ((values / scales).sqrt().sqrt().sqrt() * UNSIGNED_LEVELS + dither).round()


def _two_slope_levels(values: Tensor, scales: Tensor, dither: Tensor | float) -> Tensor:
    bits = (values.abs().sqrt() * (scales.new_full((), JUST_OVER_ONE) / scales.sqrt())).view(torch.int32)
    bent = torch.maximum(bits, (bits >> 3) + BEND_BITS)
    carry = torch.as_tensor((dither + 0.5) * 2**FINE_SHIFT).int()
    return ((bent + carry) >> FINE_SHIFT) - CODE_BIAS
