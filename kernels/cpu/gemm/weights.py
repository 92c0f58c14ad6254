"""Dequantizing int8 weights in one pass."""

from typing import Any

import torch
from numba import float32, int8
from torch import Tensor

from ...hadamard import MAX_ROTATION
from ..simd.memory import DTYPE_IDS, float_size, load, read, scratch, store
from ..simd.runtime import inline, job_type
from ..simd.target import LANES
from ..simd.vectors import to_float
from .rotation import store_unrotated
from .rows import TASK_ELEMENTS, row_kernel

_CHUNK = 4 * MAX_ROTATION

# A stack of `[N, K]` matrices, of which only the codes have strides, and the float output that is computed from it.
WEIGHT_FIELDS = (
    "codes",
    "expert_stride",
    "row_stride",
    "N",
    "K",
    "scale",
    "smoothing",
    "rotation",
    "output",
    "dtype_id",
)
_DequantizeJob = job_type(*WEIGHT_FIELDS, "rows")


def dequantize_weight(codes: Tensor, scale: Tensor, smoothing: Tensor, rotation: int, dtype: torch.dtype) -> Tensor:
    weight, values = addressable(codes, scale, smoothing), codes.new_empty(codes.shape, dtype=dtype)
    if values.numel():
        _kernel(values.numel() // TASK_ELEMENTS, *weight_fields(*weight, rotation, values), scale.numel())
    return values


def addressable(codes: Tensor, scale: Tensor, smoothing: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Copy what `WEIGHT_FIELDS` cannot describe."""
    return codes if codes.stride(2) == 1 else codes.contiguous(), scale.contiguous(), smoothing.contiguous()


def weight_fields(codes: Tensor, scale: Tensor, smoothing: Tensor, rotation: int, output: Tensor) -> tuple[int, ...]:
    geometry = *codes.stride()[:2], *codes.shape[1:]
    scales = scale.data_ptr(), smoothing.data_ptr()
    return codes.data_ptr(), *geometry, *scales, rotation, output.data_ptr(), DTYPE_IDS[output.dtype]


@inline
def store_chunk(job: Any, expert: int, row: int, start: int, width: int, chunk: int) -> None:
    """Turn a chunk of rotated and smoothed channels into its part of an output row."""
    smoothing = job.smoothing + 4 * (expert * job.K + start)
    output = job.output + float_size(job.dtype_id) * (row * job.K + start)
    store_unrotated(chunk, width, job.rotation, smoothing, job.dtype_id, output)


@inline
def _dequantize_row(job: Any, row: int) -> None:
    expert, scale, chunk = row // job.N, read(float32, job.scale, row), scratch(_CHUNK)
    codes = job.codes + expert * job.expert_stride + row % job.N * job.row_stride
    for start in range(0, job.K, _CHUNK):
        width = min(_CHUNK, job.K - start)
        for k in range(0, width, LANES):
            store(float32, chunk, k, LANES, to_float(load(int8, codes, start + k, width - k)) * scale)
        store_chunk(job, expert, row, start, width, chunk)


_kernel = row_kernel("dequantize", _dequantize_row, _DequantizeJob)
