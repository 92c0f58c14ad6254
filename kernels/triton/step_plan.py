"""Planning a fused step: one launch for all tensors of a kernel variant."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import triton.language as tl

from ..optim import Launch, StepOperands, group_by_variant
from .block_codes import tile_width
from .runtime import ceil_div, launch, target_of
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
    kernel: Any, batch: Sequence[StepOperands], options: Any, hyperparameters: Callable[[Any, torch.device], list[Any]]
) -> Launch:
    """Plan a kernel that takes the table, its length, the rate twice, its own `hyperparameters` and then a variant."""
    device, plans = batch[0].param.device, []
    warp_elements = target_of(device).warp_size * _ELEMENTS_PER_THREAD
    for variant, indices in group_by_variant(batch, lambda tensors: _variant_of(tensors, options)).items():
        height, warps = max(1, warp_elements // variant.width), max(1, variant.width // warp_elements)
        table = TensorTable([batch[index] for index in indices], variant.width, height * TILES_PER_PROGRAM.value)
        plans.append((variant, np.array(indices), table, height, warps))

    def launch_all(grads: np.ndarray, options: Any) -> None:
        lr = (float(options.lr), None) if options.lr.is_cpu else (0.0, to_device(options.lr, device))
        scalars = *lr, *hyperparameters(options, device)
        for variant, indices, table, height, warps in plans:
            arguments = table.send(grads[indices]), len(indices), *scalars, *variant, height
            launch(kernel, table.programs, device, *arguments, num_warps=warps, enable_fp_fusion=True)

    return lambda grads, options: [functools.partial(launch_all, grads, options)]


def to_device(scalar: Tensor | None, device: torch.device) -> Tensor | None:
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
