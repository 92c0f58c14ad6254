"""Copying values into an OptimState8bit.

A checkpoint that was sharded differently arrives in chunks, and a chunk can end in the middle of a block. Reading that
block, changing it and requantizing it would round the first chunk twice, once under a scale set by values that are
about to be replaced. So the exact values of a partly written block are kept until the rest of it has been written.
"""

import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ..base import as_dense
from ..quantized import write
from .state import OptimState8bit


class _PartialBlocks(NamedTuple):
    indices: Tensor  # of the blocks' scales, in their storage
    exact: Tensor  # [blocks, span]
    written: Tensor  # [blocks, span], bool

    def select(self, mask: Tensor) -> "_PartialBlocks":
        return _PartialBlocks(*(field[mask] for field in self))


# By the storage of the scales, which all views of a tensor share, and then by span.
_pending: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, _PartialBlocks]] = weakref.WeakKeyDictionary()


@write.register
def write_state(state: OptimState8bit, source: Tensor) -> None:
    if isinstance(source, OptimState8bit) and state._view is source._view is None and source._format == state._format:
        state.codes.copy_(source.codes)
        state.scale.copy_(source.scale)
        return
    chunks = state._chunks()
    if not state.signed and any(_as_float(source[rows]).lt(0).any() for rows in chunks):
        raise ValueError("An unsigned OptimState8bit cannot hold negative values. Make it with signed=True.")
    for rows in chunks:
        part: Any = state[rows]
        if part._view is None:
            codes, scale = state._format.quantize(_as_float(source[rows]).reshape(part._base_matrix))
            part.codes.copy_(codes.view(part.shape))
            part.scale.copy_(scale)
        else:
            _write_view(part, _as_float(source[rows]))


def _write_view(state: OptimState8bit, values: Tensor) -> None:
    """Store `values` in a view that may cut blocks. Blocks outside the view keep their bits."""
    format, view, columns = state._format, state._geometry, state._base_matrix[1]
    rows = view.rows(columns)
    codes, scale = state.codes.view(state._base_matrix)[rows], state.scale[rows]
    first = int(scale.storage_offset())

    def in_blocks(matrix: Tensor, padding: float = 0) -> Tensor:
        return F.pad(matrix, (0, -columns % format.span), value=padding).view(-1, format.span)

    new, in_view = scale.new_zeros(codes.shape), torch.zeros_like(codes, dtype=torch.bool)
    view.on(new, rows.start).copy_(values)
    view.on(in_view, rows.start).fill_(True)
    touched, current = in_blocks(in_view).any(dim=1), in_blocks(format.dequantize(codes, scale))
    blocks = _PartialBlocks(torch.arange(scale.numel(), device=scale.device) + first, current, in_blocks(in_view, True))

    records = _pending.setdefault(scale.untyped_storage(), {})
    earlier = records.pop(format.span, blocks.select(torch.zeros_like(touched)))
    revisited = torch.isin(earlier.indices, blocks.indices[touched])
    resumed = earlier.select(revisited)
    # A record is valid only while its block still has the bits that it gave: a step may have come in between.
    stored = format.dequantize(*format.quantize(resumed.exact))
    resumed = resumed.select((stored == current[resumed.indices - first]).all(dim=1))
    blocks.exact[resumed.indices - first] = resumed.exact
    blocks.written[resumed.indices - first] |= resumed.written
    blocks.exact.copy_(torch.where(in_blocks(in_view), in_blocks(new), blocks.exact))

    padded_codes = in_blocks(codes)
    padded_codes[touched], new_scale = format.quantize(blocks.exact[touched])
    codes.copy_(padded_codes.view(len(codes), -1)[:, :columns])
    scale.view(-1)[touched] = new_scale.view(-1)

    unfinished = earlier.select(~revisited), blocks.select(touched & ~blocks.written.all(dim=1))
    if any(len(record.indices) for record in unfinished):
        records[format.span] = _PartialBlocks(*(torch.cat(fields) for fields in zip(*unfinished, strict=True)))


def _as_float(tensor: Tensor) -> Tensor:
    values = as_dense(tensor)
    return values if values.dtype in ops.FLOAT_DTYPES else values.float()
