"""Quantizing activations to int8, with the smoothing and the rotation fused in. Each program quantizes one row."""

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..activations import ActivationQuantizer
from ..hadamard import BUTTERFLY_GAIN, MAX_ROTATION
from .block_codes import MIN_SCALE
from .floats import INFINITY, bits_of, from_bits, load_floats, round_to_int
from .runtime import launch, next_power_of_2, target_of

_CHUNK = 8192  # elements of a row kept in registers until its scale is known. The rest of a longer row is read twice.
_ELEMENTS_PER_THREAD = 16

_BUTTERFLY_GAIN = tl.constexpr(BUTTERFLY_GAIN)
_NAN_BITS = tl.constexpr(0x7FC0_0000)


def quantize_activations(x: Tensor, quantizer: ActivationQuantizer) -> tuple[Tensor, Tensor]:
    (rows, K), device, (smoothing, rotation, input_scale, zero_point) = x.shape, x.device, quantizer
    x = x if x.stride(1) == 1 else x.contiguous()
    codes, scales = x.new_empty((rows, K), dtype=torch.int8), smoothing.new_empty(rows)
    chunk = min(_CHUNK, max(MAX_ROTATION, next_power_of_2(K)))
    warps = max(1, chunk // (_ELEMENTS_PER_THREAD * target_of(device).warp_size))
    tensors = x, smoothing.contiguous(), input_scale, zero_point, codes, scales
    launch(_kernel, rows, device, *tensors, x.stride(0), K, chunk, rotation.bit_length() - 1, num_warps=warps)
    return codes, scales


@triton.jit
def _butterfly(values: tl.tensor, columns: tl.tensor, K: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    # A pair's integer sum minus one element is the other. That compiles to a register move or one warp shuffle.
    pairs = tl.reshape(bits_of(values), (values.shape[0] // (2 * HALF), 2, HALF))
    partners = from_bits(tl.reshape(tl.sum(pairs, axis=1, keep_dims=True) - pairs, values.shape))
    mixed = (partners + tl.where((columns & HALF) == 0, values, -values)) * _BUTTERFLY_GAIN
    if K % (2 * HALF):
        mixed = tl.where(columns < K - K % (2 * HALF), mixed, values)
    return mixed


@triton.jit
def _smooth_and_rotate(
    x: tl.tensor, smoothing: tl.tensor, columns: tl.tensor, K: tl.constexpr, STAGES: tl.constexpr
) -> tl.tensor:
    values = load_floats(x + columns, columns < K) * tl.load(smoothing + columns, columns < K, other=0.0)
    for stage in tl.static_range(STAGES):
        values = _butterfly(values, columns, K, 1 << stage)
    return values


@triton.jit
def _absmax_bits(values: tl.tensor) -> tl.tensor:
    """The bits of the absmax. As integers, magnitudes keep their order and a NaN is the largest, so it propagates."""
    return tl.max(bits_of(values) & 0x7FFF_FFFF)


@triton.jit
def _to_codes(levels: tl.tensor, offset: tl.tensor) -> tl.tensor:
    level = round_to_int(tl.minimum(tl.maximum(levels, -256.0), 256.0)) + offset
    return tl.minimum(tl.maximum(level, -128), 127).to(tl.int8)


@triton.jit
def _kernel(
    x: tl.tensor,
    smoothing: tl.tensor,
    input_scale: tl.tensor,
    zero_point: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    x_stride: tl.tensor,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    x += row * x_stride
    codes += row * K

    head = _smooth_and_rotate(x, smoothing, columns, K, STAGES)
    max_bits = _absmax_bits(head)
    if input_scale is None:
        for start in range(CHUNK, K, CHUNK):
            max_bits = tl.maximum(max_bits, _absmax_bits(_smooth_and_rotate(x, smoothing, columns + start, K, STAGES)))
        scale = tl.maximum(from_bits(max_bits) * (1 / 127), MIN_SCALE)
    else:
        scale = tl.load(input_scale)
    inverse = tl.div_rn(1.0, scale)
    offset = 0 if zero_point is None else tl.load(zero_point)

    tl.store(codes + columns, _to_codes(head * inverse, offset), columns < K)
    for start in range(CHUNK, K, CHUNK):
        values = _smooth_and_rotate(x, smoothing, columns + start, K, STAGES)
        tl.store(codes + columns + start, _to_codes(values * inverse, offset), columns + start < K)
        if input_scale is not None:
            max_bits = tl.maximum(max_bits, _absmax_bits(values))
    tl.store(scales + row, from_bits(tl.where(from_bits(max_bits) < INFINITY, bits_of(scale), _NAN_BITS)))
