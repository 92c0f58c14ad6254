"""The fused Adam step: every tensor of a batch in one launch, and one pass over memory."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

from numba import float32, int64

from ..adam import INDEX_STRIDE, SEED_STRIDE, STEP_STRIDE, THRESHOLD_BITS, AdamOptions, AdamTensors, step_contiguously
from ..blocks import MAX_BLOCK_SIZE, matrix_shape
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
from .simd import Vec, absolute, bits_of, fma, lane_numbers, maximum, splat, sqrt, to_float, where
from .target import LANES

_TASK_ELEMENTS = 1 << 16
_PREFETCH_ELEMENTS = 1024

_Entry = struct(
    *("param", "param_kind", "grad", "grad_kind", "step", "seed", "first_index", "index_stride"),
    *("columns", "blocks_per_row", "blocks", "blocks_per_task", "first_task", "end_task"),
    *("first", "second", "largest", "first_scale", "second_scale", "largest_scale"),
)
_entry_at = struct_reader(_Entry)
_Job = job_type(
    *("entries", "tasks", "block_size", "stochastic_round"),
    doubles=("lr", "beta1", "beta2", "eps", "decay", "l2", "sign"),
)


def adam_step(batch: Sequence[AdamTensors], options: AdamOptions) -> None:
    step_contiguously(_launch, batch, options)


def _launch(batch: Sequence[AdamTensors], options: AdamOptions) -> None:
    entries, tasks, elements = [], 0, 0
    for param, grad, step, moments, scales, seed, first_index, index_stride in batch:
        rows, columns = matrix_shape(param.shape)
        if not rows * columns:
            continue
        elements += rows * columns
        if not scales and index_stride == columns:
            rows, columns = 1, rows * columns  # without scales, nothing marks the end of a row
        blocks_per_row = -(-columns // options.block_size)
        blocks_per_task = _TASK_ELEMENTS // min(columns, options.block_size)
        first_task, tasks = tasks, tasks + -(-rows * blocks_per_row // blocks_per_task)
        state = [0] * 6
        state[: len(moments)] = [moment.data_ptr() for moment in moments]
        state[3 : 3 + len(scales)] = [scale.data_ptr() for scale in scales]
        entries.append(
            (
                *(param.data_ptr(), FLOAT_KINDS[param.dtype], grad.data_ptr(), FLOAT_KINDS[grad.dtype]),
                *(step.data_ptr(), seed, first_index, index_stride),
                *(columns, blocks_per_row, rows * blocks_per_row, blocks_per_task, first_task, tasks, *state),
            )
        )
    table = (_Entry * len(entries))(*entries)
    lr = float(options.lr)
    decay, l2 = (1 - lr * options.weight_decay, 0.0) if options.decoupled_weight_decay else (1.0, options.weight_decay)
    _kernel(quantized=bool(batch[0].scales), amsgrad=len(batch[0].moments) == 3)(
        elements // _TASK_ELEMENTS,
        *(ctypes.addressof(table), tasks, options.block_size, options.stochastic_round),
        *(lr, options.beta1, options.beta2, options.eps, decay, l2, -1.0 if options.maximize else 1.0),
    )


@inline
def _thresholds(noise: Vec) -> Vec:
    return fma(to_float(noise >> (32 - THRESHOLD_BITS)), 2.0**-THRESHOLD_BITS, 2.0 ** -(THRESHOLD_BITS + 1))


@functools.cache
def _kernel(quantized: bool, amsgrad: bool) -> Kernel:
    def adam(job: Any) -> None:
        # A block's new moments wait here, in the L1 cache, until its scales are known.
        firsts, seconds, largests = scratch(MAX_BLOCK_SIZE), scratch(MAX_BLOCK_SIZE), scratch(MAX_BLOCK_SIZE)
        first_thresholds, roots = scratch(MAX_BLOCK_SIZE), scratch(MAX_BLOCK_SIZE)
        l2, decay, eps = float32(job.l2 * job.sign), float32(job.decay), float32(job.eps)
        beta1, gain1 = float32(job.beta1), float32((1 - job.beta1) * job.sign)
        beta2, gain2 = float32(job.beta2), float32(1 - job.beta2)
        cursor = 0
        while True:
            task = claim_task(job)
            if task >= job.tasks:
                return
            while task >= _entry_at(job.entries, cursor).end_task:
                cursor += 1
            entry = _entry_at(job.entries, cursor)
            params, param_kind, grads, grad_kind = entry.param, entry.param_kind, entry.grad, entry.grad_kind
            first_at, second_at, largest_at = entry.first, entry.second, entry.largest
            stochastic = param_kind == BF16 and job.stochastic_round != 0
            step = read(float32, entry.step, 0)
            descent = float32(-job.lr / (1 - job.beta1**step))
            correction = float32(1 / math.sqrt(1 - job.beta2**step))
            tensor_noise = lane_numbers() * INDEX_STRIDE + (entry.seed * SEED_STRIDE + int64(step) * STEP_STRIDE)

            first_block = (task - entry.first_task) * entry.blocks_per_task
            row, column = first_block // entry.blocks_per_row, first_block % entry.blocks_per_row * job.block_size
            for block in range(first_block, min(first_block + entry.blocks_per_task, entry.blocks)):
                start, width = row * entry.columns + column, min(job.block_size, entry.columns - column)
                block_noise = tensor_noise + (entry.first_index + row * entry.index_stride + column) * INDEX_STRIDE
                column += width
                if column == entry.columns:
                    row, column = row + 1, 0
                first_scale = read(float32, entry.first_scale, block) if quantized else float32(1)
                second_scale = read(float32, entry.second_scale, block) if quantized else float32(1)
                largest_scale = read(float32, entry.largest_scale, block) if quantized and amsgrad else float32(1)
                first_peak = second_peak = largest_peak = splat(0)

                noise = block_noise
                for offset in range(0, width, LANES):
                    at, count = start + offset, width - offset
                    ahead = at + _PREFETCH_ELEMENTS
                    prefetch(params + ahead * float_size(param_kind))
                    prefetch(grads + ahead * float_size(grad_kind))
                    if quantized:
                        prefetch(first_at + ahead)
                        prefetch(second_at + ahead)
                        first = load_signed(first_at, at, count, first_scale * beta1)
                        second = load_unsigned(second_at, at, count, second_scale * beta2)
                    else:
                        first = load(float32, first_at, at, count) * beta1
                        second = load(float32, second_at, at, count) * beta2
                    param = load_float(param_kind, params, at, count)
                    grad = load_float(grad_kind, grads, at, count)
                    if l2 != 0:
                        grad = fma(param, l2, grad)

                    first = fma(grad, gain1, first)
                    largest = second = fma(grad * gain2, grad, second)
                    if amsgrad and quantized:
                        largest = maximum(load_unsigned(largest_at, at, count, largest_scale), second)
                    elif amsgrad:
                        largest = maximum(load(float32, largest_at, at, count), second)
                    root = sqrt(largest)
                    param = fma(first / fma(root, correction, eps), descent, param * decay)
                    if stochastic:
                        store_bf16(params, at, count, param, noise & 0xFFFF)
                    else:
                        store_float(param_kind, params, at, count, param)

                    if quantized:
                        faded = absolute(grad) < absolute(first)
                        store(
                            float32,
                            first_thresholds,
                            offset,
                            LANES,
                            where(faded, maximum(_thresholds(noise), 0.5), 0.5),
                        )
                        finite = second < math.inf
                        first, second = where(finite, first, 0), where(finite, second, 0)
                        store(float32, firsts, offset, LANES, first)
                        store(float32, seconds, offset, LANES, second)
                        store(float32, roots, offset, LANES, root)
                        first_peak = maximum(first_peak, bits_of(absolute(first)))
                        second_peak = maximum(second_peak, bits_of(second))
                        if amsgrad:
                            largest = where(finite, largest, 0)
                            store(float32, largests, offset, LANES, largest)
                            largest_peak = maximum(largest_peak, bits_of(largest))
                    else:
                        store(float32, first_at, at, count, first)
                        store(float32, second_at, at, count, second)
                        if amsgrad:
                            store(float32, largest_at, at, count, largest)
                    noise = noise + LANES * INDEX_STRIDE

                if not quantized:
                    continue
                first_scale, second_scale = block_scale(first_peak), block_scale(second_peak)
                largest_scale = block_scale(largest_peak)
                write(float32, entry.first_scale, block, first_scale)
                write(float32, entry.second_scale, block, second_scale)
                if amsgrad:
                    write(float32, entry.largest_scale, block, largest_scale)
                noise = block_noise
                for offset in range(0, width, LANES):
                    at, count = start + offset, width - offset
                    first, second = load(float32, firsts, offset, LANES), load(float32, seconds, offset, LANES)
                    root, thresholds = load(float32, roots, offset, LANES), _thresholds(noise)
                    store_signed(
                        first_at, at, count, first, first_scale, load(float32, first_thresholds, offset, LANES)
                    )
                    if amsgrad:
                        largest = load(float32, largests, offset, LANES)
                        store_unsigned(largest_at, at, count, largest, root, largest_scale, thresholds)
                        root = sqrt(second)
                    store_unsigned(second_at, at, count, second, root, second_scale, thresholds)
                    noise = noise + LANES * INDEX_STRIDE

    return Kernel(adam, _Job, f"_{quantized:d}{amsgrad:d}")
