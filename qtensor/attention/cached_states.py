"""The keys and values that the int8 cache hands to attention, which stay int8 if a kernel can read them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat, ops
from ..kernels.attention import MAX_HEAD_SIZE, PLANNED_TOKENS, Softmax
from ..ops.attention import MASK_DTYPES, plan_attention
from ..ops.launch_cache import is_traced
from .code_buffers import KEYS, VALUES, Span

_MAX_GROUP_ROWS = 64  # queries for each KV head. More of them repay dequantizing for a float kernel.
_MAX_FUSED_HEAD_SIZE = 256
_METADATA = {Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device"))}


class CachedStates(Tensor):
    """A layer's keys or values, `[batch, KV heads, tokens, head size]`, for the length of one attention call.

    `scaled_dot_product_attention` reads the codes when it decodes. Anything else dequantizes them, once, and from then
    on this stands for that plain tensor. So a model that does something unforeseen to them still gets the right result.
    """

    span: Span
    part: int  # KEYS or VALUES
    _dtype: torch.dtype  # which is read without `__torch_function__`
    _dense: Tensor | None = None

    @staticmethod
    def __new__(cls: Any, span: Span, part: int, dtype: torch.dtype) -> Any:
        buffers, start, stop = span
        shape = *buffers.rows, stop - start, buffers.head_sizes[part]
        states = _compat.make_wrapper_subclass(cls, shape, dtype=dtype, device=buffers.tensors[0].device)
        states.span, states.part, states._dtype = span, part, dtype
        return states

    def dense(self) -> Tensor:
        if self._dense is None:
            self._dense = dequantize(self.span.view(self.part), self.span.buffers.states[self.part].scale, self._dtype)
        return self._dense

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            return _sdpa(*args, **kwargs)
        if function in _METADATA and args[0]._dense is None:
            with _compat.no_torch_function():
                return function(*args, **kwargs)
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _compat.tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return op(*args, **kwargs)


def dequantize(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes * scale[:, None]).to(dtype)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Return grouped-query attention computed from the codes, or None if the call needs float keys and values."""
    if not (type(key) is CachedStates and type(value) is CachedStates and key._dense is value._dense is None):
        return None
    if is_traced() or key.span is not value.span or key.part != KEYS or value.part != VALUES:
        return None
    dtypes = key._dtype, value._dtype
    if _compat.is_autocast_enabled() and torch.is_autocast_enabled(query.device.type):
        query = query.to(torch.get_autocast_dtype(query.device.type))
        dtypes = query.dtype, query.dtype
    (buffers, start, stop), sinks = key.span, None if sinks is None else sinks.float()
    mask_kind = None if mask is None else (type(mask), mask.dtype, mask.requires_grad)
    settings = scale, softcap, dtypes, mask_kind, (start - stop) // PLANNED_TOKENS
    passed = (query,) if sinks is None else (query, sinks)
    launch = buffers.launches.get("attend", settings, buffers.tensors, passed)
    if launch is None:
        if dtypes != (query.dtype, query.dtype) or not _can_read_codes(query, key.span, mask, sinks):
            return None
        softmax = Softmax(query.shape[3] ** -0.5 if scale is None else scale, softcap, mask, sinks)
        launch = plan_attention(query, *buffers.states, softmax, stop - start)
        buffers.launches.put("attend", settings, buffers.tensors, passed, launch)
    return launch(query, start, stop, mask, sinks)


def _can_read_codes(query: Tensor, span: Span, mask: Tensor | None, sinks: Tensor | None) -> bool:
    for tensor in (query, mask, sinks):
        needs_grad = isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled()
        if tensor is not None and (type(tensor) not in ops.PLAIN_TYPES or needs_grad):
            return False
    if _compat.is_forward_ad_active() or query.ndim != 4 or query.is_meta:
        return False
    (B, H, L, _), (batch, kv_heads) = query.shape, span.buffers.rows
    if batch != B or H % kv_heads or _MAX_GROUP_ROWS * kv_heads < H * L or max(span.buffers.head_sizes) > MAX_HEAD_SIZE:
        return False
    return query.dtype in ops.FLOAT_DTYPES and (mask is None or mask.dtype in MASK_DTYPES)


def _sdpa(
    query: Tensor,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **unknown: Any,
) -> Tensor:
    if not (unknown or dropout_p or is_causal) and (enable_gqa or query.shape[1:2] == key.shape[1:2]):
        output = attend(query, key, value, attn_mask, scale)
        if output is not None:
            return output
    operands: Any = query, key, value, attn_mask
    query, key, value, attn_mask = (each.dense() if isinstance(each, CachedStates) else each for each in operands)
    # For these, a GPU has no fused kernel with grouped queries, and would hold all the weights at once.
    is_unfused = attn_mask is not None or not key.shape[-1] == value.shape[-1] <= _MAX_FUSED_HEAD_SIZE
    if enable_gqa and is_unfused:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], dim=-3) for each in (key, value))
        enable_gqa = False
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa, **unknown
    )
