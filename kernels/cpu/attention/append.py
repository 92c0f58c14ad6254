"""Rounding new keys and values into the cache, in one launch. A row is one token of one head."""

import ctypes
from typing import Any

from numba import float32, int8
from torch import Tensor

from ...attention import Int8States, dense_rows
from ..gemm.rows import TASK_ELEMENTS, row_kernel
from ..simd.memory import DTYPE_IDS, load, load_float, store
from ..simd.runtime import inline, job_type, struct, struct_reader
from ..simd.target import LANES
from ..simd.vectors import maximum, minimum, round_even, to_int, where

_FIELDS = (
    *("size", "scale", "dtype_id"),
    *("source", "source_batch_stride", "source_head_stride", "source_stride"),
    *("codes", "batch_stride", "head_stride", "stride"),
)
_AppendJob = job_type("rows", "K", "heads", "tokens", "parts")  # `parts` is the address of the keys' and the values'
_Part = struct(*_FIELDS)
_Parts = _Part * 2
_part_at = struct_reader(_Part)


def append_states(keys: Tensor, values: Tensor, key_cache: Int8States, value_cache: Int8States, start: int) -> None:
    keys, values = dense_rows(keys), dense_rows(values)
    key_cache, value_cache = key_cache.with_dense_rows(), value_cache.with_dense_rows()
    parts = _Parts(_fields(keys, *key_cache, start), _fields(values, *value_cache, start))
    B, heads, tokens, key_size = keys.shape
    rows, K = B * heads * tokens, key_size + values.shape[3]
    if rows * K:
        _kernel(rows * K // TASK_ELEMENTS, rows, K, heads, tokens, ctypes.addressof(parts))


def _fields(states: Tensor, codes: Tensor, scale: Tensor, start: int) -> tuple[int, ...]:
    source, strides = (DTYPE_IDS[states.dtype], states.data_ptr(), *states.stride()[:3]), codes.stride()[:3]
    return states.shape[3], scale.data_ptr(), *source, codes.data_ptr() + start * strides[2], *strides


@inline
def _append_row(job: Any, row: int) -> None:
    batch, head, token = row // job.tokens // job.heads, row // job.tokens % job.heads, row % job.tokens
    for index in range(2):
        part = _part_at(job.parts, index)
        source = batch * part.source_batch_stride + head * part.source_head_stride + token * part.source_stride
        target = batch * part.batch_stride + head * part.head_stride + token * part.stride
        for k in range(0, part.size, LANES):
            count = part.size - k
            scale = load(float32, part.scale, head * part.size + k, count)
            levels = round_even(load_float(part.dtype_id, part.source, source + k, count) / scale)
            levels = where(levels == levels, minimum(maximum(levels, -128), 127), 0.0)
            store(int8, part.codes, target + k, count, to_int(levels))


_kernel = row_kernel("append", _append_row, _AppendJob)
