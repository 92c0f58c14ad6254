"""The fused Adam step: all tensors of a kind in one launch, and one pass over memory."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import float32, int64

from ..adam import (
    DITHER_PER_NOISE,
    INDEX_STRIDE,
    SEED_STRIDE,
    STEP_STRIDE,
    AdamOptions,
    AdamTensors,
    Launch,
    step_contiguously,
)
from ..blocks import MAX_BLOCK_SIZE, matrix_shape
from .master_weights import load_master, store_master
from .memory import (
    BF16,
    FLOAT_KINDS,
    float_size,
    load,
    load_float,
    prefetch,
    read,
    scratch,
    store,
    store_bf16,
    store_float,
    write,
)
from .power_codes import block_scale, load_signed, load_unsigned, store_signed, store_unsigned
from .runtime import Kernel, claim_task, inline, job_type, struct, struct_reader
from .simd import Vec, absolute, bits_of, fma, lane_numbers, maximum, minimum, splat, sqrt, to_float, where
from .target import LANES

_TASK_ELEMENTS = 1 << 16
_PREFETCH_ELEMENTS = 1024

_Entry = struct(
    *("param", "grad", "step", "seed", "first_index", "index_stride"),
    *("columns", "blocks_per_row", "blocks", "blocks_per_task", "first_task", "end_task"),
    *("first", "second", "largest", "first_scale", "second_scale", "largest_scale", "high", "low"),
)
_entry_at = struct_reader(_Entry)
_Job = job_type(
    *("entries", "tasks", "block_size", "stochastic_round"),
    doubles=("lr", "beta1", "beta2", "eps", "decay", "l2", "sign"),
)


def adam_step(batch: Sequence[AdamTensors], options: AdamOptions) -> None:
    step_contiguously(plan_adam_step, batch, options)


def plan_adam_step(batch: Sequence[AdamTensors], options: AdamOptions) -> Launch:
    kinds = defaultdict(list)
    for index, tensors in enumerate(batch):
        formats = bool(tensors.scales), len(tensors.moments) == 3, bool(tensors.corrections)
        if tensors.param.numel():
            kinds[FLOAT_KINDS[tensors.param.dtype], FLOAT_KINDS[tensors.grad.dtype], *formats].append(index)
    plans = [
        (kind, np.array(indices), *_table([batch[index] for index in indices], options.block_size))
        for kind, indices in kinds.items()
    ]

    def launch(grads: np.ndarray, options: AdamOptions) -> None:
        lr, rate = float(options.lr), options.weight_decay
        decay, l2 = (1 - lr * rate, 0.0) if options.decoupled_weight_decay else (1.0, rate)
        for kind, indices, table, tasks, elements in plans:
            table["grad"] = grads[indices]
            _kernel(*kind, l2 != 0)(
                elements // _TASK_ELEMENTS,
                *(table.ctypes.data, tasks, options.block_size, options.stochastic_round),
                *(lr, options.beta1, options.beta2, options.eps, decay, l2, -1.0 if options.maximize else 1.0),
            )

    return launch


def _table(batch: Sequence[AdamTensors], block_size: int) -> tuple[np.ndarray, int, int]:
    """An entry for each tensor, and the numbers of tasks and of elements in them."""
    entries, tasks, elements = [], 0, 0
    for param, _, step, moments, scales, corrections, seed, first_index, index_stride in batch:
        rows, columns = matrix_shape(param.shape)
        elements += rows * columns
        if not scales and index_stride == columns:
            rows, columns = 1, rows * columns  # without scales, nothing marks the end of a row
        blocks_per_row = -(-columns // block_size)
        blocks_per_task = _TASK_ELEMENTS // min(columns, block_size)
        first_task, tasks = tasks, tasks + -(-rows * blocks_per_row // blocks_per_task)
        state = [0] * 8
        for start, tensors in ((0, moments), (3, scales), (6, corrections)):
            for slot, tensor in enumerate(tensors, start):
                state[slot] = tensor.data_ptr()
        entries.append(
            (
                *(param.data_ptr(), 0, step.data_ptr(), seed, first_index, index_stride),
                *(columns, blocks_per_row, rows * blocks_per_row, blocks_per_task, first_task, tasks, *state),
            )
        )
    return np.array(entries, dtype=np.dtype(_Entry)), tasks, elements


@inline
def _dither(noise: Vec) -> Vec:
    return to_float(noise) * DITHER_PER_NOISE


@inline
def _scale_without_overflows(moments: int, seconds: int, width: int) -> float:
    peak = splat(0)
    for offset in range(0, width, LANES):
        finite = load(float32, seconds, offset, LANES) < math.inf
        peak = maximum(peak, bits_of(where(finite, absolute(load(float32, moments, offset, LANES)), 0)))
    return block_scale(peak)


@functools.cache
def _kernel(param_kind: int, grad_kind: int, quantized: bool, amsgrad: bool, corrected: bool, coupled: bool) -> Kernel:
    """The arguments are compiled in: as run-time branches they slow the step by a sixth."""

    def adam(job: Any) -> None:
        # A block's new moments wait here, in the L1 cache, until its scales are known.
        firsts, seconds, largests = scratch(MAX_BLOCK_SIZE), scratch(MAX_BLOCK_SIZE), scratch(MAX_BLOCK_SIZE)
        dithers, first_dithers = scratch(MAX_BLOCK_SIZE), scratch(MAX_BLOCK_SIZE)
        l2, decay, eps = float32(job.l2 * job.sign), float32(job.decay), float32(job.eps)
        beta1, gain1 = float32(job.beta1), float32((1 - job.beta1) * job.sign)
        beta2, gain2 = float32(job.beta2), float32(1 - job.beta2)
        stochastic = param_kind == BF16 and job.stochastic_round != 0
        cursor = 0
        while True:
            task = claim_task(job)
            if task >= job.tasks:
                return
            while task >= _entry_at(job.entries, cursor).end_task:
                cursor += 1
            entry = _entry_at(job.entries, cursor)
            params, grads, high, low = entry.param, entry.grad, entry.high, entry.low
            first_at, second_at, largest_at = entry.first, entry.second, entry.largest
            step = read(float32, entry.step, 0)
            descent = float32(-job.lr / (1 - job.beta1**step))
            unbias = float32(1 / math.sqrt(1 - job.beta2**step))
            tensor_noise = lane_numbers() * INDEX_STRIDE + (entry.seed * SEED_STRIDE + int64(step) * STEP_STRIDE)

            first_block = (task - entry.first_task) * entry.blocks_per_task
            row, column = first_block // entry.blocks_per_row, first_block % entry.blocks_per_row * job.block_size
            for block in range(first_block, min(first_block + entry.blocks_per_task, entry.blocks)):
                start, width = row * entry.columns + column, min(job.block_size, entry.columns - column)
                block_noise = tensor_noise + (entry.first_index + row * entry.index_stride + column) * INDEX_STRIDE
                column += width
                if column == entry.columns:
                    row, column = row + 1, 0

                # First the moments.
                first_scale = read(float32, entry.first_scale, block) if quantized else float32(1)
                second_scale = read(float32, entry.second_scale, block) if quantized else float32(1)
                largest_scale = read(float32, entry.largest_scale, block) if quantized and amsgrad else float32(1)
                first_peak = second_peak = largest_peak = splat(0)
                noise = block_noise
                for offset in range(0, width, LANES):
                    at, count = start + offset, width - offset
                    prefetch(grads + (at + _PREFETCH_ELEMENTS) * float_size(grad_kind))
                    if quantized:
                        prefetch(first_at + at + _PREFETCH_ELEMENTS)
                        prefetch(second_at + at + _PREFETCH_ELEMENTS)
                        first = load_signed(first_at, at, count, first_scale * beta1)
                        second = load_unsigned(second_at, at, count, second_scale * beta2)
                    else:
                        first = load(float32, first_at, at, count) * beta1
                        second = load(float32, second_at, at, count) * beta2
                    grad = load_float(grad_kind, grads, at, count)
                    if coupled and corrected:
                        grad = fma(load_master(param_kind, params, high, low, at, count), l2, grad)
                    elif coupled:
                        grad = fma(load_float(param_kind, params, at, count), l2, grad)
                    first, second = fma(grad, gain1, first), fma(grad * gain2, grad, second)
                    store(float32, firsts, offset, LANES, first)
                    store(float32, seconds, offset, LANES, second)
                    if amsgrad:
                        if quantized:
                            largest = maximum(load_unsigned(largest_at, at, count, largest_scale), second)
                        else:
                            largest = maximum(load(float32, largest_at, at, count), second)
                        store(float32, largests, offset, LANES, largest)
                        largest_peak = maximum(largest_peak, bits_of(largest))
                    if quantized:
                        faded, dither = absolute(grad) < absolute(first), _dither(noise)
                        store(float32, dithers, offset, LANES, dither)
                        store(float32, first_dithers, offset, LANES, where(faded, minimum(dither, 0), 0))
                        first_peak = maximum(first_peak, bits_of(absolute(first)))
                        second_peak = maximum(second_peak, bits_of(second))
                        noise = noise + LANES * INDEX_STRIDE

                # Then their scales.
                first_scale, second_scale = block_scale(first_peak), block_scale(second_peak)
                largest_scale = block_scale(largest_peak)
                overflowed = quantized and not (first_scale < math.inf and second_scale < math.inf)
                if overflowed:
                    first_scale = _scale_without_overflows(firsts, seconds, width)
                    second_scale = _scale_without_overflows(seconds, seconds, width)
                    largest_scale = _scale_without_overflows(largests, seconds, width) if amsgrad else largest_scale
                if quantized:
                    write(float32, entry.first_scale, block, first_scale)
                    write(float32, entry.second_scale, block, second_scale)
                    if amsgrad:
                        write(float32, entry.largest_scale, block, largest_scale)

                # Last the parameter and the codes.
                noise = block_noise
                for offset in range(0, width, LANES):
                    at, count = start + offset, width - offset
                    prefetch(params + (at + _PREFETCH_ELEMENTS) * float_size(param_kind))
                    first, second = load(float32, firsts, offset, LANES), load(float32, seconds, offset, LANES)
                    largest = load(float32, largests, offset, LANES) if amsgrad else second
                    root = sqrt(largest)
                    direction = first / fma(root, unbias, eps)
                    if corrected:
                        param = fma(direction, descent, load_master(param_kind, params, high, low, at, count) * decay)
                        store_master(param_kind, params, high, low, at, count, param, noise)
                    else:
                        param = fma(direction, descent, load_float(param_kind, params, at, count) * decay)
                        if stochastic:
                            store_bf16(params, at, count, param, noise & 0xFFFF)
                        else:
                            store_float(param_kind, params, at, count, param)
                    if quantized:
                        if overflowed:
                            finite = second < math.inf
                            first, second, root = (
                                where(finite, first, 0),
                                where(finite, second, 0),
                                where(finite, root, 0),
                            )
                        first_dither = load(float32, first_dithers, offset, LANES)
                        store_signed(first_at, at, count, first, first_scale, first_dither)
                        dither = load(float32, dithers, offset, LANES)
                        if amsgrad:
                            store_unsigned(largest_at, at, count, root, largest_scale, dither)
                            root = sqrt(second)
                        store_unsigned(second_at, at, count, root, second_scale, dither)
                    else:
                        store(float32, first_at, at, count, first)
                        store(float32, second_at, at, count, second)
                        if amsgrad:
                            store(float32, largest_at, at, count, largest)
                    noise = noise + LANES * INDEX_STRIDE

    return Kernel(adam, _Job, f"_{param_kind}{grad_kind}{quantized:d}{amsgrad:d}{corrected:d}{coupled:d}")
