"""Rounding new keys and values into the cache, in one launch. A row is one token of one head."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..attention import Int8States, dense_rows
from .attention import pointer_to_tokens
from .floats import load_floats, round_to_int
from .runtime import BoundKernel, Pointer, bind, ceil_div, next_power_of_2, on_device

_BLOCK_CODES = 2048  # 16 for each thread


def append_states(keys: Tensor, values: Tensor, key_cache: Int8States, value_cache: Int8States, start: int) -> None:
    keys, values = dense_rows(keys), dense_rows(values)
    caches = key_cache.with_dense_rows(), value_cache.with_dense_rows()
    launch = plan_append_states(keys, values, *caches)
    if launch is not None:
        launch(keys, values, start)


def plan_append_states(
    keys: Tensor, values: Tensor, key_cache: Int8States, value_cache: Int8States
) -> Callable[..., None] | None:
    """Return `launch(keys, values, start)`, which holds the addresses of the caches, or None if it needs a copy."""
    parts = (keys, *key_cache), (values, *value_cache)
    if not all(states.numel() and dense_rows(states) is states and scale.is_contiguous() for states, _, scale in parts):
        return None
    pointers = [(Pointer.to(states), pointer_to_tokens(codes), Pointer.to(scale)) for states, codes, scale in parts]
    strides = tuple((*states.stride()[:3], *codes.stride()[:3]) for states, codes, _ in parts)
    kernel = _bind((*keys.shape, values.shape[3]), keys.device, (*pointers[0], *pointers[1]), strides)
    key_stride, value_stride = key_cache.codes.stride(2), value_cache.codes.stride(2)
    key_codes, key_scale, value_codes, value_scale = map(Tensor.data_ptr, (*key_cache, *value_cache))

    def launch(stream: int, keys: Tensor, values: Tensor, start: int) -> None:
        key_target, value_target = key_codes + start * key_stride, value_codes + start * value_stride
        kernel(stream, keys.data_ptr(), key_target, key_scale, values.data_ptr(), value_target, value_scale)

    return on_device(keys.device, launch)


@functools.lru_cache(maxsize=256)  # layers share their launches
def _bind(sizes: tuple[int, ...], device: torch.device, pointers: tuple[Any, ...], strides: Any) -> BoundKernel:
    B, heads, tokens, key_size, value_size = sizes
    rows, block = B * heads * tokens, next_power_of_2(max(key_size, value_size))
    height = max(1, _BLOCK_CODES // block)
    scalars = rows, tokens, *strides[0], *strides[1], heads, key_size, value_size, block, height
    return bind(_append_kernel, ceil_div(rows, height), device, pointers, *scalars, num_warps=4)


@triton.jit
def _row_starts(tensor: tl.tensor, position: tl.tuple, strides: tl.tuple) -> tl.tensor:
    return (tensor + position[0] * strides[0] + position[1] * strides[1] + position[2] * strides[2])[:, None]


@triton.jit
def _round_rows(
    states: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    head: tl.tensor,
    is_row: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channels = tl.arange(0, BLOCK)[None, :]
    exists = is_row[:, None] & (channels < SIZE)
    steps = tl.load(scale + head[:, None] * SIZE + channels, exists, other=1.0)
    levels = tl.div_rn(load_floats(states + channels, exists), steps)
    levels = tl.where(levels == levels, tl.minimum(tl.maximum(levels, -128.0), 127.0), 0.0)
    tl.store(codes + channels, round_to_int(levels).to(tl.int8), exists)


@triton.jit(do_not_specialize=["rows", "tokens"])
def _append_kernel(
    keys: tl.tensor, key_codes: tl.tensor, key_scale: tl.tensor,
    values: tl.tensor, value_codes: tl.tensor, value_scale: tl.tensor,
    rows: tl.tensor, tokens: tl.tensor,
    key_batch: tl.tensor, key_head: tl.tensor, key_token: tl.tensor,
    key_codes_batch: tl.tensor, key_codes_head: tl.tensor, key_codes_token: tl.tensor,
    value_batch: tl.tensor, value_head: tl.tensor, value_token: tl.tensor,
    value_codes_batch: tl.tensor, value_codes_head: tl.tensor, value_codes_token: tl.tensor,
    HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, BLOCK: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """After `tokens` come the strides of each tensor's first three dimensions."""
    row = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    head = row // tokens % HEADS
    position = (row // tokens // HEADS).to(tl.int64), head.to(tl.int64), (row % tokens).to(tl.int64)
    source = _row_starts(keys, position, (key_batch, key_head, key_token))
    target = _row_starts(key_codes, position, (key_codes_batch, key_codes_head, key_codes_token))
    _round_rows(source, target, key_scale, head, row < rows, KEY_SIZE, BLOCK)
    source = _row_starts(values, position, (value_batch, value_head, value_token))
    target = _row_starts(value_codes, position, (value_codes_batch, value_codes_head, value_codes_token))
    _round_rows(source, target, value_scale, head, row < rows, VALUE_SIZE, BLOCK)
