"""Planning a fused step: one launch for all tensors of a kernel variant."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import triton.language as tl

from ..commands import Command
from ..optim import Launch, StepOperands, group_by_variant
from .block_codes import tile_width
from .runtime import BoundKernel, Pointer, address_of, bind, ceil_div, on_device, target_of
from .step_table import TensorTable
from .step_tiles import TILES_PER_PROGRAM

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_ELEMENTS_PER_THREAD = 8  # at 32 threads, a block of 256 is one warp, which finds its scales without a barrier
_FP32_STATE_WIDTH = 256


class _StepVariant(NamedTuple):
    """The compile-time arguments that every step's kernel takes, in order. The tile's height follows."""

    param_dtype: tl.dtype
    grad_dtype: tl.dtype
    quantized: bool
    moment_count: int
    correction_bytes: int
    stochastic: bool
    aligned: bool  # every row is 16-byte aligned; otherwise loads are not vectorized
    width: int
    block_dtype: tl.dtype  # of a block's index


def plan_step(
    kernel: Any, batch: Sequence[StepOperands], options: Any, hyperparameters: Callable[[Any], tuple[list[float], bool]]
) -> Launch:
    """Plan a kernel that takes the table, its length, the rate twice, `grad_scale`, `found_inf` and then its own.

    Its own arguments are the `hyperparameters`, which are floats and one compile-time flag, and then a variant.
    """
    device, plans = batch[0].param.device, []
    warp_elements = target_of(device).warp_size * _ELEMENTS_PER_THREAD
    for variant, indices in group_by_variant(batch, lambda tensors: _variant_of(tensors, options)).items():
        height, warps = max(1, warp_elements // variant.width), max(1, variant.width // warp_elements)
        table = TensorTable([batch[index] for index in indices], variant.width, height * TILES_PER_PROGRAM.value)
        plans.append((np.array(indices), table, (*variant, height), warps))
    bound: dict[Hashable, list[BoundKernel]] = {}

    def launch(params: np.ndarray, grads: np.ndarray, options: Any) -> list[Command]:
        host_lr, device_lr = (float(options.lr), None) if options.lr.is_cpu else (0.0, options.lr)
        scalars = [_to_device(each, device) for each in (device_lr, options.grad_scale, options.found_inf)]
        floats, flag = hyperparameters(options)
        pointers = [*map(Pointer.to, scalars)]
        if (flag, *pointers) not in bound:  # here, so that a kernel that fails to compile leaves the step not begun
            bound[flag, *pointers] = [
                bind(
                    kernel,
                    table.programs,
                    device,
                    [Pointer(torch.int64), len(indices), host_lr, *pointers, *floats],
                    flag,
                    *constants,
                    num_warps=warps,
                    enable_fp_fusion=True,
                )
                for indices, table, constants, warps in plans
            ]

        def launch_all(stream: int) -> None:
            for (indices, table, _, _), run in zip(plans, bound[flag, *pointers], strict=True):
                entries = table.send(params[indices], grads[indices])
                run(stream, entries.data_ptr(), len(indices), host_lr, *map(address_of, scalars), *floats)

        return [on_device(device, launch_all)]

    return launch


def _to_device(scalar: Tensor | None, device: torch.device) -> Tensor | None:
    return None if scalar is None else scalar.to(device, non_blocking=True)


def _variant_of(tensors: StepOperands, options: Any) -> _StepVariant:
    param, grad, _, moments, scales, corrections, *_ = tensors
    rows, columns = tensors.kernel_shape()
    width, low_bits = tile_width(columns, options.block_size) if scales else _FP32_STATE_WIDTH, columns
    for tensor in (param, grad, *moments, *corrections):
        low_bits |= tensor.data_ptr()
    return _StepVariant(
        _DTYPES[param.dtype],
        _DTYPES[grad.dtype],
        quantized=bool(scales),
        moment_count=len(moments),
        correction_bytes=len(corrections),
        stochastic=options.stochastic_round and param.dtype != torch.float32 and not corrections,
        aligned=low_bits % 16 == 0,
        width=width,
        block_dtype=tl.int32 if rows * ceil_div(columns, width) < 2**30 else tl.int64,
    )
