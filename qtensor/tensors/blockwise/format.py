"""How an OptimState8bit encodes its values."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import ops
from ...kernels.blocks import MIN_SCALE, zero_code
from ..inner import InnerSpec, InnerSpecs


class BlockFormat(NamedTuple):
    qmap: str
    signed: bool
    block_size: int
    # The elements that share a scale. It is below block_size only in a copy that cuts across blocks, such as a
    # clone of some columns: finer scales keep those values exact, where requantizing would move them.
    span: int

    @property
    def inner(self) -> InnerSpecs:
        """Blocks never cross a row, so both tensors follow dim 0."""
        codes = InnerSpec(torch.uint8, axes=(0,), padding=zero_code(self.qmap, self.signed))
        return InnerSpecs(codes=codes, scale=InnerSpec(torch.float32, axes=(0,), padding=MIN_SCALE))

    def base_shape(self, codes: Tensor) -> torch.Size:
        return codes.shape

    def quantize(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        return ops.quantize_blocks(matrix, self.qmap, self.signed, self.span)

    def dequantize(self, codes: Tensor, scale: Tensor) -> Tensor:
        return ops.dequantize_blocks(codes, scale, self.qmap, self.signed, self.span)
