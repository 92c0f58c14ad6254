"""8-bit optimizer state."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ...kernels.blocks import MIN_SCALE, chunk_slices, code_table, matrix_shape, row_chunks, scale_shape, zero_code
from .. import pickling
from ..base import aten
from ..geometry import ViewGeometry
from ..quantized import QuantizedTensor
from .format import BlockFormat


class OptimState8bit(QuantizedTensor, kind="OptimState8bit", version=2, upgrades={1: dict}):
    """An fp32 tensor stored as one byte an element: `value = qmap[code] × scale`.

    There is a scale for each block of a row, and blocks never cross rows, so any split along dim 0 is exact.
    Infinities and NaNs are stored as zero. Make one with `zeros` or `from_float`.

    Attributes:
        codes: uint8, in the tensor's shape.
        scale: fp32 `[rows, blocks]`, each block's largest magnitude. The tensor is seen as `[dim 0, the rest]`.
    """

    _dtypes = (torch.float32,)
    _format: BlockFormat
    scale: Tensor

    @classmethod
    def zeros(
        cls,
        shape: Sequence[int],
        *,
        signed: bool = True,
        qmap: str = "power",
        block_size: int = 256,
        device: torch.device | str | None = None,
    ) -> Self:
        """Make a tensor of zeros.

        Args:
            shape: Its shape.
            signed: Whether it can hold negative values.
            qmap: The code table: "power", "two_slope" (unsigned only), or "dynamic" for the map of arXiv 2110.02861.
            block_size: How many consecutive elements of a row share a scale. A power of two up to 2,048.
            device: Where to make it. By default, PyTorch's default device.

        Returns:
            An `OptimState8bit`, which reports fp32.
        """
        ops.check_block_format(qmap, signed, block_size)
        codes = torch.full(tuple(shape), zero_code(qmap, signed), dtype=torch.uint8, device=device)
        scale = codes.new_full(scale_shape(shape, block_size), MIN_SCALE, dtype=torch.float32)
        return cls({"codes": codes, "scale": scale}, BlockFormat(qmap, signed, block_size, block_size), torch.float32)

    @classmethod
    def from_float(cls, values: Tensor, *, signed: bool = True, qmap: str = "power", block_size: int = 256) -> Self:
        """Quantize a float tensor, rounding to nearest.

        Args:
            values: The tensor to quantize.
            signed: As in `zeros`.
            qmap: As in `zeros`.
            block_size: As in `zeros`.

        Returns:
            An `OptimState8bit` with the shape and device of `values`.
        """
        state = cls.zeros(values.shape, signed=signed, qmap=qmap, block_size=block_size, device=values.device)
        state.copy_(values.detach())
        return state

    @property
    def qmap(self) -> Tensor:
        """The 256 values that codes stand for."""
        return code_table(self._format.qmap, self.signed, self.device)

    @property
    def signed(self) -> bool:
        """Whether this tensor can hold negative values."""
        return self._format.signed

    @property
    def block_size(self) -> int:
        """How many consecutive elements of a row share a scale."""
        return self._format.block_size

    def _zeros(self, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if dtype not in self._dtypes:
            return torch.zeros(size, dtype=dtype, device=device)
        return self.zeros(size, signed=self.signed, qmap=self._format.qmap, block_size=self.block_size, device=device)

    def _view_at(self, view: ViewGeometry | None) -> Self:
        """A view of whole rows becomes a base tensor of its own, which kernels and checkpoints can take as it is."""
        columns = self._base_matrix[1]
        if view and columns and matrix_shape(view.size)[1] == columns:
            first, rest = divmod(view.offset if view.numel else 0, columns)
            if not rest and (view.is_contiguous or not view.numel):
                rows = slice(first, first + view.numel // columns)
                codes = self.codes.view(self._base_matrix)[rows].view(view.size)
                return self._alias({"codes": codes, "scale": self.scale[rows]}, None)
        if view and view.numel and self.codes.ndim == 1:
            return self._view_of_blocks(view)
        return super()._view_at(view)

    def _view_of_blocks(self, view: ViewGeometry) -> Self:
        """A vector is one row, which may be huge. So its view is based on just the blocks that it touches."""
        blocks, span = view.rows(self._format.span), self._format.span
        codes = self.codes[blocks.start * span : blocks.stop * span]
        view = view._replace(offset=view.offset - blocks.start * span)
        is_whole = view == ViewGeometry.contiguous(codes.shape)
        return self._alias({"codes": codes, "scale": self.scale[:, blocks]}, None if is_whole else view)

    def _dequantize_rows(self, rows: slice) -> Tensor:
        return self._format.dequantize(self.codes.view(self._base_matrix)[rows], self.scale[rows])

    def _chunks(self) -> list[Any]:
        """Split column slices too: torch.distributed.checkpoint loads through them."""
        view, columns = self._geometry, self._base_matrix[1]
        if self.ndim == self.codes.ndim == 1 and view.is_contiguous:  # cut between blocks
            chunks = chunk_slices([view.offset + view.numel])
            return [slice(max(0, chunk.start - view.offset), chunk.stop - view.offset) for chunk in chunks]
        if self.ndim < 2 or view.stride[0] != columns:
            return [...]
        return row_chunks(view.size[0], columns)

    def _compact(self) -> Self:
        if self._view is None:
            return self._map_inner(torch.clone)
        return self._from_elements(*self._elements())

    @property
    def _is_packable(self) -> bool:
        return self.ndim > 0

    def _canonical(self) -> Self:
        if self._view is None and self._format.span == self.block_size:
            return self
        return self.from_float(self, signed=self.signed, qmap=self._format.qmap, block_size=self.block_size)

    def _elements(self) -> tuple[Tensor, Tensor]:
        """Return the code and the scale of each element."""
        view, columns = self._geometry, self._base_matrix[1]
        rows = view.rows(columns)
        scales = self.scale[rows].repeat_interleave(min(self._format.span, columns), dim=1)[:, :columns]
        return view.on(self.codes.view(self._base_matrix)), view.on(scales.contiguous(), rows.start)

    def _from_elements(self, codes: Tensor, scales: Tensor) -> Self:
        """Build a tensor from per-element scales, with the widest span over which they agree."""
        rows, columns = matrix_shape(codes.shape)
        scales = torch.where(codes == zero_code(self._format.qmap, self.signed), 0.0, scales).reshape(rows, columns)
        span = self.block_size
        while True:
            blocks = F.pad(scales, (0, -columns % span)).reshape(rows, math.ceil(columns / span), span)
            scale = blocks.amax(dim=2, keepdim=True)
            if span == 1 or codes.is_meta or ((blocks == scale) | (blocks == 0)).all():
                break
            span //= 2
        inner = {
            "codes": codes.clone(memory_format=torch.contiguous_format),
            "scale": scale[..., 0].clamp(min=MIN_SCALE),
        }
        return type(self)(inner, self._format._replace(span=span), self.dtype)

    @property
    def _stored_version(self) -> int:
        return 2 if self._format.qmap == "two_slope" else 1  # version 2 only added that table

    @classmethod
    def _from_stored_fields(cls, fields: dict[str, Any]) -> Self:
        format, codes = BlockFormat(*(fields[name] for name in BlockFormat._fields)), fields["codes"]
        ops.check_block_format(format.qmap, format.signed, format.block_size)
        ops.check_block_format(format.qmap, format.signed, format.span)
        for name, shape in {"codes": codes.shape, "scale": scale_shape(codes.shape, format.span)}.items():
            pickling.check_tensor(name, fields[name], shape, format.inner[name].dtype, codes.device)
        return cls({name: fields[name].contiguous() for name in format.inner}, format, torch.float32)


@OptimState8bit.implements(aten.cat.default)  # full_tensor joins shards with this
def cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    filled = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors  # cat ignores that one shape
    states = [tensor for tensor in filled if isinstance(tensor, OptimState8bit)]
    if len(states) < len(filled) or len({state._format[:3] for state in states}) > 1:
        return NotImplemented
    first = states[0]
    alike = all(state._view is None and state._format == first._format for state in states)
    if alike and first.ndim > 1 and dim in (0, -first.ndim):
        inner = first._format.inner.join([state._inner for state in states], 0, shared=first._inner)
        return OptimState8bit(inner, first._format, first.dtype)
    codes, scales = zip(*(state._elements() for state in states), strict=True)
    return first._from_elements(torch.cat(codes, dim), torch.cat(scales, dim))


@OptimState8bit.implements(aten.constant_pad_nd.default)  # uneven shards are padded for collectives
def pad(state: OptimState8bit, widths: list[int], value: float = 0) -> Tensor:
    if value != 0:
        return NotImplemented
    if state._view is None and state.ndim > 1 and len(widths) == 2 * state.ndim and not any(widths[:-2]):
        return OptimState8bit(state._format.inner.pad(state._inner, [widths[-2:]]), state._format, state.dtype)
    (codes, scales), zero = state._elements(), zero_code(state._format.qmap, state.signed)
    return state._from_elements(F.pad(codes, widths, value=zero), F.pad(scales, widths))
