"""The fused Adam step: one launch for all tensors of a kernel variant, and one pass over memory."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

import triton
import triton.language as tl

from .. import optim
from ..adam import AdamOptions
from ..commands import run_whole
from ..optim import Launch, StepOperands, contiguous_commands, group_by_variant
from .adam_table import (
    BLOCKS,
    COLUMNS,
    CORRECTIONS,
    FIRST_PROGRAM,
    GRAD,
    MOMENTS,
    NOISE,
    PARAM,
    ROW_NOISE,
    ROWS,
    SCALES,
    TensorTable,
    find_entry,
    pointer_at,
    step_count,
)
from .block_codes import SIGNED_ZERO, block_scales, decode, encode, locate, tile_width
from .floats import INFINITY, load_floats, narrow, truncate_to_bf16, widen
from .master_weights import load_master, store_correction
from .runtime import ceil_div, launch, target_of

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_ELEMENTS_PER_THREAD = 8  # at 32 threads, a block of 256 is one warp, which finds its scales without a barrier
_FP32_STATE_WIDTH = 256

_TILES_PER_PROGRAM = tl.constexpr(8)  # they share the cost of searching the table
_INDEX_STRIDE, _STEP_STRIDE = tl.constexpr(optim.INDEX_STRIDE), tl.constexpr(optim.STEP_STRIDE)
_DITHER_PER_NOISE = tl.constexpr(optim.DITHER_PER_NOISE)


class _AdamVariant(NamedTuple):
    """The kernel's compile-time arguments, in order."""

    param_dtype: tl.dtype
    grad_dtype: tl.dtype
    quantized: bool
    amsgrad: bool
    correction_bytes: int
    stochastic: bool
    aligned: bool  # every row is 16-byte aligned; otherwise loads are not vectorized
    width: int
    block_dtype: tl.dtype  # of a block's index


def adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> None:
    run_whole(contiguous_commands(plan_adam_step, batch, options))


def _variant_of(tensors: StepOperands, options: AdamOptions) -> _AdamVariant:
    param, grad, _, moments, scales, corrections, *_ = tensors
    rows, columns = tensors.kernel_shape()
    width, low_bits = tile_width(columns, options.block_size) if scales else _FP32_STATE_WIDTH, columns
    for tensor in (param, grad, *moments, *corrections):
        low_bits |= tensor.data_ptr()
    return _AdamVariant(
        _DTYPES[param.dtype],
        _DTYPES[grad.dtype],
        quantized=bool(scales),
        amsgrad=len(moments) == 3,
        correction_bytes=len(corrections),
        stochastic=options.stochastic_round and param.dtype == torch.bfloat16 and not corrections,
        aligned=low_bits % 16 == 0,
        width=width,
        block_dtype=tl.int32 if rows * ceil_div(columns, width) < 2**30 else tl.int64,
    )


def plan_adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> Launch:
    device, plans = batch[0].param.device, []
    warp_elements = target_of(device).warp_size * _ELEMENTS_PER_THREAD
    for variant, indices in group_by_variant(batch, lambda tensors: _variant_of(tensors, options)).items():
        height, warps = max(1, warp_elements // variant.width), max(1, variant.width // warp_elements)
        table = TensorTable([batch[index] for index in indices], variant.width, height * _TILES_PER_PROGRAM.value)
        plans.append((variant, np.array(indices), table, height, warps))

    def launch_all(grads: np.ndarray, options: AdamOptions) -> None:
        hyperparameters = _hyperparameters(options, device)
        for variant, indices, table, height, warps in plans:
            arguments = (
                table.send(grads[indices]),
                len(indices),
                *hyperparameters,
                *variant,
                height,
                options.decoupled_weight_decay,
            )
            launch(_kernel, table.programs, device, *arguments, num_warps=warps, enable_fp_fusion=True)

    return lambda grads, options: [functools.partial(launch_all, grads, options)]


def _hyperparameters(options: AdamOptions, device: torch.device) -> list[object]:
    lr = (float(options.lr), None) if options.lr.is_cpu else (0.0, options.lr.to(device, non_blocking=True))
    log_betas = [math.log(max(beta, sys.float_info.min)) for beta in (options.beta1, options.beta2)]
    weights = 1 - options.beta1, 1 - options.beta2
    sign = -1 if options.maximize else 1
    scaling = (
        each if each is None else each.to(device, non_blocking=True) for each in (options.grad_scale, options.found_inf)
    )
    return [*lr, *scaling, *map(float, (options.weight_decay, sign, *weights, options.beta2, *log_betas, options.eps))]


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """Compute `1 - exp(x)`, by its series near zero: fp32 would cancel there, and fp64 is slow on most GPUs."""
    series = 1 + x / 8
    for term in tl.static_range(7, 1, -1):
        series = 1 + x * series * (1 / term)
    return tl.where(x > -0.5, -x * series, 1 - tl.exp(x))


@triton.jit
def _moment_pointers(entry: tl.tensor, INDEX: tl.constexpr, QUANTIZED: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    values = pointer_at(entry + MOMENTS + INDEX, tl.uint8 if QUANTIZED else tl.float32, ALIGNED)
    return values, pointer_at(entry + SCALES + INDEX, tl.float32, False)


@triton.jit
def _load_moment(pointers: tl.tuple, tile: tl.tuple, factor: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    values, scales = pointers
    offsets, mask, block, block_mask = tile
    if values.dtype.element_ty == tl.uint8:
        codes = tl.load(values + offsets, mask, other=SIGNED_ZERO if SIGNED else 0)
        return decode(codes, tl.load(scales + block, block_mask, other=0.0) * factor, SIGNED)
    else:
        return tl.load(values + offsets, mask, other=0.0) * factor


@triton.jit
def _store_moment(
    pointers: tl.tuple, tile: tl.tuple, moment: tl.tensor, keep: tl.tensor, dither: tl.tensor, SIGNED: tl.constexpr
) -> None:
    values, scales = pointers
    offsets, mask, block, block_mask = tile
    if values.dtype.element_ty == tl.uint8:
        kept = tl.where(keep, moment, 0.0)
        scale = block_scales(kept)
        tl.store(scales + block, scale, block_mask)
        tl.store(values + offsets, encode(kept, scale, dither, SIGNED), mask)
    else:
        tl.store(values + offsets, moment, mask)


@triton.jit(do_not_specialize=["entries"])
def _kernel(
    table: tl.tensor,
    entries: tl.tensor,
    host_lr: tl.tensor,
    device_lr: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    weight_decay: tl.tensor,
    grad_factor: tl.tensor,
    weight1: tl.tensor,
    weight2: tl.tensor,
    beta2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    eps: tl.tensor,
    PARAM_DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    QUANTIZED: tl.constexpr,
    AMSGRAD: tl.constexpr,
    CORRECTION_BYTES: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    ALIGNED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_DTYPE: tl.constexpr,
    HEIGHT: tl.constexpr,
    DECOUPLED: tl.constexpr,
) -> None:
    if found_inf is not None and tl.load(found_inf) != 0:
        return
    if grad_scale is not None:
        grad_factor *= tl.div_rn(1.0, widen(tl.load(grad_scale)))
    entry = find_entry(table, entries)
    rows, columns = tl.load(entry + ROWS), tl.load(entry + COLUMNS)
    if ALIGNED:
        columns = tl.multiple_of(columns, 16)
    params, grads = pointer_at(entry + PARAM, PARAM_DTYPE, ALIGNED), pointer_at(entry + GRAD, GRAD_DTYPE, ALIGNED)
    firsts = _moment_pointers(entry, 0, QUANTIZED, ALIGNED)
    seconds = _moment_pointers(entry, 1, QUANTIZED, ALIGNED)
    largests = _moment_pointers(entry, 2, QUANTIZED, ALIGNED)
    highs = pointer_at(entry + CORRECTIONS, tl.int8, ALIGNED)
    lows = pointer_at(entry + CORRECTIONS + 1, tl.int8, ALIGNED)

    step = step_count(entry)
    lr = host_lr if device_lr is None else widen(tl.load(device_lr))
    step_size, rsqrt_bias2 = lr / _one_minus_exp(step * log_beta1), tl.rsqrt(_one_minus_exp(step * log_beta2))
    decay = 1 - lr * weight_decay
    tensor_noise = tl.load(entry + NOISE).to(tl.uint32) + step.to(tl.uint32) * _STEP_STRIDE
    row_noise = tl.load(entry + ROW_NOISE).to(tl.uint32)

    start = (tl.program_id(0) - tl.load(entry + FIRST_PROGRAM)) * (HEIGHT * _TILES_PER_PROGRAM)
    end = tl.minimum(start + HEIGHT * _TILES_PER_PROGRAM, tl.load(entry + BLOCKS))
    start, end = start.to(BLOCK_DTYPE), end.to(BLOCK_DTYPE)
    while start < end:
        block = start + tl.arange(0, HEIGHT)[:, None]
        start += HEIGHT
        row, column, mask = locate(block, rows, columns, WIDTH)
        offsets = row * columns + column
        tile = offsets, mask, block, row < rows
        noise = tensor_noise + row.to(tl.uint32) * row_noise + column.to(tl.uint32) * _INDEX_STRIDE
        noise = noise.to(tl.int32, bitcast=True)

        corrections = highs + offsets, lows + offsets
        param = tl.load(params + offsets, mask, other=0.0)
        grad = load_floats(grads + offsets, mask) * grad_factor
        first, second = _load_moment(firsts, tile, 1.0, True), _load_moment(seconds, tile, beta2, False)
        master = load_master(param, corrections, mask, CORRECTION_BYTES) if CORRECTION_BYTES else widen(param)

        if DECOUPLED:
            master *= decay
        else:
            grad = tl.where(weight_decay != 0, grad + master * weight_decay, grad)
        first += (grad - first) * weight1
        second += grad * weight2 * grad
        largest = second
        if AMSGRAD:
            largest = tl.maximum(_load_moment(largests, tile, 1.0, False), second, propagate_nan=tl.PropagateNan.ALL)
        inverse_root = tl.rsqrt(tl.sqrt(largest) * rsqrt_bias2 + eps)  # squaring it takes half as long as dividing
        master -= first * step_size * inverse_root * inverse_root

        param = truncate_to_bf16(master, noise & 0xFFFF) if STOCHASTIC else narrow(master, PARAM_DTYPE)
        tl.store(params + offsets, param, mask)
        if CORRECTION_BYTES:
            store_correction(master, param, noise, corrections, mask, CORRECTION_BYTES)

        # The reference says why overflowed elements are dropped, and why the first moment only rounds toward zero.
        keep = second < INFINITY
        dither = noise.to(tl.float32) * _DITHER_PER_NOISE
        toward_zero = tl.minimum(dither, 0.0) * (tl.abs(grad) < tl.abs(first)).to(tl.float32)
        _store_moment(firsts, tile, first, keep, toward_zero, True)
        _store_moment(seconds, tile, second, keep, dither, False)
        if AMSGRAD:
            _store_moment(largests, tile, largest, keep, dither, False)
