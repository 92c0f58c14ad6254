"""Dequantizing an int8 weight in one pass. Each program writes a chunk of a row."""

import torch
from torch import Tensor

import triton
import triton.language as tl

from .activations import choose_chunk, k_major
from .floats import narrow
from .hadamard import count_stages, rotate
from .runtime import ceil_div, launch

_MAX_CHUNK = 2048


def dequantize_weight(codes: Tensor, scale: Tensor, smoothing: Tensor, rotation: int, dtype: torch.dtype) -> Tensor:
    (E, N, K), values = codes.shape, codes.new_empty(codes.shape, dtype=dtype)
    codes, smoothing, (chunk, warps) = (
        k_major(codes),
        k_major(smoothing),
        choose_chunk(min(K, _MAX_CHUNK), codes.device),
    )
    scalars = N, *codes.stride()[:2], smoothing.stride(0), K, chunk, count_stages(rotation)
    tensors = codes, scale.contiguous(), smoothing, values
    launch(_dequantize_weight_kernel, E * N * ceil_div(K, chunk), codes.device, *tensors, *scalars, num_warps=warps)
    return values


@triton.jit(do_not_specialize=["N"])
def _dequantize_weight_kernel(
    codes: tl.tensor,
    scale: tl.tensor,
    smoothing: tl.tensor,
    output: tl.tensor,
    N: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    smoothing_stride: tl.tensor,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    chunks: tl.constexpr = (K + CHUNK - 1) // CHUNK
    row, columns = tl.program_id(0) // chunks, tl.program_id(0) % chunks * CHUNK + tl.arange(0, CHUNK)
    expert, channel = (row // N).to(tl.int64), (row % N).to(tl.int64)
    levels = tl.load(codes + expert * expert_stride + channel * row_stride + columns, columns < K, other=0)
    values = rotate(levels.to(tl.float32) * tl.load(scale + row), columns, K, STAGES)
    values *= tl.load(smoothing + expert * smoothing_stride + columns, columns < K, other=0.0)
    tl.store(output + row.to(tl.int64) * K + columns, narrow(values, output.dtype.element_ty), columns < K)
