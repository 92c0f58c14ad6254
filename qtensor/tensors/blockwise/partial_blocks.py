"""Writing to part of a block of 8-bit state.

A checkpoint of another layout arrives in pieces, and a piece can end in the middle of a block. Reading that block,
changing it and quantizing it again would round the first piece twice, once under a scale set by values that are
about to be replaced. So the exact values of a cut block are kept until the rest of it has been written.
"""

import weakref
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ..geometry import ViewGeometry

if TYPE_CHECKING:
    from .state import BlockFormat


class _CutBlocks(NamedTuple):
    places: Tensor  # of the blocks' scales, in their storage
    exact: Tensor  # [blocks, span]
    written: Tensor  # [blocks, span], bool

    def select(self, which: Tensor) -> "_CutBlocks":
        return _CutBlocks(*(field[which] for field in self))


# By the storage of the scales, which all views of a tensor share, and then by span.
_cut: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, _CutBlocks]] = weakref.WeakKeyDictionary()


def write(codes: Tensor, scale: Tensor, format: "BlockFormat", window: ViewGeometry, values: Tensor) -> None:
    """Store `values` in a window of a matrix. Blocks outside the window keep their bits."""
    qmap, signed, _, span = format
    columns = codes.shape[1]
    rows = window.rows(columns)
    codes, scale = codes[rows], scale[rows]
    first_place = int(scale.storage_offset())

    def in_blocks(matrix: Tensor, padding: float = 0) -> Tensor:
        return F.pad(matrix, (0, -columns % span), value=padding).view(-1, span)

    new, in_window = scale.new_zeros(codes.shape), torch.zeros_like(codes, dtype=torch.bool)
    window.on(new, rows.start).copy_(values)
    window.on(in_window, rows.start).fill_(True)
    touched = in_blocks(in_window).any(dim=1)
    current = in_blocks(ops.dequantize_blocks(codes, scale, qmap, signed, span))
    blocks = _CutBlocks(
        torch.arange(scale.numel(), device=scale.device) + first_place, current, in_blocks(in_window, True)
    )

    records = _cut.setdefault(scale.untyped_storage(), {})
    earlier = records.pop(span, blocks.select(torch.zeros_like(touched)))
    revisited = torch.isin(earlier.places, blocks.places[touched])
    resumed = earlier.select(revisited)
    # A record holds only while its block still has the bits that it gave: a step may have come in between.
    stored = ops.dequantize_blocks(*ops.quantize_blocks(resumed.exact, qmap, signed, span), qmap, signed, span)
    resumed = resumed.select((stored == current[resumed.places - first_place]).all(dim=1))
    blocks.exact[resumed.places - first_place] = resumed.exact
    blocks.written[resumed.places - first_place] |= resumed.written
    blocks.exact.copy_(torch.where(in_blocks(in_window), in_blocks(new), blocks.exact))

    padded_codes = in_blocks(codes)
    padded_codes[touched], new_scale = ops.quantize_blocks(blocks.exact[touched], qmap, signed, span)
    codes.copy_(padded_codes.view(len(codes), -1)[:, :columns])
    scale.view(-1)[touched] = new_scale.view(-1)

    still_cut = earlier.select(~revisited), blocks.select(touched & ~blocks.written.all(dim=1))
    if any(len(record.places) for record in still_cut):
        records[span] = _CutBlocks(*(torch.cat(fields) for fields in zip(*still_cut, strict=True)))
