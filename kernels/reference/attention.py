"""Rounding keys and values into an int8 cache, and attention of a few queries over it."""

import torch
from torch import Tensor

from ..attention import Int8States, Softmax


def quantize_states(states: Tensor, scale: Tensor) -> Tensor:
    """The codes of `[batch, KV heads, tokens, head size]` keys or values. A NaN gets the code 0."""
    return (states.detach() / scale.unsqueeze(1)).round_().nan_to_num_(0.0).clamp_(-128, 127).to(torch.int8)


def append_states(keys: Tensor, values: Tensor, key_cache: Int8States, value_cache: Int8States, start: int) -> None:
    """Write the codes of new keys and values to the caches, whose rows must be dense, from the token `start`."""
    for states, (codes, scale) in ((keys, key_cache), (values, value_cache)):
        codes[:, :, start : start + states.shape[2]] = quantize_states(states, scale)


def int8_attention(query: Tensor, keys: Int8States, values: Int8States, softmax: Softmax) -> Tensor:
    """Attend in fp32. Consecutive heads of `query`, which is `[batch, heads, queries, head size]`, share a KV head.

    A query whose tokens are all masked gets zeros, as in `scaled_dot_product_attention`.
    """
    (B, H, L, D), (_, kv_heads, T, _), (scale, softcap, mask, sinks) = query.shape, keys.codes.shape, softmax
    with torch.autocast(query.device.type, enabled=False):
        grouped = query.float().reshape(B, kv_heads, H // kv_heads * L, D) * keys.scale[:, None]
        logits = (grouped @ keys.codes.float().mT).view(B, H, L, T) * scale
        if softcap is not None:
            logits = softcap * (logits / softcap).tanh()
        if mask is not None:
            logits = logits + (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask)
        if sinks is not None:
            logits = torch.cat([logits, sinks[:, None, None].expand(B, H, L, 1)], dim=-1)
        weights = logits.softmax(dim=-1).masked_fill(logits.isneginf().all(dim=-1, keepdim=True), 0)[..., :T]
        output = (weights.reshape(*grouped.shape[:3], T) @ values.codes.float()) * values.scale[:, None]
    return output.view(B, H, L, values.codes.shape[-1]).to(query.dtype)
