"""Quantizing activations to int8."""

import math
from typing import Any

import torch
from numba import float32, int8, int32
from torch import Tensor

from ...activations import ActivationQuantizer
from ...blocks import MIN_SCALE
from ...hadamard import MAX_ROTATION
from ..simd.memory import DTYPE_IDS, address_of, load, load_float, read, scratch, store, write
from ..simd.runtime import inline, job_type
from ..simd.target import LANES
from ..simd.vectors import absolute, bits_of, maximum, minimum, reduce_absmax, round_even, splat, to_int
from .rotation import rotate_lanes, rotate_vectors
from .rows import TASK_ELEMENTS, row_kernel

_CHUNK = 32 * MAX_ROTATION  # elements of a row that are buffered on the stack. A longer row is smoothed twice.

QUANTIZER_FIELDS = ("x", "dtype_id", "K", "smoothing", "rotation", "input_scale", "zero_point", "scale_per_row")
_QuantizeJob = job_type(*QUANTIZER_FIELDS, "rows", "codes", "scales")


def quantize_activations(x: Tensor, quantizer: ActivationQuantizer) -> tuple[Tensor, Tensor]:
    x, quantizer, (rows, K) = x.contiguous(), quantizer.contiguous(), x.shape
    per_row = quantizer.input_scale is not None and len(quantizer.input_scale) > 1
    codes, scales = x.new_empty((rows, K), dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)
    _kernel(
        rows * K // TASK_ELEMENTS, *quantizer_fields(x, quantizer), per_row, rows, codes.data_ptr(), scales.data_ptr()
    )
    return codes, scales


def quantizer_fields(x: Tensor, quantizer: ActivationQuantizer) -> tuple[int, ...]:
    """The values of `QUANTIZER_FIELDS`, but for the last. The tensors must be contiguous."""
    smoothing, rotation, *static = quantizer
    return x.data_ptr(), DTYPE_IDS[x.dtype], x.shape[-1], smoothing.data_ptr(), rotation, *map(address_of, static)


@inline
def zero_point_of(job: Any) -> int:
    return read(int32, job.zero_point, 0) if job.zero_point else 0


@inline
def _smooth_and_rotate(job: Any, row: int, start: int, width: int, chunk: int) -> None:
    for k in range(0, width, LANES):
        count = width - k
        values = load_float(job.dtype_id, job.x, row * job.K + start + k, count)
        values = values * load(float32, job.smoothing, start + k, count)
        store(float32, chunk, k, LANES, rotate_lanes(values, job.rotation, count))
    rotate_vectors(chunk, width, job.rotation)


@inline
def quantize_row(job: Any, row: int, codes: int) -> float:
    """Quantize one row to the address `codes`, and return its scale."""
    K, zero_point, chunk, max_bits = job.K, zero_point_of(job), scratch(_CHUNK), splat(0)
    for start in range(0, K, _CHUNK):
        width = min(_CHUNK, K - start)
        _smooth_and_rotate(job, row, start, width, chunk)
        for k in range(0, width, LANES):
            max_bits = maximum(max_bits, bits_of(absolute(load(float32, chunk, k, LANES))))
    absmax = reduce_absmax(max_bits)
    if not absmax < math.inf:
        scale = float32(math.nan)
    elif job.input_scale:
        scale = read(float32, job.input_scale, row * job.scale_per_row)
    else:
        scale = max(absmax * float32(1 / 127), float32(MIN_SCALE))
    inverse = float32(1) / scale
    for start in range(0, K, _CHUNK):
        width = min(_CHUNK, K - start)
        if K > _CHUNK:
            _smooth_and_rotate(job, row, start, width, chunk)
        for k in range(0, width, LANES):
            level = round_even(load(float32, chunk, k, LANES) * inverse) + zero_point
            store(int8, codes, start + k, width - k, to_int(minimum(maximum(level, -128), 127)))
    return scale


@inline
def _store_row(job: Any, row: int) -> None:
    write(float32, job.scales, row, quantize_row(job, row, job.codes + row * job.K))


_kernel = row_kernel("quantize", _store_row, _QuantizeJob)
