"""8-bit optimizer state."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ...kernels.blocks import MIN_SCALE, code_table, matrix_shape, row_chunks, scale_shape, zero_code
from .. import pickling
from ..base import aten
from ..geometry import ViewGeometry
from ..quantized import QuantizedTensor
from . import partial_blocks


class BlockFormat(NamedTuple):
    qmap: str
    signed: bool
    block_size: int
    # The elements that share a scale. It is below block_size only in a copy that cuts across blocks, such as a
    # clone of some columns: finer scales keep those values exact, where quantizing again would move them.
    span: int


class OptimState8bit(QuantizedTensor):
    """An fp32 tensor stored as one byte an element: `value = qmap[code] × scale`.

    There is a scale for each block of a row, and blocks never cross rows, so any split along dim 0 is exact.
    Infinities and NaNs are stored as zero. Make one with `zeros` or `from_float`.
    """

    _kind = "OptimState8bit"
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
        ops.check_block_format(qmap, block_size)
        codes = torch.full(tuple(shape), zero_code(qmap, signed), dtype=torch.uint8, device=device)
        scale = codes.new_full(scale_shape(shape, block_size), MIN_SCALE, dtype=torch.float32)
        return cls({"codes": codes, "scale": scale}, BlockFormat(qmap, signed, block_size, block_size), torch.float32)

    @classmethod
    def from_float(cls, values: Tensor, *, signed: bool = True, qmap: str = "power", block_size: int = 256) -> Self:
        """Round `values` to nearest. `qmap` is "power", or "dynamic" for the map of arXiv 2110.02861."""
        state = cls.zeros(values.shape, signed=signed, qmap=qmap, block_size=block_size, device=values.device)
        state.copy_(values.detach())
        return state

    @property
    def qmap(self) -> Tensor:
        """The 256 values that codes stand for."""
        return code_table(self._format.qmap, self.signed, self.device)

    @property
    def signed(self) -> bool:
        return self._format.signed

    @property
    def block_size(self) -> int:
        return self._format.block_size

    @staticmethod
    def _base_shape(codes: Tensor, format: BlockFormat) -> Sequence[int]:
        return codes.shape

    def _can_report(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float32

    def _zeros(self, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if not self._can_report(dtype):
            return torch.zeros(size, dtype=dtype, device=device)
        return self.zeros(size, signed=self.signed, qmap=self._format.qmap, block_size=self.block_size, device=device)

    def _view_at(self, window: ViewGeometry | None) -> Self:
        """Whole rows become a root of their own, which kernels and checkpoints can take as it is."""
        columns = self._base_matrix[1]
        if window and columns and matrix_shape(window.size)[1] == columns:
            first, rest = divmod(window.offset if window.numel else 0, columns)
            if not rest and (window.is_contiguous or not window.numel):
                rows = slice(first, first + window.numel // columns)
                codes = self.codes.view(self._base_matrix)[rows].view(window.size)
                return self._alias({"codes": codes, "scale": self.scale[rows]}, None)
        return super()._view_at(window)

    def _dequantize_rows(self, rows: slice) -> Tensor:
        qmap, signed, _, span = self._format
        return ops.dequantize_blocks(self.codes.view(self._base_matrix)[rows], self.scale[rows], qmap, signed, span)

    def _write(self, source: Tensor) -> None:
        qmap, signed, _, span = self._format
        whole = self._view is None
        if whole and isinstance(source, OptimState8bit) and source._view is None and source._format == self._format:
            self.codes.copy_(source.codes)
            self.scale.copy_(source.scale)
            return
        slabs = self._slabs()
        if not signed and any(_as_float(source[rows]).lt(0).any() for rows in slabs):
            raise ValueError("An unsigned OptimState8bit cannot hold negative values. Make it with signed=True.")
        for rows in slabs:
            part, values = self[rows], _as_float(source[rows])
            assert isinstance(part, OptimState8bit)
            if part._view is None:
                codes, scale = ops.quantize_blocks(values.reshape(part._base_matrix), qmap, signed, span)
                part.codes.copy_(codes.view(part.shape))
                part.scale.copy_(scale)
            else:
                partial_blocks.write(part.codes.view(part._base_matrix), part.scale, self._format, part._view, values)

    def _slabs(self) -> list[Any]:
        """Column slices are cut up too: torch.distributed.checkpoint loads through them."""
        window, columns = self._geometry, self._base_matrix[1]
        if self.ndim < 2 or window.stride[0] != columns:
            return [...]
        return row_chunks(window.size[0], columns)

    def _compact(self) -> Self:
        if self._view is None:
            return self._map_inner(torch.clone)
        return self._from_elements(*self._elements())

    @property
    def _can_travel(self) -> bool:
        return self.ndim > 0

    def _regular(self) -> Self:
        if self._view is None and self._format.span == self.block_size:
            return self
        return self.from_float(self, signed=self.signed, qmap=self._format.qmap, block_size=self.block_size)

    def _elements(self) -> tuple[Tensor, Tensor]:
        """The code and the scale of each element."""
        window, columns = self._geometry, self._base_matrix[1]
        rows = window.rows(columns)
        scales = self.scale[rows].repeat_interleave(min(self._format.span, columns), dim=1)[:, :columns]
        return window.on(self.codes.view(self._base_matrix)), window.on(scales.contiguous(), rows.start)

    def _from_elements(self, codes: Tensor, scales: Tensor) -> Self:
        """With the widest span over which the scales agree."""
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

    def _stored_fields(self) -> dict[str, Any]:
        return self._inner | self._format._asdict()

    @classmethod
    def _from_stored_fields(cls, fields: dict[str, Any]) -> Self:
        format, codes = BlockFormat(*(fields[name] for name in BlockFormat._fields)), fields["codes"]
        ops.check_block_format(format.qmap, format.block_size)
        ops.check_block_format(format.qmap, format.span)
        pickling.check_tensor("codes", codes, codes.shape, torch.uint8, codes.device)
        pickling.check_tensor(
            "scale", fields["scale"], scale_shape(codes.shape, format.span), torch.float32, codes.device
        )
        return cls({"codes": codes.contiguous(), "scale": fields["scale"].contiguous()}, format, torch.float32)


pickling.KINDS[OptimState8bit._kind] = OptimState8bit


def _as_float(tensor: Tensor) -> Tensor:
    values = tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor
    return values if values.dtype in ops.FLOAT_DTYPES else values.float()


@OptimState8bit.implements(aten.cat.default)  # full_tensor joins shards with this
def cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    filled = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors  # cat ignores that one shape
    states = [tensor for tensor in filled if isinstance(tensor, OptimState8bit)]
    if len(states) < len(filled) or len({state._format[:3] for state in states}) > 1:
        return NotImplemented
    first = states[0]
    alike = all(state._view is None and state._format == first._format for state in states)
    if alike and first.ndim > 1 and dim in (0, -first.ndim):
        inner = {name: torch.cat([state._inner[name] for state in states]) for name in first._inner_names}
        return OptimState8bit(inner, first._format, first.dtype)
    codes, scales = zip(*(state._elements() for state in states), strict=True)
    return first._from_elements(torch.cat(codes, dim), torch.cat(scales, dim))


@OptimState8bit.implements(aten.constant_pad_nd.default)  # uneven shards are padded for collectives
def pad(state: OptimState8bit, widths: list[int], value: float = 0) -> Tensor:
    if value != 0:
        return NotImplemented
    zero = zero_code(state._format.qmap, state.signed)
    if state._view is None and state.ndim > 1 and len(widths) == 2 * state.ndim and not any(widths[:-2]):
        scale = F.pad(state.scale, (0, 0, *widths[-2:]), value=MIN_SCALE)
        return OptimState8bit(
            {"codes": F.pad(state.codes, widths, value=zero), "scale": scale}, state._format, state.dtype
        )
    codes, scales = state._elements()
    return state._from_elements(F.pad(codes, widths, value=zero), F.pad(scales, widths))
