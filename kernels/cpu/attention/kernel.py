"""The two matmuls of attention. Codes become floats in registers, and serve a tile of rows there."""

import functools
from typing import Any

from numba import float32, int8

from ...attention import MAX_HEAD_SIZE
from ..gemm.job import waiter
from ..simd.memory import load, load_columns, load_float, prefetch, read, scratch, store
from ..simd.runtime import Kernel, atomic_add, claim_task, inline
from ..simd.target import AVX512, LANES
from ..simd.vectors import bits_of, fma, from_bits, registers, splat, to_float
from .job import SPLIT_TOKENS, AttentionJob, partial_at
from .softmax import merge_splits, weigh_split

MAX_TILE_ROWS = 4

_VALUE_VECTORS = 4 if AVX512 else 1  # for each row of a tile, so that the sums fit in the registers
_TOP_BYTE = 2.0**24  # a key's code is converted where it stands in the top byte of its lane
_SQUARE_DWORDS = LANES * LANES // 4
_PREFETCH_TOKENS = 64
_LINE_BYTES = 64

_wait_for_splits = waiter("finished")


@inline
def _load_query(job: Any, row: int, kv_head: int, query: int) -> None:
    """Fold the keys' scales into a query, and pad it with zeros to whole vectors."""
    size = job.key_size
    for channel in range(0, size, LANES):
        values = load_float(job.dtype_id, job.query, row * size + channel, size - channel)
        scale = load(float32, job.key_scale, kv_head * size + channel, size - channel)
        store(float32, query, channel, LANES, values * scale * (job.scale / _TOP_BYTE))


@inline
def _prefetch_tokens(start: int, stride: int) -> None:
    for offset in range(0, LANES * min(stride, MAX_HEAD_SIZE), _LINE_BYTES):
        prefetch(start + offset)


def _scorer(tile_rows: int) -> Any:
    chains = 2 * tile_rows  # two sums for each row hide the latency of an FMA

    def score(job: Any, queries: int, keys: int, tokens: int, scores: int) -> None:
        """Compute a tile's dot products with up to `LANES` keys, which are transposed to put a token in each lane."""
        size, stride, sums, square = job.key_size, job.key_stride, registers(chains), scratch(_SQUARE_DWORDS)
        for chain in range(chains):
            sums[chain] = splat(0)
        for channel in range(0, size, LANES):
            source, row_bytes = keys + channel, stride
            if tokens < LANES or channel + LANES > size:
                source, row_bytes = square, LANES
                for token in range(LANES):
                    codes = load(int8, keys, min(token, tokens - 1) * stride + channel, size - channel)
                    store(int8, square, token * LANES, LANES, codes)
            columns = load_columns(source, row_bytes)
            for dword in range(4):
                for byte in range(4):
                    key = to_float((columns[dword] << 24 - 8 * byte) & 0xFF00_0000)
                    for row in range(tile_rows):
                        query = read(float32, queries, row * MAX_HEAD_SIZE + channel + 4 * dword + byte)
                        chain = 2 * row + byte % 2
                        sums[chain] = bits_of(fma(key, query, from_bits(sums[chain])))
        for row in range(tile_rows):
            store(float32, scores, row * SPLIT_TOKENS, LANES, from_bits(sums[2 * row]) + from_bits(sums[2 * row + 1]))

    return inline(score)


def _summer(tile_rows: int, vectors: int) -> Any:
    tile_size = tile_rows * vectors

    def sum_values(job: Any, weights: int, values: int, tokens: int, count: int, output: int) -> None:
        """Compute a tile's weighted sums of some vectors of channels. `count` channels of each vector exist."""
        stride, sums = job.value_stride, registers(tile_size)
        for i in range(tile_size):
            sums[i] = splat(0)
        for token in range(tokens):
            for vector in range(vectors):
                value = to_float(load(int8, values, token * stride + vector * LANES, count))
                for row in range(tile_rows):
                    i, weight = row * vectors + vector, read(float32, weights, row * SPLIT_TOKENS + token)
                    sums[i] = bits_of(fma(value, weight, from_bits(sums[i])))
        for i in range(tile_size):
            store(float32, output, i // vectors * MAX_HEAD_SIZE + i % vectors * LANES, LANES, from_bits(sums[i]))

    return inline(sum_values)


@functools.cache
def kernel(tile_rows: int) -> Kernel:
    score, sum_wide, sum_narrow = _scorer(tile_rows), _summer(tile_rows, _VALUE_VECTORS), _summer(tile_rows, 1)
    head_floats, split_floats, wide = tile_rows * MAX_HEAD_SIZE, tile_rows * SPLIT_TOKENS, _VALUE_VECTORS * LANES

    @inline
    def attend_to_split(job: Any, group: int, first_row: int, rows: int, split: int) -> None:
        """`group` counts the KV heads of the whole batch. A tile with too few rows repeats its last."""
        batch, kv_head, first_token = group // job.kv_heads, group % job.kv_heads, split * SPLIT_TOKENS
        keys = job.keys + batch * job.key_batch_stride + kv_head * job.key_head_stride + first_token * job.key_stride
        values = job.values + batch * job.value_batch_stride + kv_head * job.value_head_stride
        values += first_token * job.value_stride
        tokens, size = min(SPLIT_TOKENS, job.T - first_token), job.value_size
        queries, scores, sums = scratch(head_floats), scratch(split_floats), scratch(head_floats)

        for row in range(tile_rows):
            _load_query(job, first_row + min(row, rows - 1), kv_head, queries + 4 * row * MAX_HEAD_SIZE)
        for token in range(0, tokens, LANES):
            _prefetch_tokens(keys + (token + _PREFETCH_TOKENS) * job.key_stride, job.key_stride)
            _prefetch_tokens(values + token * job.value_stride, job.value_stride)
            score(job, queries, keys + token * job.key_stride, tokens - token, scores + 4 * token)
        for row in range(rows):
            partial = partial_at(job, first_row + row, split)
            weigh_split(job, first_row + row, first_token, tokens, scores + 4 * row * SPLIT_TOKENS, partial)
        for channel in range(0, size - wide + 1, wide):
            sum_wide(job, scores, values + channel, tokens, LANES, sums + 4 * channel)
        for channel in range(size - size % wide, size, LANES):
            sum_narrow(job, scores, values + channel, tokens, size - channel, sums + 4 * channel)
        for row in range(rows):
            for channel in range(0, size, LANES):
                part = load(float32, sums, row * MAX_HEAD_SIZE + channel, LANES)
                store(float32, partial_at(job, first_row + row, split), channel, size - channel, part)

    def attention(job: Any) -> None:
        group_rows = job.H // job.kv_heads * job.L
        tiles = -(-group_rows // tile_rows)
        tasks, task = job.B * job.kv_heads * job.splits * tiles, claim_task(job)
        while task < tasks:
            group, split, top = task // tiles // job.splits, task // tiles % job.splits, task % tiles * tile_rows
            attend_to_split(job, group, group * group_rows + top, min(tile_rows, group_rows - top), split)
            atomic_add(job, "finished", 1)
            task = claim_task(job)
        _wait_for_splits(job, tasks)
        group = atomic_add(job, "claimed_groups", 1)
        while group < job.B * job.kv_heads:
            for row in range(group * group_rows, (group + 1) * group_rows):
                merge_splits(job, row)
            group = atomic_add(job, "claimed_groups", 1)

    return Kernel(attention, AttentionJob, f"_{tile_rows}")
