"""Blockwise quantize and dequantize."""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl

from .. import reference
from ..blocks import MOMENT_QMAPS, scale_shape
from .block_codes import block_scales, decode, encode, locate, tile_width
from .floats import INFINITY, load_floats
from .runtime import ceil_div, launch, target_of

_WARPS = 4
_ELEMENTS_PER_THREAD = 16  # so that even the codes move 16 bytes at a time


def quantize_blocks(values: Tensor, qmap: str, signed: bool, block_size: int) -> tuple[Tensor, Tensor]:
    if qmap != MOMENT_QMAPS[signed]:
        return reference.quantize_blocks(values, qmap, signed, block_size)
    codes = values.new_empty(values.shape, dtype=torch.uint8)
    scale = values.new_empty(scale_shape(values.shape, block_size), dtype=torch.float32)
    _launch(_quantize_kernel, values.contiguous(), codes, scale, signed, block_size)
    return codes, scale


def dequantize_blocks(codes: Tensor, scale: Tensor, qmap: str, signed: bool, block_size: int) -> Tensor:
    if qmap != MOMENT_QMAPS[signed]:
        return reference.dequantize_blocks(codes, scale, qmap, signed, block_size)
    values = scale.new_empty(codes.shape)
    _launch(_dequantize_kernel, values, codes.contiguous(), scale.contiguous(), signed, block_size)
    return values


def _launch(kernel: Any, values: Tensor, codes: Tensor, scale: Tensor, signed: bool, block_size: int) -> None:
    (rows, columns), device = values.shape, values.device
    width = tile_width(columns, block_size)
    height = _WARPS * target_of(device).warp_size * _ELEMENTS_PER_THREAD // width
    arguments = values, codes, scale, rows, columns, signed, height, width
    launch(kernel, ceil_div(scale.numel(), height), device, *arguments, num_warps=_WARPS)


@triton.jit(do_not_specialize=["rows"])
def _quantize_kernel(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    SIGNED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    row, column, mask = locate(block, rows, columns, WIDTH)
    offsets = row * columns + column
    tile = load_floats(values + offsets, mask)
    tile = tl.where(tl.abs(tile) < INFINITY, tile, 0.0)
    if not SIGNED:
        tile = tl.where(tile > 0, tile, 0.0)
    scale = block_scales(tile)
    tl.store(scales + block, scale, row < rows)
    nearest = 0.0 if SIGNED else -0x8000_0000
    tl.store(codes + offsets, encode(tile, scale, nearest, SIGNED), mask)


@triton.jit(do_not_specialize=["rows"])
def _dequantize_kernel(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    SIGNED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    row, column, mask = locate(block, rows, columns, WIDTH)
    offsets = row * columns + column
    tile, scale = tl.load(codes + offsets, mask, other=0), tl.load(scales + block, row < rows, other=0.0)
    tl.store(values + offsets, decode(tile, scale, SIGNED), mask)
