"""The int8 linear layer: one launch for a few tokens, or else a quantizer and a GEMM that share one workspace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activations import LAYER_TENSORS, ActivationQuantizer, LinearOperands, unfused_linear
from .activations import bind_quantizer, bind_sibling_quantizers, k_major, quantize_activations
from .fused_gemm import MAX_FUSED_M, bind_fused_layer
from .gemm import Gemm, bind_row_sums
from .matmul import bind_gemm, choose_candidate, int8_matmul
from .runtime import ALIGNMENT, Pointer, address_of, allocator, ceil_div, on_device, target_of
from .tiles import has_int8_cores

_bind_quantizer = functools.lru_cache(maxsize=1024)(bind_quantizer)  # layers of one shape share their launches
_bind_sibling_quantizers = functools.lru_cache(maxsize=1024)(bind_sibling_quantizers)
_bind_fused_layer = functools.lru_cache(maxsize=1024)(bind_fused_layer)
_unfused_linear = unfused_linear(quantize_activations, int8_matmul)


def int8_linear(x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    x, codes = x.contiguous(), k_major(codes)
    launch = plan_int8_linear(x, quantizer, codes, scale, bias)
    return launch(x, codes) if launch else _unfused_linear(x, quantizer, codes, scale, bias)


def plan_int8_linears(x: Tensor, layers: Sequence[LinearOperands]) -> Callable[..., list[Tensor]] | None:
    """Plan layers of one input, with at most one launch for all their quantizers."""
    if not all(_can_plan(x, layer) for layer in layers):
        return None
    if len(layers) == 1 or _is_fused(x):
        alone = [(_plan(x, layer), LAYER_TENSORS * index) for index, layer in enumerate(layers)]
        return lambda x, tensors: [launch(x, tensors[first]) for launch, first in alone]
    plans = [_plan_gemm(x, layer) for layer in layers]
    quantizers, K = tuple(plan.quantizer for plan in plans), x.shape[-1]
    quantize = _bind_sibling_quantizers(Pointer.to(x), quantizers, x.numel() // K, K, x.device)

    def launches(stream: int, x: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        weights, addresses = tensors[::LAYER_TENSORS], [x.data_ptr()]
        workspaces = [plan.new_workspace() for plan in plans]
        for plan, workspace in zip(plans, workspaces, strict=True):
            start = workspace.data_ptr()
            addresses += *plan.quantizer_addresses, start, start + plan.scales_offset, start + plan.scratch_offset
        quantize(stream, *addresses)
        return [plan.multiply(stream, *operands) for plan, *operands in zip(plans, workspaces, weights, strict=True)]

    return on_device(x.device, launches)


def plan_int8_linear(
    x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None
) -> Callable[..., Tensor] | None:
    """Specialize the layer as a function of the input and the codes. Returns None if it needs a copy.

    The launch keeps no tensor alive, so it may be called only while no operand has moved.
    """
    layer = LinearOperands(quantizer, codes, scale, bias)
    return _plan(x, layer) if _can_plan(x, layer) else None


def plan_cast_int8_linear(x: Tensor, dtype: torch.dtype, layer: LinearOperands) -> Callable[..., Tensor] | None:
    """Plan the layer on `x.to(dtype)`, if the kernel itself can cast."""
    return _plan_one_launch(x, dtype, layer) if _can_plan(x, layer) and _is_fused(x) else None


def _can_plan(x: Tensor, layer: LinearOperands) -> bool:
    is_dense = layer.codes.stride(1) == 1 and all(t is None or t.is_contiguous() for t in (x, *layer.tensors[1:]))
    return is_dense and x.numel() * len(layer.codes) > 0 and has_int8_cores(target_of(x.device))


def _is_fused(x: Tensor) -> bool:
    return x.numel() <= MAX_FUSED_M * x.shape[-1]


def _plan(x: Tensor, layer: LinearOperands) -> Callable[..., Tensor]:
    return _plan_one_launch(x, x.dtype, layer) if _is_fused(x) else _plan_two_launches(x, layer)


def _plan_one_launch(x: Tensor, dtype: torch.dtype, layer: LinearOperands) -> Callable[..., Tensor]:
    (N, K), pointers = layer.codes.shape, (Pointer(dtype), *map(Pointer.to, (x, *layer.tensors)))
    sizes, addresses = (x.numel() // K, N, K), [*map(address_of, layer.tensors)]
    new_output = allocator((*x.shape[:-1], N), dtype, x.device)
    kernel = _bind_fused_layer(pointers, sizes, layer.codes.stride(0), layer.quantizer.rotation, x.device)

    def launch(stream: int, x: Tensor, *planned_operands: object) -> Tensor:
        output = new_output()
        kernel(stream, output.data_ptr(), x.data_ptr(), *addresses)
        return output

    return on_device(x.device, launch)


def _plan_two_launches(x: Tensor, layer: LinearOperands) -> Callable[..., Tensor]:
    plan, K = _plan_gemm(x, layer), x.shape[-1]
    (*pointers, rotation, counters), quantizer_at, new_workspace, scales_offset, scratch_offset, multiply = plan
    quantize = _bind_quantizer((Pointer.to(x), *pointers), x.numel() // K, K, rotation, counters, x.device)

    def launches(stream: int, x: Tensor, codes: Tensor, *planned_operands: object) -> Tensor:
        workspace = new_workspace()
        start = workspace.data_ptr()
        quantize(stream, x.data_ptr(), *quantizer_at, start, start + scales_offset, start + scratch_offset)
        return multiply(stream, workspace, codes)

    return on_device(x.device, launches)


class _GemmPlan(NamedTuple):
    """A layer's GEMM, and what its quantizer must do first."""

    quantizer: tuple[Any, ...]  # as `bind_sibling_quantizers` takes it
    quantizer_addresses: tuple[int, ...]
    new_workspace: Callable[[], Tensor]
    scales_offset: int
    scratch_offset: int
    multiply: Callable[[int, Tensor, Tensor], Tensor]  # of the stream, the workspace and the codes


def _plan_gemm(x: Tensor, layer: LinearOperands) -> _GemmPlan:
    quantizer, codes, scale, bias = layer
    (smoothing, rotation, input_scale, zero_point), (N, K), device = quantizer, codes.shape, x.device
    M, new_output = x.numel() // K, allocator((*x.shape[:-1], N), x.dtype, device)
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
    workspace_rows, sum_rows = ceil_div(scratch_offset + scratch_bytes, K), bind_row_sums(gemm)
    zero_point_at, scale_at, bias_at = map(address_of, (zero_point, scale, bias))

    def multiply(stream: int, workspace: Tensor, codes: Tensor) -> Tensor:
        start, output = workspace.data_ptr(), new_output()
        row_sums = sum_rows(stream, codes)  # never kept: a write to the codes may leave no sign
        outputs = output.data_ptr(), address_of(row_sums), start + scratch_offset
        run_gemm(stream, workspace, codes, start + scales_offset, zero_point_at, scale_at, bias_at, *outputs)
        return output

    inputs = smoothing, input_scale, zero_point
    described, addresses = (*map(Pointer.to, inputs), rotation, counters), tuple(map(address_of, inputs))
    new_workspace = allocator((workspace_rows, K), torch.int8, device)
    return _GemmPlan(described, addresses, new_workspace, scales_offset, scratch_offset, multiply)
