"""The backward GEMM of a frozen layer or of experts, which contracts over the N output channels of the stored codes.

The tokens are cut into spans, each of one expert. The threads first quantize the gradient. A task is then one span by
one panel of input channels, or as many as a rotation spans. For each block of output channels, it packs that part of
the weight as the forward pass's microkernels take it, and adds their exact sums to its totals in fp32. A second pass,
over the remainders, skips each tile of tokens in which no product has cancelled.
"""

import functools
from typing import Any

import numpy as np
import torch
from numba import float32, int8, int32, int64, uint8
from torch import Tensor

from ...backward import GRADIENT_BLOCK, MIN_SIGNAL, OUTLIERS, PANEL
from ...groups import group_rows
from ...hadamard import MAX_ROTATION
from ..simd.memory import load, prefetch, read, scratch, store, write
from ..simd.runtime import Kernel, atomic_add, claim_task, inline, job_type
from ..simd.target import LANES
from ..simd.vectors import dot4, dot4_saturating, fma, splat, to_float
from .gradients import (
    COARSE,
    FINE,
    NOISE,
    OFFSET,
    OUTLIER_BYTES,
    RESIDUAL,
    SLOT_BYTES,
    STEP,
    outlier,
    quantize_token,
    slot_at,
    sum_lanes,
)
from .job import HEADER_BYTES, waiter
from .microkernels import BLOCK_N, LINE_BYTES, RegisterTile, host_tile, microkernel, with_tile_registers
from .weights import WEIGHT_FIELDS, addressable, store_chunk, weight_fields

_MIN_SPAN, _MAX_SPAN = 32, 256  # tokens. More would not fit in the cache, and fewer pack the weights more often.
_TASKS_PER_THREAD = 4
_WORK_PER_THREAD = 1 << 19  # multiplications

# A thread's buffer holds the packed weights, the mean of each of their columns, each panel's totals, and which tokens
# are in the current pass.
_PITCH = LANES * GRADIENT_BLOCK + LINE_BYTES  # vectors that lay 4 kB apart would evict one another from the L1 cache
_MEANS = PANEL // LANES * _PITCH
_TOTALS = _MEANS + 4 * PANEL
_IN_PASS = _TOTALS + 4 * MAX_ROTATION * _MAX_SPAN
_BUFFER_BYTES = _IN_PASS + 4 * _MAX_SPAN

_BackwardJob = job_type(
    *WEIGHT_FIELDS,
    *("grad", "M", "spans", "span_count", "buffers", "slots", "outliers"),
    counters=("claimed_parts", "ready_parts", "claimed_buffers"),
)
_SPAN_PARTS = 16  # tasks that share the quantizing of a span

_wait_for_parts = waiter("ready_parts")


def int8_backward(
    grad: Tensor, offsets: Tensor | None, codes: Tensor, scale: Tensor, smoothing: Tensor, rotation: int
) -> Tensor:
    (M, N), K, tile = grad.shape, codes.shape[2], host_tile()
    output = grad.new_empty((M, K))
    threads = max(1, min(M * N * K // _WORK_PER_THREAD, torch.get_num_threads()))
    spans = _cut_spans(offsets, M, -(-K // max(PANEL, rotation)), threads) if N * K else []
    done = spans[-1][2] if spans else 0
    if done < M:
        output[done:].zero_()
    if not spans:
        return output

    grad, weight, table = grad.contiguous(), addressable(codes, scale, smoothing), np.array(spans, np.int64)
    buffers = codes.new_empty(threads * _BUFFER_BYTES)
    slots = codes.new_empty((2 * -(-N // GRADIENT_BLOCK) * M + tile.tokens) * SLOT_BYTES)
    outliers = codes.new_empty(M * OUTLIER_BYTES)
    operands = grad.data_ptr(), M, table.ctypes.data, len(table), *map(Tensor.data_ptr, (buffers, slots, outliers))
    kernel(tile)(threads, *weight_fields(*weight, rotation, output), *operands)
    return output


def _cut_spans(offsets: Tensor | None, M: int, tasks_per_span: int, threads: int) -> list[tuple[int, int, int]]:
    """Return each span's expert, first token and end."""
    wanted = M * tasks_per_span // (threads * _TASKS_PER_THREAD)
    height = max(_MIN_SPAN, min(wanted - wanted % _MIN_SPAN, _MAX_SPAN))
    groups = [(0, slice(0, M))] if offsets is None else group_rows(offsets, M)
    return [
        (expert, first, min(first + height, rows.stop))
        for expert, rows in groups
        for first in range(rows.start, rows.stop, height)
    ]


@inline
def _span(job: Any, index: int) -> tuple[int, int, int]:
    span = job.spans + 24 * index
    return read(int64, span, 0), read(int64, span, 1), read(int64, span, 2)


@inline
def _quantize_gradient(job: Any) -> None:
    parts = job.span_count * _SPAN_PARTS
    part = atomic_add(job, "claimed_parts", 1)
    while part < parts:
        expert, first, end = _span(job, part // _SPAN_PARTS)
        height = -(-(end - first) // _SPAN_PARTS)
        top = first + part % _SPAN_PARTS * height
        for token in range(top, min(top + height, end)):
            quantize_token(job, expert, token)
        atomic_add(job, "ready_parts", 1)
        part = atomic_add(job, "claimed_parts", 1)
    _wait_for_parts(job, parts)


@inline
def _prefetch_rows(weight: int, row_bytes: int, first: int, end: int) -> None:
    for row in range(first, end):
        for offset in range(0, PANEL, LINE_BYTES):
            prefetch(weight + row * row_bytes + offset)


@inline
def _add_to_totals(slot: int, sums: int, means: int, totals: int) -> None:
    """Add `BLOCK_N` of one token's sums over a block."""
    step, residual, offset = read(float32, slot, STEP), read(float32, slot, RESIDUAL), read(int32, slot, OFFSET)
    for k in range(0, BLOCK_N, LANES):
        exact = to_float(load(int32, sums, k, LANES) - offset)
        levels = fma(load(float32, means, k, LANES), residual, exact)
        store(float32, totals, k, LANES, fma(levels, step, load(float32, totals, k, LANES)))


@inline
def _add_outliers(job: Any, token: int, panel: int, width: int, totals: int) -> None:
    for index in range(OUTLIERS):
        channel, value = outlier(job, token, index)
        for k in range(0, width, LANES):
            weights = to_float(load(int8, panel + channel * job.row_stride, k, width - k))
            store(float32, totals, k, LANES, fma(weights, value, load(float32, totals, k, LANES)))


@inline
def _has_cancelled(job: Any, token: int, width: int, totals: int) -> bool:
    squares = splat(0.0)
    for k in range(0, width, LANES):
        values = load(float32, totals, k, LANES)  # zeros past the width
        squares = fma(values, values, squares)
    return sum_lanes(squares) < width * MIN_SIGNAL**2 * read(float32, slot_at(job, COARSE, 0, token), NOISE)


@inline
def _is_any_in_pass(buffer: int, first: int, end: int) -> bool:
    count = 0
    for token in range(first, end):
        count += read(int32, buffer + _IN_PASS, token)
    return count > 0


@inline
def _store_panels(job: Any, span: int, first_k: int, width: int, totals: int) -> None:
    """Join each token's totals over a task's panels, and undo the rotation and the smoothing."""
    (expert, first, end), chunk = _span(job, span), scratch(MAX_ROTATION)
    for token in range(end - first):
        for k in range(0, width, LANES):
            index = (k // PANEL * _MAX_SPAN + token) * PANEL + k % PANEL
            store(float32, chunk, k, LANES, load(float32, totals, index, LANES))
        store_chunk(job, expert, first + token, first_k, width, chunk)


@functools.cache
def kernel(tile: RegisterTile) -> Kernel:
    tile_m, tile_vectors, saturates, _ = tile
    dot, multiply_tile, sums_size = dot4_saturating if saturates else dot4, microkernel(tile), tile_m * BLOCK_N

    @inline
    def pack(weight: int, row_bytes: int, rows: int, width: int, buffer: int) -> None:
        """Join each four rows into dwords of unsigned bytes, and find the columns' means. Missing rows are zeros."""
        sums, padded_width = scratch(PANEL), -(-width // BLOCK_N) * BLOCK_N
        for k in range(0, PANEL, LANES):
            store(int32, sums, k, LANES, splat(-128 * (rows + -rows % 4)))
        for top in range(0, rows, 4):
            for k in range(0, padded_width, LANES):
                dwords = splat(0x8080_8080)
                for i in range(4):
                    count = width - k if top + i < rows else 0
                    dwords = dwords ^ load(uint8, weight + (top + i) * row_bytes, k, count) << 8 * i
                store(int32, buffer + k // LANES * _PITCH, top // 4 * LANES, LANES, dwords)
                store(int32, sums, k, LANES, dot(load(int32, sums, k, LANES), dwords, splat(0x0101_0101)))
        for k in range(0, PANEL, LANES):
            store(float32, buffer + _MEANS, k, LANES, to_float(load(int32, sums, k, LANES)) / rows)

    @inline
    def multiply_block(slots: int, tokens: int, rows: int, k: int, buffer: int, totals: int, top: int) -> None:
        """Add one tile of tokens times `BLOCK_N` packed columns to the totals."""
        sums, slot, length = scratch(sums_size), slots + top * SLOT_BYTES, rows + -rows % 4
        # The first columns bring the next tile's slots into the cache, where the others find them.
        ahead, stride = slot + tile_m * SLOT_BYTES, 0 if k else tile_m * SLOT_BYTES // (GRADIENT_BLOCK // 4)
        for vector in range(0, BLOCK_N // LANES, tile_vectors):
            packed, tile_sums = buffer + (k // LANES + vector) * _PITCH, sums + 4 * LANES * vector
            multiply_tile(slot + HEADER_BYTES, SLOT_BYTES, length, packed, _PITCH, tile_sums, ahead, stride)
        for row in range(min(tile_m, tokens - top)):
            own = totals + 4 * ((top + row) * PANEL + k)
            if read(int32, buffer + _IN_PASS, top + row):
                _add_to_totals(slot + row * SLOT_BYTES, sums + 4 * BLOCK_N * row, buffer + _MEANS + 4 * k, own)

    @inline
    def multiply_blocks(
        job: Any, stage: int, first: int, tokens: int, panel: int, width: int, buffer: int, totals: int
    ) -> None:
        rows_ahead = -(-GRADIENT_BLOCK // (-(-tokens // tile_m) * -(-width // BLOCK_N)))  # for each tile
        for start in range(0, job.N, GRADIENT_BLOCK):
            weight, rows = panel + start * job.row_stride, min(GRADIENT_BLOCK, job.N - start)
            slots, ahead = slot_at(job, stage, start // GRADIENT_BLOCK, first), GRADIENT_BLOCK
            pack(weight, job.row_stride, rows, width, buffer)
            for k in range(0, width, BLOCK_N):
                for top in range(0, tokens, tile_m):
                    if stage == COARSE or _is_any_in_pass(buffer, top, min(top + tile_m, tokens)):
                        _prefetch_rows(weight, job.row_stride, ahead, min(ahead + rows_ahead, job.N - start))
                        ahead += rows_ahead
                        multiply_block(slots, tokens, rows, k, buffer, totals, top)

    @inline
    def multiply_panel(job: Any, span: int, first_k: int, buffer: int, totals: int) -> None:
        expert, first, end = _span(job, span)
        tokens, width = end - first, min(PANEL, job.K - first_k)
        panel = job.codes + expert * job.expert_stride + first_k
        for index in range(0, tokens * PANEL, LANES):
            store(float32, totals, index, LANES, splat(0.0))
        for token in range(tokens):
            _add_outliers(job, first + token, panel, width, totals + 4 * PANEL * token)
        for stage in range(COARSE, FINE + 1):
            for token in range(tokens):
                is_in_pass = stage == COARSE or _has_cancelled(job, first + token, width, totals + 4 * PANEL * token)
                write(int32, buffer + _IN_PASS, token, int32(is_in_pass))
            if _is_any_in_pass(buffer, 0, tokens):
                multiply_blocks(job, stage, first, tokens, panel, width, buffer, totals)

    @inline
    def work(job: Any, buffer: int) -> None:
        task_width = max(PANEL, job.rotation)
        tasks_per_span, task = -(-job.K // task_width), claim_task(job)
        while task < job.span_count * tasks_per_span:
            span, first_k = task // tasks_per_span, task % tasks_per_span * task_width
            width = min(task_width, job.K - first_k)
            for k in range(0, width, PANEL):
                multiply_panel(job, span, first_k + k, buffer, buffer + _TOTALS + 4 * _MAX_SPAN * k)
            _store_panels(job, span, first_k, width, buffer + _TOTALS)
            task = claim_task(job)

    multiply = with_tile_registers(tile, work)

    def backward_gemm(job: Any) -> None:
        _quantize_gradient(job)
        multiply(job, job.buffers + atomic_add(job, "claimed_buffers", 1) * _BUFFER_BYTES)

    return Kernel(backward_gemm, _BackwardJob, f"_{tile}")
