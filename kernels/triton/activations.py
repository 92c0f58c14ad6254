"""Quantizing activations to int8, with the smoothing and the rotation fused in. Each program quantizes one row.

Before a matmul, one more program prepares what else that needs, and so saves it a launch.
"""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..activations import MAX_SIBLINGS, ActivationQuantizer
from ..hadamard import MAX_ROTATION
from .block_codes import MIN_SCALE
from .floats import INFINITY, NAN_BITS, bits_of, from_bits, load_floats, round_to_int
from .hadamard import count_stages, rotate
from .runtime import BoundKernel, Pointer, bind, launch, next_power_of_2, target_of

_CHUNK = 8192  # elements of a row kept in registers until its scale is known. The rest of a longer row is read twice.
_ELEMENTS_PER_THREAD = 16


def quantize_activations(x: Tensor, quantizer: ActivationQuantizer) -> tuple[Tensor, Tensor]:
    (M, K), (smoothing, rotation, input_scale, zero_point) = x.shape, quantizer
    x, (chunk, warps) = k_major(x), choose_chunk(K, x.device)
    codes, scales = x.new_empty((M, K), dtype=torch.int8), smoothing.new_empty(M)
    scale_stride = 0 if input_scale is None else input_scale.expand(M).stride(0)
    tensors = x, smoothing.contiguous(), input_scale, zero_point, codes, scales, None
    scalars = M, x.stride(0), scale_stride, 0, K, chunk, count_stages(rotation)
    launch(_kernel, M, x.device, *tensors, *scalars, num_warps=warps)
    return codes, scales


def bind_quantizer(
    inputs: tuple[Pointer | None, ...], M: int, K: int, rotation: int, counters: int, device: torch.device
) -> BoundKernel:
    """Bind the kernel for a contiguous input, to be followed by a matmul.

    `inputs` are x, smoothing, input_scale and zero_point. The result takes those, and then the codes, which get a row
    of ones after the last, the scales, and int32 counters to zero.
    """
    outputs, (chunk, warps) = map(Pointer, (torch.int8, torch.float32, torch.int32)), choose_chunk(K, device)
    scalars = M, K, 0, counters, K, chunk, count_stages(rotation)
    return bind(_kernel, M + 1, device, (*inputs, *outputs), *scalars, num_warps=warps)


def bind_sibling_quantizers(
    x: Pointer, quantizers: tuple[tuple[Any, ...], ...], M: int, K: int, device: torch.device
) -> BoundKernel:
    """Bind several layers' quantizers as one launch, in which neighboring programs read the same row.

    Each of `quantizers` is the pointers to smoothing, input_scale and zero_point, the rotation, and the counter count.
    The result takes x, and then for each layer what that of `bind_quantizer` takes after x.
    """
    outputs, (chunk, warps) = [*map(Pointer, (torch.int8, torch.float32, torch.int32))], choose_chunk(K, device)
    pointers = [pointer for each in quantizers for pointer in (*each[:3], *outputs)]
    absent = MAX_SIBLINGS - len(quantizers)
    counters = [each[4] for each in quantizers] + [0] * absent
    stages = [count_stages(each[3]) for each in quantizers] + [0] * absent
    scalars = *[None] * 6 * absent, M, *counters, K, chunk, *stages
    return bind(_siblings_kernel, (M + 1) * len(quantizers), device, (x, *pointers), *scalars, num_warps=warps)


def choose_chunk(K: int, device: torch.device) -> tuple[int, int]:
    """The elements of a row that a program holds at once, and its warps."""
    chunk = min(_CHUNK, max(MAX_ROTATION, next_power_of_2(K)))
    return chunk, max(1, chunk // (_ELEMENTS_PER_THREAD * target_of(device).warp_size))


def k_major(tensor: Tensor) -> Tensor:
    """Make K the contiguous dimension, the only layout in which tensor cores take int8."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


@triton.jit
def _smooth_and_rotate(
    x: tl.tensor, smoothing: tl.tensor, columns: tl.tensor, K: tl.constexpr, STAGES: tl.constexpr
) -> tl.tensor:
    values = load_floats(x + columns, columns < K) * tl.load(smoothing + columns, columns < K, other=0.0)
    return rotate(values, columns, K, STAGES)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order and a NaN is the largest, so it propagates to their maximum."""
    return bits_of(values) & 0x7FFF_FFFF


@triton.jit
def _absmax_bits(values: tl.tensor) -> tl.tensor:
    return tl.max(magnitude_bits(values))


@triton.jit
def scale_of(max_bits: tl.tensor) -> tl.tensor:
    return tl.maximum(from_bits(max_bits) * (1 / 127), MIN_SCALE)


@triton.jit
def nan_unless_finite(scale: tl.tensor, max_bits: tl.tensor) -> tl.tensor:
    return from_bits(tl.where(from_bits(max_bits) < INFINITY, bits_of(scale), NAN_BITS))


@triton.jit
def to_codes(levels: tl.tensor, offset: tl.tensor) -> tl.tensor:
    level = round_to_int(tl.minimum(tl.maximum(levels, -256.0), 256.0)) + offset
    return tl.minimum(tl.maximum(level, -128), 127).to(tl.int8)


@triton.jit
def quantize_row(
    x: tl.tensor,
    smoothing: tl.tensor,
    input_scale: tl.tensor,
    zero_point: tl.tensor,
    index: tl.tuple,
    codes: tl.tensor,
    scale_out: tl.tensor,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`index` is a pair: of the row's input scale, and of its zero point."""
    columns = tl.arange(0, CHUNK)
    head = _smooth_and_rotate(x, smoothing, columns, K, STAGES)
    max_bits = _absmax_bits(head)
    if input_scale is None:
        for start in range(CHUNK, K, CHUNK):
            max_bits = tl.maximum(max_bits, _absmax_bits(_smooth_and_rotate(x, smoothing, columns + start, K, STAGES)))
        scale = scale_of(max_bits)
    else:
        scale = tl.load(input_scale + index[0])
    inverse = tl.div_rn(1.0, scale)
    offset = 0 if zero_point is None else tl.load(zero_point + index[1])

    tl.store(codes + columns, to_codes(head * inverse, offset), columns < K)
    for start in range(CHUNK, K, CHUNK):
        values = _smooth_and_rotate(x, smoothing, columns + start, K, STAGES)
        tl.store(codes + columns + start, to_codes(values * inverse, offset), columns + start < K)
        if input_scale is not None:
            max_bits = tl.maximum(max_bits, _absmax_bits(values))
    tl.store(scale_out, nan_unless_finite(scale, max_bits))


@triton.jit
def fill_with_ones(codes: tl.tensor, K: tl.constexpr, CHUNK: tl.constexpr) -> None:
    for start in range(0, K, CHUNK):
        columns = tl.arange(0, CHUNK) + start
        tl.store(codes + columns, tl.full((CHUNK,), 1, tl.int8), columns < K)


@triton.jit
def _quantize_or_prepare(
    row: tl.tensor,
    x: tl.tensor,
    smoothing: tl.tensor,
    input_scale: tl.tensor,
    zero_point: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    counters: tl.tensor,
    M: tl.tensor,
    x_stride: tl.tensor,
    input_scale_stride: tl.tensor,
    counter_count: tl.tensor,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    codes += row * K
    if row < M:
        index = row * input_scale_stride, 0
        quantize_row(
            x + row * x_stride, smoothing, input_scale, zero_point, index, codes, scales + row, K, CHUNK, STAGES
        )
    elif counters is not None:
        fill_with_ones(codes, K, CHUNK)
        start = counter_count * 0
        while start < counter_count:
            counter = tl.arange(0, CHUNK) + start
            tl.store(counters + counter, 0, counter < counter_count)
            start += CHUNK


@triton.jit(do_not_specialize=["M", "input_scale_stride", "counter_count"])
def _kernel(
    x: tl.tensor,
    smoothing: tl.tensor,
    input_scale: tl.tensor,
    zero_point: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    counters: tl.tensor,
    M: tl.tensor,
    x_stride: tl.tensor,
    input_scale_stride: tl.tensor,
    counter_count: tl.tensor,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    _quantize_or_prepare(
        row, x, smoothing, input_scale, zero_point, codes, scales, counters,
        M, x_stride, input_scale_stride, counter_count, K, CHUNK, STAGES,
    )  # fmt: skip


@triton.jit(do_not_specialize=["M", "count_a", "count_b", "count_c"])
def _siblings_kernel(
    x: tl.tensor,
    smoothing_a: tl.tensor, input_scale_a: tl.tensor, zero_point_a: tl.tensor,
    codes_a: tl.tensor, scales_a: tl.tensor, counters_a: tl.tensor,
    smoothing_b: tl.tensor, input_scale_b: tl.tensor, zero_point_b: tl.tensor,
    codes_b: tl.tensor, scales_b: tl.tensor, counters_b: tl.tensor,
    smoothing_c: tl.tensor, input_scale_c: tl.tensor, zero_point_c: tl.tensor,
    codes_c: tl.tensor, scales_c: tl.tensor, counters_c: tl.tensor,
    M: tl.tensor, count_a: tl.tensor, count_b: tl.tensor, count_c: tl.tensor,
    K: tl.constexpr, CHUNK: tl.constexpr, STAGES_A: tl.constexpr, STAGES_B: tl.constexpr, STAGES_C: tl.constexpr,
) -> None:  # fmt: skip
    layers: tl.constexpr = 2 if smoothing_c is None else 3
    row, layer = (tl.program_id(0) // layers).to(tl.int64), tl.program_id(0) % layers
    if layer == 0:
        _quantize_or_prepare(
            row, x, smoothing_a, input_scale_a, zero_point_a, codes_a, scales_a, counters_a,
            M, K, 0, count_a, K, CHUNK, STAGES_A,
        )  # fmt: skip
    elif layer == 1:
        _quantize_or_prepare(
            row, x, smoothing_b, input_scale_b, zero_point_b, codes_b, scales_b, counters_b,
            M, K, 0, count_b, K, CHUNK, STAGES_B,
        )  # fmt: skip
    elif smoothing_c is not None:
        _quantize_or_prepare(
            row, x, smoothing_c, input_scale_c, zero_point_c, codes_c, scales_c, counters_c,
            M, K, 0, count_c, K, CHUNK, STAGES_C,
        )  # fmt: skip
