"""The op of attention over an int8 cache, and the launches that a cache repeats while it decodes.

Those take any range of tokens of the codes that they were planned for, so only the codes' owner may keep them.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backend import kernel, planner
from ..kernels.attention import MAX_HEAD_SIZE, Int8States, Softmax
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


def plan_attention(query: Tensor, *operands: Any) -> Callable[..., Tensor]:
    """Take what the op takes, and return a function of such a query, the codes, the mask and the sinks.

    The mask is validated on every call, since it grows. It must keep its dtype, and need not be expanded.
    """
    validated, keys, values, (scale, softcap, mask, _) = arguments = _validate(query, *operands)
    device, rows, key_scale, value_scale = query.device, query.shape[:3], keys.scale, values.scale
    run, plan = kernel("int8_attention", device.type), planner("int8_attention", device.type)

    def unplanned(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
        states = Int8States(keys, key_scale), Int8States(values, value_scale)
        return run(query, *states, Softmax(scale, softcap, mask, sinks))

    def with_copies(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
        return int8_attention(query, keys, key_scale, values, value_scale, scale, softcap, mask, sinks)

    is_in_memory = validated is query and arguments[3].sinks is operands[-1]
    launch = ((plan and plan(*arguments)) or unplanned) if is_in_memory else with_copies

    def with_mask(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None) -> Tensor:
        mask = readable("the mask", mask, mask.shape, MASK_DTYPES, device).expand(*rows, keys.shape[2])
        return launch(query, keys, values, mask, sinks)

    return launch if mask is None else with_mask


def plan_append(keys: Tensor, values: Tensor, key_cache: Int8States, value_cache: Int8States) -> Callable[..., None]:
    """Return a function of such keys and values and of both codes, which rounds them into the codes' last tokens."""
    device, key_scale, value_scale = keys.device, key_cache.scale, value_cache.scale
    for name, (codes, scale) in {"keys": key_cache, "values": value_cache}.items():
        shape = *keys.shape[:2], max(key_cache.codes.shape[2], keys.shape[2]), scale.shape[1]
        check_writable(f"the cache of {name}", codes, shape, INT8, device)
        readable(f"the scale of the {name}", scale, shape[1::2], FP32, device)
    key_shape, value_shape = ((*keys.shape[:3], scale.shape[1]) for scale in (key_scale, value_scale))
    run, plan = kernel("append_states", device.type), planner("append_states", device.type)

    def validate(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys = readable("the tensor of new keys", keys, key_shape, FLOAT_DTYPES, device)
        return keys, readable("the tensor of new values", values, value_shape, FLOAT_DTYPES, device)

    def unplanned(keys: Tensor, values: Tensor, key_codes: Tensor, value_codes: Tensor) -> None:
        run(keys, values, Int8States(key_codes, key_scale), Int8States(value_codes, value_scale))

    if not all(map(operator.is_, validate(keys, values), (keys, values))):  # their values are not yet in memory
        return lambda keys, values, *codes: unplanned(*validate(keys, values), *codes)
    return (plan and plan(keys, values, key_cache, value_cache)) or unplanned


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
