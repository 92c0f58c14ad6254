"""The int8 linear layer in two launches, quantizer and GEMM, which share one workspace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activations import LAYER_TENSORS, ActivationQuantizer, LinearOperands, unfused_linear
from .activations import bind_quantizer, bind_sibling_quantizers, k_major, quantize_activations
from .gemm import Gemm, sum_rows
from .matmul import bind_gemm, choose_candidate, int8_matmul
from .runtime import ALIGNMENT, Pointer, address_of, ceil_div, on_device, target_of
from .tiles import has_int8_cores

_bind_quantizer = functools.lru_cache(maxsize=1024)(bind_quantizer)  # layers of one shape share their launches
_bind_sibling_quantizers = functools.lru_cache(maxsize=1024)(bind_sibling_quantizers)
_unfused_linear = unfused_linear(quantize_activations, int8_matmul)


def int8_linear(x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    x, codes = x.contiguous(), k_major(codes)
    launch = plan_int8_linear(x, quantizer, codes, scale, bias)
    return launch(x, codes) if launch else _unfused_linear(x, quantizer, codes, scale, bias)


def plan_int8_linears(x: Tensor, layers: Sequence[LinearOperands]) -> Callable[..., list[Tensor]] | None:
    """Plan layers of one input, with one launch for all their quantizers."""
    if len(layers) == 1:
        launch = plan_int8_linear(x, *layers[0])
        return None if launch is None else lambda x, tensors: [launch(x, tensors[0])]
    plans: list[Any] = [_plan_gemm(x, layer) for layer in layers]
    if not all(plans):
        return None
    quantizers, K = tuple(plan.quantizer for plan in plans), x.shape[-1]
    quantize = _bind_sibling_quantizers(Pointer.to(x), quantizers, x.numel() // K, K, x.device)

    def launches(stream: int, x: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        weights, addresses = tensors[::LAYER_TENSORS], [x.data_ptr()]
        workspaces = [weights[0].new_empty(plan.workspace_shape) for plan in plans]
        for plan, workspace in zip(plans, workspaces, strict=True):
            start = workspace.data_ptr()
            addresses += *plan.quantizer_addresses, start, start + plan.scales_offset, start + plan.scratch_offset
        quantize(stream, *addresses)
        return [plan.multiply(stream, x, *operands) for plan, *operands in zip(plans, workspaces, weights, strict=True)]

    return on_device(x.device, launches)


def plan_int8_linear(
    x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None
) -> Callable[..., Tensor] | None:
    """Specialize the layer as a function of the input and the codes. Returns None if it needs a copy.

    The launch keeps no tensor alive, so it may be called only while no operand has moved.
    """
    if (plan := _plan_gemm(x, LinearOperands(quantizer, codes, scale, bias))) is None:
        return None
    (*pointers, rotation, counters), quantizer_at, workspace_shape, scales_offset, scratch_offset, multiply = plan
    K = codes.shape[1]
    quantize = _bind_quantizer((Pointer.to(x), *pointers), x.numel() // K, K, rotation, counters, x.device)

    def launches(stream: int, x: Tensor, codes: Tensor, *planned_operands: object) -> Tensor:
        workspace = codes.new_empty(workspace_shape)
        start = workspace.data_ptr()
        quantize(stream, x.data_ptr(), *quantizer_at, start, start + scales_offset, start + scratch_offset)
        return multiply(stream, x, workspace, codes)

    return on_device(x.device, launches)


class _GemmPlan(NamedTuple):
    """A layer's GEMM, and what its quantizer must do first."""

    quantizer: tuple[Any, ...]  # as `bind_sibling_quantizers` takes it
    quantizer_addresses: tuple[int, ...]
    workspace_shape: tuple[int, int]
    scales_offset: int
    scratch_offset: int
    multiply: Callable[[int, Tensor, Tensor, Tensor], Tensor]  # of the stream, x, the workspace and the codes


def _plan_gemm(x: Tensor, layer: LinearOperands) -> _GemmPlan | None:
    quantizer, codes, scale, bias = layer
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
    run_gemm, counters, scratch_bytes = bind_gemm(gemm, choose_candidate(gemm, codes, zero_point, scale, bias))

    # The workspace is a matrix whose first rows are the input's codes and a row of ones.
    scales_offset = ALIGNMENT * ceil_div((M + 1) * K, ALIGNMENT)
    scratch_offset = scales_offset + ALIGNMENT * ceil_div(4 * M, ALIGNMENT)
    workspace_rows, needs_row_sums = ceil_div(scratch_offset + scratch_bytes, K), gemm.needs_row_sums
    zero_point_at, scale_at, bias_at = map(address_of, (zero_point, scale, bias))

    def multiply(stream: int, x: Tensor, workspace: Tensor, codes: Tensor) -> Tensor:
        start, output = workspace.data_ptr(), x.new_empty(shape)
        row_sums = sum_rows(codes) if needs_row_sums else None  # never kept: a write to the codes may leave no sign
        outputs = output.data_ptr(), 0 if row_sums is None else row_sums.data_ptr(), start + scratch_offset
        run_gemm(stream, workspace, codes, start + scales_offset, zero_point_at, scale_at, bias_at, *outputs)
        return output

    inputs = smoothing, input_scale, zero_point
    described, addresses = (*map(Pointer.to, inputs), rotation, counters), tuple(map(address_of, inputs))
    return _GemmPlan(described, addresses, (workspace_rows, K), scales_offset, scratch_offset, multiply)
