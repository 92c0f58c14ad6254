"""Attention over an int8 cache in two launches, as in flash-decoding.

A row is one query of one head. Each program of the first launch attends to one split of the tokens, with the rows that
share a KV head. The second merges each row's splits. Both matmuls run on tensor cores in fp16, which holds every code
exactly. Queries and weights are scaled to at most 1 before they are rounded to it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..attention import PLANNED_TOKENS, Int8States, Softmax, dense_rows
from .floats import INFINITY, load_floats, narrow
from .runtime import ALIGNMENT, BoundKernel, Pointer, address_of, allocator, bind, ceil_div, next_power_of_2, on_device

_SPLIT_TOKENS = PLANNED_TOKENS  # at 256, 8 KV heads of 4,096 tokens fill an H100
_BLOCK_CODES = 8192
_MIN_DOT = 16  # the least that each dimension of tl.dot may be
_BLOCK_ROWS = tl.constexpr(_MIN_DOT)
_BLOCK_SPLITS = tl.constexpr(16)
_TINY = tl.constexpr(2.0**-100)
_ANY_INT32, _ANY_INT64 = 2**31 - 1, 2**63 - 1  # Triton takes an argument's type from its value


class _AttentionProblem(NamedTuple):
    """All that the two launches are specialized for."""

    sizes: tuple[int, ...]  # batch, heads, queries, key size, KV heads, splits and value size
    scale: float
    softcap: float | None
    device: torch.device
    pointers: tuple[Any, ...]  # the query, the keys and their scale, the values and theirs, the mask and the sinks
    strides: tuple[int, ...]  # of the keys and the values


def int8_attention(query: Tensor, keys: Int8States, values: Int8States, softmax: Softmax) -> Tensor:
    query, keys, values = query.contiguous(), keys.with_dense_rows(), values.with_dense_rows()
    T = keys.codes.shape[2]
    launch = plan_int8_attention(query, keys, values, softmax, T)
    if launch is None:  # no queries, or no tokens
        return query.new_empty((*query.shape[:3], values.codes.shape[3])).zero_()
    return launch(query, 0, T, softmax.mask, softmax.sinks)


def plan_int8_attention(
    query: Tensor, keys: Int8States, values: Int8States, softmax: Softmax, T: int
) -> Callable[..., Tensor] | None:
    """Return `launch(query, start, stop, mask, sinks)` for about `T` tokens. It holds the addresses of the caches.

    The mask's first three sizes may be 1. Return None if the caches need a copy, or if there is no query or no token.
    """
    (B, H, L, key_size), (_, kv_heads, _, value_size) = query.shape, values.codes.shape
    scale, softcap, mask, sinks = softmax
    is_dense = all(dense_rows(each.codes) is each.codes and each.scale.is_contiguous() for each in (keys, values))
    if not (is_dense and B * H * L * T):
        return None
    pointers = (
        Pointer(query.dtype, not query.is_contiguous() or query.data_ptr() % ALIGNMENT == 0),
        *(pointer for each in (keys, values) for pointer in (pointer_to_tokens(each.codes), Pointer.to(each.scale))),
        None if mask is None else Pointer(torch.uint8 if mask.dtype == torch.bool else mask.dtype, aligned=False),
        None if sinks is None else Pointer(torch.float32, aligned=False),
    )
    splits, strides = ceil_div(T, _SPLIT_TOKENS), (*keys.codes.stride()[:3], *values.codes.stride()[:3])
    sizes, softcap = (B, H, L, key_size, kv_heads, splits, value_size), None if softcap is None else float(softcap)
    attend, merge = _bind(_AttentionProblem(sizes, float(scale), softcap, query.device, pointers, strides))
    key_codes, key_scale, value_codes, value_scale = map(Tensor.data_ptr, (*keys, *values))
    key_stride, value_stride = strides[2], strides[5]

    # The workspace has each split's sums, and then its two statistics.
    statistics_offset = ALIGNMENT * ceil_div(4 * B * H * L * splits * value_size, ALIGNMENT)
    new_workspace = allocator((statistics_offset + 8 * B * H * L * splits,), torch.int8, query.device)
    new_output = allocator((B, H, L, value_size), query.dtype, query.device)

    def launches(stream: int, query: Tensor, start: int, stop: int, mask: Any, sinks: Any) -> Tensor:
        query, workspace, output = query.contiguous(), new_workspace(), new_output()
        mask, sinks = None if mask is None else dense_rows(mask), None if sinks is None else sinks.contiguous()
        mask_fields = (0, 0, 0, 0) if mask is None else _describe_mask(mask)
        keys, values, sums = key_codes + start * key_stride, value_codes + start * value_stride, workspace.data_ptr()
        statistics = sums + statistics_offset
        attend(stream, query.data_ptr(), keys, key_scale, values, sums, statistics, stop - start, *mask_fields)
        merge(stream, sums, statistics, value_scale, address_of(sinks), output.data_ptr())
        return output

    return on_device(query.device, launches)


def _describe_mask(mask: Tensor) -> tuple[int, int, int, int]:
    """Return its address, and the strides that broadcast its first three dimensions."""
    (B, H, L, _), (batch, head, query, _) = mask.shape, mask.stride()
    return mask.data_ptr(), batch if B > 1 else 0, head if H > 1 else 0, query if L > 1 else 0


def pointer_to_tokens(codes: Tensor) -> Pointer:
    """Describe a cache's codes, from whichever token they start."""
    return Pointer(torch.int8, codes.data_ptr() % ALIGNMENT == codes.stride(2) % ALIGNMENT == 0)


@functools.lru_cache(maxsize=256)  # layers share their launches
def _bind(problem: _AttentionProblem) -> tuple[BoundKernel, BoundKernel]:
    (B, H, L, key_size, kv_heads, splits, value_size), scale, softcap, device, pointers, strides = problem
    query, keys, key_scale, values, value_scale, mask, sinks = pointers
    key_block, value_block = (max(_MIN_DOT, next_power_of_2(size)) for size in (key_size, value_size))
    floats, group, widest = Pointer(torch.float32), H // kv_heads, max(key_block, value_block)
    attend = bind(
        _split_kernel,
        B * kv_heads * ceil_div(group * L, _MIN_DOT) * splits,
        device,
        (query, keys, key_scale, values, floats, floats, _ANY_INT32, mask, _ANY_INT64, _ANY_INT64, _ANY_INT64),
        *(scale, softcap, L, *strides),
        *(kv_heads, group, key_size, key_block, value_size, value_block),
        *(_SPLIT_TOKENS, min(64, _BLOCK_CODES // widest)),
        num_warps=4 if widest <= 128 else 8,
        num_stages=2,
    )
    pointers = floats, floats, value_scale, sinks, Pointer(query.dtype)
    return attend, bind(_merge_kernel, B * H * L, device, pointers, L, splits, H, group, value_size, value_block)


@triton.jit
def _weight(logits: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.exp(logits - tl.where(peak > -INFINITY, peak, 0.0))  # the peak is −inf if every token is masked


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)


@triton.jit
def _load_codes(
    codes: tl.tensor, tokens: tl.tensor, stride: tl.tensor, T: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    channels = tl.arange(0, BLOCK)[None, :]
    exists = (tokens[:, None] < T) & (channels < SIZE)
    return tl.load(codes + tokens[:, None].to(tl.int64) * stride + channels, exists, other=0).to(tl.float16)


@triton.jit
def _load_mask(pointers: tl.tensor, exists: tl.tensor) -> tl.tensor:
    if pointers.dtype.element_ty == tl.uint8:
        return tl.where(tl.load(pointers, exists, other=0) != 0, 0.0, -INFINITY)
    else:
        return load_floats(pointers, exists)


@triton.jit(do_not_specialize=["L", "T", "mask_batch_stride", "mask_head_stride", "mask_query_stride"])
def _split_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    key_scale: tl.tensor,
    values: tl.tensor,
    sums_out: tl.tensor,
    statistics: tl.tensor,
    T: tl.tensor,
    mask: tl.tensor,
    mask_batch_stride: tl.tensor,
    mask_head_stride: tl.tensor,
    mask_query_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    L: tl.tensor,
    key_batch_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_stride: tl.tensor,
    value_batch_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    SPLIT_TOKENS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    program, splits, tiles = tl.program_id(0), tl.cdiv(T, SPLIT_TOKENS), tl.cdiv(GROUP * L, _BLOCK_ROWS)
    split, group = program // tiles % splits, (program // tiles // splits).to(tl.int64)
    batch, kv_head = group // KV_HEADS, group % KV_HEADS
    in_group = program % tiles * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS)
    rows, is_row = group * GROUP * L + in_group, in_group < GROUP * L
    keys += batch * key_batch_stride + kv_head * key_head_stride
    values += batch * value_batch_stride + kv_head * value_head_stride
    if mask is not None:
        mask += batch * mask_batch_stride + (kv_head * GROUP + in_group // L) * mask_head_stride
        mask += (in_group % L).to(tl.int64) * mask_query_stride

    channels = tl.arange(0, KEY_BLOCK)[None, :]
    queries = load_floats(query + rows[:, None] * KEY_SIZE + channels, is_row[:, None] & (channels < KEY_SIZE))
    queries *= tl.load(key_scale + kv_head * KEY_SIZE + channels, channels < KEY_SIZE, other=0.0)
    absmax = tl.maximum(tl.max(tl.abs(queries), axis=1), _TINY)[:, None]
    queries = (queries / absmax).to(tl.float16)

    peak, total = tl.full((_BLOCK_ROWS,), -INFINITY, tl.float32), tl.zeros((_BLOCK_ROWS,), tl.float32)
    sums = tl.zeros((_BLOCK_ROWS, VALUE_BLOCK), tl.float32)
    for start in range(0, SPLIT_TOKENS, BLOCK_TOKENS):
        tokens = split * SPLIT_TOKENS + start + tl.arange(0, BLOCK_TOKENS)
        logits = tl.dot(queries, _load_codes(keys, tokens, key_stride, T, KEY_SIZE, KEY_BLOCK).T) * (absmax * scale)
        if softcap is not None:
            logits = _tanh(logits / softcap) * softcap
        if mask is not None:
            logits += _load_mask(mask[:, None] + tokens[None, :], is_row[:, None] & (tokens[None, :] < T))
        logits = tl.where(tokens[None, :] < T, logits, -INFINITY)
        new_peak = tl.maximum(peak, tl.max(logits, axis=1))
        weights, decay = _weight(logits, new_peak[:, None]), _weight(peak, new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, axis=1)
        codes = _load_codes(values, tokens, value_stride, T, VALUE_SIZE, VALUE_BLOCK)
        sums = tl.dot(weights.to(tl.float16), codes, sums * decay[:, None])

    partials, outputs = rows * splits + split, tl.arange(0, VALUE_BLOCK)[None, :]
    tl.store(sums_out + partials[:, None] * VALUE_SIZE + outputs, sums, is_row[:, None] & (outputs < VALUE_SIZE))
    tl.store(statistics + 2 * partials, peak, is_row)
    tl.store(statistics + 2 * partials + 1, total, is_row)


@triton.jit(do_not_specialize=["L", "splits"])
def _merge_kernel(
    split_sums: tl.tensor,
    statistics: tl.tensor,
    value_scale: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    L: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    head = row // L % HEADS
    peak = tl.full((), -INFINITY, tl.float32) if sinks is None else tl.load(sinks + head)
    total, sums, start = _weight(peak, peak), tl.zeros((BLOCK,), tl.float32), splits * 0
    while start < splits:
        split = start + tl.arange(0, _BLOCK_SPLITS)
        partials, exists = row * splits + split, split < splits
        peaks = tl.load(statistics + 2 * partials, exists, other=-INFINITY)
        new_peak = tl.maximum(peak, tl.max(peaks))
        weights, decay = _weight(peaks, new_peak), _weight(peak, new_peak)
        total = total * decay + tl.sum(weights * tl.load(statistics + 2 * partials + 1, exists, other=0.0))
        pointers = split_sums + partials[:, None] * SIZE + channels[None, :]
        parts = tl.load(pointers, exists[:, None] & (channels[None, :] < SIZE), other=0.0)
        peak, sums = new_peak, sums * decay + tl.sum(parts * weights[:, None], axis=0)
        start += _BLOCK_SPLITS
    sums *= tl.load(value_scale + head // GROUP * SIZE + channels, channels < SIZE) / tl.where(total == 0, 1.0, total)
    tl.store(output + row * SIZE + channels, narrow(sums, output.dtype.element_ty), channels < SIZE)
