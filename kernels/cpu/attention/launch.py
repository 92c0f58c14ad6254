"""Describing attention's operands to its kernel."""

import torch
from torch import Tensor

from ...attention import Int8States, Softmax, dense_rows
from ..simd.memory import DTYPE_IDS, address_of
from .job import BOOL, SPLIT_TOKENS, STATISTICS
from .kernel import MAX_TILE_ROWS, kernel

_PRODUCTS_PER_THREAD = 1 << 16  # the least work that is worth another thread


def int8_attention(query: Tensor, keys: Int8States, values: Int8States, softmax: Softmax) -> Tensor:
    query, keys, values = query.contiguous(), keys.with_dense_rows(), values.with_dense_rows()
    (B, H, L, key_size), (_, kv_heads, T, value_size) = query.shape, values.codes.shape
    mask = None if softmax.mask is None else dense_rows(softmax.mask)
    sinks = None if softmax.sinks is None else softmax.sinks.contiguous()
    splits, output = -(-T // SPLIT_TOKENS), query.new_empty((B, H, L, value_size))
    if not output.numel():
        return output
    partials = query.new_empty((B * H * L, splits, value_size + STATISTICS), dtype=torch.float32)
    mask_fields = (0,) * 5 if mask is None else (mask.data_ptr(), DTYPE_IDS.get(mask.dtype, BOOL), *mask.stride()[:3])
    kernel(_choose_tile_rows(H // kv_heads * L))(
        B * H * L * T * key_size // _PRODUCTS_PER_THREAD,
        *(query.data_ptr(), DTYPE_IDS[query.dtype], output.data_ptr(), partials.data_ptr(), address_of(sinks)),
        *(B, H, L, kv_heads, T, splits),
        *_fields(keys),
        *_fields(values),
        *mask_fields,
        *(softmax.scale, softmax.softcap or 0.0),
    )
    return output


def _fields(states: Int8States) -> tuple[int, ...]:
    return states.codes.data_ptr(), states.scale.data_ptr(), states.codes.shape[3], *states.codes.stride()[:3]


def _choose_tile_rows(group_rows: int) -> int:
    """The smallest tile that needs no more passes over the codes than the largest."""
    tiles = -(-group_rows // MAX_TILE_ROWS)
    return -(-group_rows // tiles)
