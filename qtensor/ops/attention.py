"""The op of attention over an int8 cache."""

from typing import Any

import torch
from torch import Tensor

from ..backend import kernel
from ..kernels.attention import MAX_HEAD_SIZE, Int8States, Softmax
from .library import FLOAT_DTYPES, FP32, INT8, define
from .validation import readable, readable_or_none

MASK_DTYPES = (torch.bool, *FLOAT_DTYPES)


@define(
    "int8_attention(Tensor query, Tensor keys, Tensor key_scale, Tensor values, Tensor value_scale, "
    "float scale, float? softcap, Tensor? mask, Tensor? sinks) -> Tensor",
    lambda query, keys, key_scale, values, *_: query.new_empty((*query.shape[:3], values.shape[3])),
)
def int8_attention(query: Tensor, keys: Tensor, key_scale: Tensor, values: Tensor, *operands: Any) -> Tensor:
    """Attend with `[batch, heads, queries, head size]` queries. The mask has four dimensions, and may be expanded."""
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
    return kernel("int8_attention", device.type)(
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
