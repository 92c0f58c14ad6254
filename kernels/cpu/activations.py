"""Quantizing activations to int8."""

import math
from typing import Any

import torch
from numba import float32, int8, int32
from torch import Tensor

from ..blocks import MIN_SCALE
from .memory import FLOAT_KINDS, address_of, load, load_float, read, store, write
from .runtime import Kernel, claim_task, job_type
from .simd import absolute, bits_of, largest_magnitude, maximum, minimum, round_even, splat, to_int
from .target import LANES

_TASK_ELEMENTS = 1 << 14

_Job = job_type("x", "kind", "rows", "depth", "smoothing", "input_scale", "zero_point", "codes", "scales")


def quantize_activations(
    x: Tensor, smoothing: Tensor, input_scale: Tensor | None, zero_point: Tensor | None
) -> tuple[Tensor, Tensor]:
    x, smoothing = x.contiguous(), smoothing.contiguous()
    rows, depth = x.shape
    codes, scales = x.new_empty((rows, depth), dtype=torch.int8), smoothing.new_empty(rows)
    _kernel(
        rows * depth // _TASK_ELEMENTS,
        *(x.data_ptr(), FLOAT_KINDS[x.dtype], rows, depth),
        *(smoothing.data_ptr(), address_of(input_scale), address_of(zero_point), codes.data_ptr(), scales.data_ptr()),
    )
    return codes, scales


def _quantize_rows(job: Any) -> None:
    x, kind, depth, smoothing, codes = job.x, job.kind, job.depth, job.smoothing, job.codes
    zero_point = read(int32, job.zero_point, 0) if job.zero_point else 0
    height = _TASK_ELEMENTS // depth + 1
    while True:
        first_row = claim_task(job) * height
        if first_row >= job.rows:
            return
        for row in range(first_row, min(first_row + height, job.rows)):
            start, peak = row * depth, splat(0)
            for k in range(0, depth, LANES):
                smoothed = load_float(kind, x, start + k, depth - k) * load(float32, smoothing, k, depth - k)
                peak = maximum(peak, bits_of(absolute(smoothed)))
            absmax = largest_magnitude(peak)
            if not absmax < math.inf:
                scale = float32(math.nan)
            elif job.input_scale:
                scale = read(float32, job.input_scale, 0)
            else:
                scale = max(absmax * float32(1 / 127), float32(MIN_SCALE))
            write(float32, job.scales, row, scale)
            inverse = float32(1) / scale
            for k in range(0, depth, LANES):
                smoothed = load_float(kind, x, start + k, depth - k) * load(float32, smoothing, k, depth - k)
                level = round_even(smoothed * inverse) + zero_point
                store(int8, codes, start + k, depth - k, to_int(minimum(maximum(level, -128), 127)))


_kernel = Kernel(_quantize_rows, _Job)
