"""The int8 linear layer in two launches, quantizer and GEMM, which share one workspace."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..activations import ActivationQuantizer, unfused_linear
from ..prepared import prepared
from .activations import bind_quantizer, k_major, quantize_activations
from .gemm import Gemm, sum_rows
from .matmul import bind_gemm, choose_candidate, int8_matmul
from .runtime import ALIGNMENT, Pointer, address_of, ceil_div, is_capturing, on_device, target_of
from .tiles import has_int8_cores

_bind_quantizer = functools.lru_cache(maxsize=1024)(bind_quantizer)  # layers of one shape share their launches
_unfused_linear = unfused_linear(quantize_activations, int8_matmul)


def int8_linear(x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    # Row sums are not kept here: in a compiled graph, `codes` may be a buffer that is refilled with no sign of it.
    x, codes = x.contiguous(), k_major(codes)
    launch = _plan(x, quantizer, codes, scale, bias, sum_rows)
    return launch(x, codes) if launch else _unfused_linear(x, quantizer, codes, scale, bias)


def plan_int8_linear(
    x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None
) -> Callable[..., Tensor] | None:
    """Specialize the layer as a function of the input and the codes. Returns None if it needs a copy.

    The launch keeps no tensor alive, so it may be called only while no operand has moved.
    """
    return _plan(x, quantizer, codes, scale, bias, _kept_row_sums)


def _kept_row_sums(codes: Tensor) -> Tensor:
    """Sum the rows once for each stream, until the weight is written. A CUDA graph would miss that write."""
    if is_capturing(codes.device):
        return sum_rows(codes)
    stream = torch.cuda.current_stream(codes.device) if codes.is_cuda else None
    return prepared(_sum_rows_on, codes, stream)


def _sum_rows_on(codes: Tensor, stream: Any) -> Tensor:
    return sum_rows(codes)


def _plan(
    x: Tensor,
    quantizer: ActivationQuantizer,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    row_sums_of: Callable[[Tensor], Tensor],
) -> Callable[..., Tensor] | None:
    (smoothing, rotation, input_scale, zero_point), (N, K), device = quantizer, codes.shape, x.device
    M, shape = x.numel() // K, (*x.shape[:-1], N)
    is_dense = codes.stride(1) == 1 and all(
        each is None or each.is_contiguous() for each in (x, smoothing, scale, bias)
    )
    if not (is_dense and M * N and has_int8_cores(target_of(device))):
        return None
    pointers = (
        Pointer(torch.int8),
        Pointer.to(codes),
        Pointer(torch.float32),
        *map(Pointer.to, (zero_point, scale, bias)),
    )
    gemm = Gemm(M, N, K, device, (*pointers, Pointer(x.dtype)), (K, codes.stride(0), 1))
    multiply, counters, scratch_bytes = bind_gemm(gemm, choose_candidate(gemm, codes, zero_point, scale, bias))
    inputs = tuple(map(Pointer.to, (x, smoothing, input_scale, zero_point)))
    quantize = _bind_quantizer(inputs, M, K, rotation, counters, device)

    # The workspace is a matrix whose first rows are the input's codes and a row of ones.
    scales_offset = ALIGNMENT * ceil_div((M + 1) * K, ALIGNMENT)
    scratch_offset = scales_offset + ALIGNMENT * ceil_div(4 * M, ALIGNMENT)
    workspace_rows, needs_row_sums = ceil_div(scratch_offset + scratch_bytes, K), gemm.needs_row_sums
    smoothing_at, input_scale_at, zero_point_at, scale_at, bias_at = map(
        address_of, (smoothing, input_scale, zero_point, scale, bias)
    )

    def launches(stream: int, x: Tensor, codes: Tensor, *planned_operands: object) -> Tensor:
        workspace, output = codes.new_empty((workspace_rows, K)), x.new_empty(shape)
        start, row_sums = workspace.data_ptr(), row_sums_of(codes) if needs_row_sums else None
        x_scale_at, scratch_at = start + scales_offset, start + scratch_offset
        quantize(stream, x.data_ptr(), smoothing_at, input_scale_at, zero_point_at, start, x_scale_at, scratch_at)
        outputs = output.data_ptr(), 0 if row_sums is None else row_sums.data_ptr(), scratch_at
        multiply(stream, workspace, codes, x_scale_at, zero_point_at, scale_at, bias_at, *outputs)
        return output

    return on_device(device, launches)
