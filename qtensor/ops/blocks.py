"""The ops that quantize and dequantize a matrix blockwise."""

import torch
from torch import Tensor

from ..backend import kernel
from ..kernels.blocks import MAX_BLOCK_SIZE, QMAPS, scale_shape
from .library import FLOAT_DTYPES, FP32, UINT8, check_power_of_two, define
from .validation import readable


def check_block_format(qmap: str, signed: bool, block_size: int) -> None:
    if qmap not in QMAPS:
        raise ValueError(f"qmap={qmap!r} is not a code table. Use one of {', '.join(map(repr, QMAPS))}.")
    if signed and qmap == "two_slope":
        raise ValueError("The table 'two_slope' has no negative values. Pass signed=False, or use qmap='power'.")
    check_power_of_two("block_size", block_size, MAX_BLOCK_SIZE)


def _fake_quantize_blocks(values: Tensor, qmap: str, signed: bool, block_size: int) -> tuple[Tensor, Tensor]:
    scale = values.new_empty(scale_shape(values.shape, block_size), dtype=torch.float32)
    return values.new_empty(values.shape, dtype=torch.uint8), scale


@define(
    "quantize_blocks(Tensor values, str qmap, bool signed, int block_size) -> (Tensor, Tensor)", _fake_quantize_blocks
)
def quantize_blocks(values: Tensor, qmap: str, signed: bool, block_size: int) -> tuple[Tensor, Tensor]:
    check_block_format(qmap, signed, block_size)
    rows, columns = values.shape
    values = readable("values", values.detach(), (rows, columns), FLOAT_DTYPES, values.device)
    return kernel("quantize_blocks", values.device.type)(values, qmap, signed, block_size)


@define(
    "dequantize_blocks(Tensor codes, Tensor scale, str qmap, bool signed, int block_size) -> Tensor",
    lambda codes, scale, *_: scale.new_empty(codes.shape),
)
def dequantize_blocks(codes: Tensor, scale: Tensor, qmap: str, signed: bool, block_size: int) -> Tensor:
    check_block_format(qmap, signed, block_size)
    rows, columns = codes.shape
    codes = readable("codes", codes, (rows, columns), UINT8, codes.device)
    scale = readable("scale", scale, scale_shape(codes.shape, block_size), FP32, codes.device)
    return kernel("dequantize_blocks", codes.device.type)(codes, scale, qmap, signed, block_size)
