"""The op of attention over an int8 cache, and the launches that a cache repeats while it decodes."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backend import kernel, planner
from ..kernels.attention import MAX_HEAD_SIZE, Int8States, Softmax
from .launch_cache import needed_no_copy
from .library import FLOAT_DTYPES, FP32, INT8, define
from .validation import check_writable, readable, readable_or_none

MASK_DTYPES = (torch.bool, *FLOAT_DTYPES)


@define(
    "int8_attention(Tensor query, Tensor keys, Tensor key_scale, Tensor values, Tensor value_scale, "
    "float scale, float? softcap, Tensor? mask, Tensor? sinks) -> Tensor",
    lambda query, keys, key_scale, values, *_: query.new_empty((*query.shape[:3], values.shape[3])),
)
def int8_attention(query: Tensor, *operands: Any) -> Tensor:
    """Attend with `[batch, heads, queries, head size]` queries. The mask has four dimensions, and may be expanded."""
    return kernel("int8_attention", query.device.type)(*_validate(query, *operands))


def plan_attention(
    query: Tensor, keys: Int8States, values: Int8States, softmax: Softmax, tokens: int
) -> Callable[..., Tensor]:
    """Return attention over about that many tokens of whole buffers: `launch(query, start, stop, mask, sinks)`.

    The mask is validated on every call, since it grows. It must keep its dtype, and need not be expanded.
    """
    (scale, softcap, mask, sinks), device, rows = softmax, query.device, query.shape[:3]
    validated = _validate(query, *keys, *values, scale, softcap, None, sinks)
    run, plan = kernel("int8_attention", device.type), planner("int8_attention", device.type)

    def on_views(query: Tensor, start: int, stop: int, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
        states = (Int8States(codes.narrow(2, start, stop - start), scales) for codes, scales in (keys, values))
        mask = None if mask is None else mask.expand(*rows, stop - start)
        return run(query, *states, Softmax(scale, softcap, mask, sinks))

    def on_copies(query: Tensor, start: int, stop: int, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
        query, _, _, softmax = _validate(query, *keys, *values, scale, softcap, None, sinks)
        return on_views(query, start, stop, mask, softmax.sinks)

    is_in_memory = validated[0] is query and validated[3].sinks is sinks
    launch = ((plan and plan(query, keys, values, softmax, tokens)) or on_views) if is_in_memory else on_copies
    broadcastable = set(itertools.product(*((1, size) for size in rows)))  # expanding takes as long as a launch

    def with_mask(query: Tensor, start: int, stop: int, mask: Tensor, sinks: Tensor | None) -> Tensor:
        shape = mask.shape
        mask = readable("the mask", mask, shape, MASK_DTYPES, device)
        if len(shape) != 4 or shape[3] != stop - start or (shape[0], shape[1], shape[2]) not in broadcastable:
            mask = mask.expand(*rows, stop - start)
        return launch(query, start, stop, mask, sinks)

    return launch if mask is None else with_mask


def plan_append(keys: Tensor, values: Tensor, key_cache: Int8States, value_cache: Int8States) -> Callable[..., None]:
    """Return `launch(keys, values, start)`, which rounds them into whole buffers. They must have room from `start`."""
    device, caches = keys.device, (key_cache, value_cache)
    for name, (codes, scale) in zip(("keys", "values"), caches, strict=True):
        shape = *keys.shape[:2], key_cache.codes.shape[2], scale.shape[1]
        check_writable(f"the cache of {name}", codes, shape, INT8, device)
        readable(f"the scale of the {name}", scale, shape[1::2], FP32, device)
    key_shape, value_shape = ((*keys.shape[:3], scale.shape[1]) for _, scale in caches)
    run, plan = kernel("append_states", device.type), planner("append_states", device.type)

    def validate(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys = readable("the tensor of new keys", keys, key_shape, FLOAT_DTYPES, device)
        return keys, readable("the tensor of new values", values, value_shape, FLOAT_DTYPES, device)

    if not needed_no_copy(validate(keys, values), (keys, values)):  # their values are not yet in memory
        return lambda keys, values, start: run(*validate(keys, values), *caches, start)
    return (plan and plan(keys, values, *caches)) or (lambda keys, values, start: run(keys, values, *caches, start))


def _validate(
    query: Tensor, keys: Tensor, key_scale: Tensor, values: Tensor, *operands: Any
) -> tuple[Tensor, Int8States, Int8States, Softmax]:
    value_scale, scale, softcap, mask, sinks = operands
    if not query.ndim == keys.ndim == values.ndim == 4:
        raise ValueError("Queries, keys and values must be [batch, heads, tokens, head size]. Reshape them.")
    (B, H, L, key_size), (_, kv_heads, T, value_size), device = query.shape, values.shape, query.device
    if not kv_heads or H % kv_heads:
        raise ValueError(f"The {H} heads of the queries must be a multiple of the {kv_heads} heads of the values.")
    if not (0 < key_size <= MAX_HEAD_SIZE and 0 < value_size <= MAX_HEAD_SIZE):
        raise ValueError(f"Head sizes must be from 1 to {MAX_HEAD_SIZE}, not {key_size} and {value_size}.")
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive or None, not {softcap}.")
    return (
        readable("the query", _detached(query), query.shape, FLOAT_DTYPES, device),
        _validate_states("keys", keys, key_scale, (B, kv_heads, T, key_size), device),
        _validate_states("values", values, value_scale, (B, kv_heads, T, value_size), device),
        Softmax(
            scale,
            softcap,
            readable_or_none("the mask", _detached(mask), (B, H, L, T), MASK_DTYPES, device),
            readable_or_none("sinks", _detached(sinks), (H,), FP32, device),
        ),
    )


def _validate_states(
    name: str, codes: Tensor, scale: Tensor, shape: tuple[int, ...], device: torch.device
) -> Int8States:
    scale = readable(f"the scale of the {name}", _detached(scale), shape[1::2], FP32, device)
    return Int8States(readable(f"the cache of {name}", codes, shape, INT8, device), scale)


def _detached(tensor: Any) -> Any:
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor
