"""Input channels that begin or end inside a rotation block, as a tensor-parallel shard's may.

Each value depends on all the codes of its block. So such a weight also holds its margins: the codes that complete its
first and its last block, side by side in one tensor. The channels are the last dimension of every tensor here.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Cut(NamedTuple):
    before: int  # the channels of the first block that lie before the weight's own
    after: int  # and those of the last block that lie after them
    padding: int  # the weight's last channels that are zero, and belong to no block

    @property
    def margin_width(self) -> int:
        return self.before + self.after

    def add_margins(self, codes: Tensor, margins: Tensor) -> Tensor:
        """Return the codes of whole blocks."""
        own = codes[..., : codes.shape[-1] - self.padding]
        return torch.cat([margins[..., : self.before], own, margins[..., self.before :]], dim=-1)

    def widen(self, values: Tensor) -> Tensor:
        """Place values for the weight's own channels in whole blocks, with zeros in the margins."""
        return F.pad(values[..., : values.shape[-1] - self.padding], (self.before, self.after))

    def narrow(self, values: Tensor) -> Tensor:
        """Return the weight's own channels, of values for whole blocks."""
        return F.pad(values[..., self.before : values.shape[-1] - self.after], (0, self.padding))

    def margins_of_part(self, codes: Tensor, margins: Tensor, channels: slice, part: "Cut") -> Tensor:
        """Return the margins of some of the weight's channels, whose own cut is `part`."""
        start, stop = channels.start, channels.stop - part.padding
        own = codes[..., : codes.shape[-1] - self.padding]
        left = torch.cat([margins[..., : self.before], own[..., max(start - part.before, 0) : start]], dim=-1)
        right = torch.cat([own[..., stop : stop + part.after], margins[..., self.before :]], dim=-1)
        return torch.cat([left[..., left.shape[-1] - part.before :], right[..., : part.after]], dim=-1)


# A cut at an unknown place, as versions 1 and 2 store it. The weight has no margins, and so no values until it is
# joined to the other shards, in order.
UNPLACED = Cut(0, 0, 0)
