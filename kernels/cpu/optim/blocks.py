"""Blockwise quantize and dequantize."""

import math
from typing import Any

import torch
from numba import float32
from torch import Tensor

from ... import reference
from ...blocks import MOMENT_QMAPS, scale_shape
from ..simd.memory import DTYPE_IDS, load_float, read, store, write
from ..simd.runtime import Kernel, claim_task, inline, job_type
from ..simd.target import LANES
from ..simd.vectors import SIGN_BIT, Vec, absolute, bits_of, maximum, splat, sqrt, where
from .codes import block_scale, load_signed, load_unsigned, store_signed, store_unsigned

_TASK_ELEMENTS = 1 << 16

_BlocksJob = job_type("values", "dtype_id", "codes", "scale", "signed", "rows", "columns", "block_size")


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


def _launch(kernel: Kernel, values: Tensor, codes: Tensor, scale: Tensor, signed: bool, block_size: int) -> None:
    if values.numel():
        addresses = values.data_ptr(), DTYPE_IDS[values.dtype], codes.data_ptr(), scale.data_ptr()
        kernel(values.numel() // _TASK_ELEMENTS, *addresses, signed, *values.shape, block_size)


@inline
def _claim_blocks(job: Any) -> range:
    count = _TASK_ELEMENTS // min(job.columns, job.block_size) + 1
    first = claim_task(job) * count
    return range(first, min(first + count, job.rows * -(-job.columns // job.block_size)))


@inline
def _bounds(job: Any, block: int) -> tuple[int, int]:
    row, position = divmod(block, -(-job.columns // job.block_size))
    start = row * job.columns + position * job.block_size
    return start, min(start + job.block_size, (row + 1) * job.columns)


@inline
def _load_storable(job: Any, index: int, count: int) -> Vec:
    values = load_float(job.dtype_id, job.values, index, count)
    values = where(absolute(values) < math.inf, values, 0)
    return values if job.signed else maximum(values, 0)


def _quantize(job: Any) -> None:
    while True:
        blocks = _claim_blocks(job)
        if not len(blocks):
            return
        for block in blocks:
            (start, end), max_bits = _bounds(job, block), splat(0)
            for at in range(start, end, LANES):
                max_bits = maximum(max_bits, bits_of(absolute(_load_storable(job, at, end - at))))
            scale = block_scale(max_bits)
            write(float32, job.scale, block, scale)
            for at in range(start, end, LANES):
                values = _load_storable(job, at, end - at)
                if job.signed:
                    store_signed(job.codes, at, end - at, values, scale, splat(float32(0)))
                else:
                    store_unsigned(job.codes, at, end - at, sqrt(values), scale, splat(SIGN_BIT))


def _dequantize(job: Any) -> None:
    while True:
        blocks = _claim_blocks(job)
        if not len(blocks):
            return
        for block in blocks:
            (start, end), scale = _bounds(job, block), read(float32, job.scale, block)
            for at in range(start, end, LANES):
                if job.signed:
                    store(float32, job.values, at, end - at, load_signed(job.codes, at, end - at, scale))
                else:
                    store(float32, job.values, at, end - at, load_unsigned(job.codes, at, end - at, scale))


_quantize_kernel = Kernel(_quantize, _BlocksJob)
_dequantize_kernel = Kernel(_dequantize, _BlocksJob)
