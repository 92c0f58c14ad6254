"""FSDP2's all-gather of an Int8Weight: the codes in place, and its other tensors and format as bytes beside them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backend
from ..tensors import packing
from ..tensors.int8.float_writes import make_whole
from ..tensors.int8.format import IN, WeightFormat, quantize_rows
from ..tensors.int8.weight import Int8Weight
from .dtensor import local
from .wire import from_wire, read_format, to_wire


class _Gather(NamedTuple):
    size: torch.Size  # of the whole weight
    dim: int
    world_size: int
    own: dict[str, Tensor]  # this rank's tensors, but for the codes. With several ranks, only their shapes and dtypes.

    @property
    def shard_length(self) -> int:
        return -(-self.size[self.dim] // self.world_size)

    @property
    def filled_ranks(self) -> int:
        """How many ranks have more than padding. The others read nothing from a checkpoint, so they are stale."""
        return -(-self.size[self.dim] // self.shard_length)


def pre_all_gather(shard: Int8Weight, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any) -> Any:
    dim = next((dim for dim in range(shard.ndim) if shard.shape[dim] != size[dim]), 0)
    gather = _Gather(size, dim, mesh.size(), {})
    weight = shard._canonical()
    splits_inputs = _splits_inputs(weight, gather)
    if splits_inputs and weight.margins is not None and weight._format.rotated_width != size[dim]:
        weight = _on_its_own(weight)  # its neighbours' codes do not complete its blocks
    # FSDP2 sizes its buffers once, so a tensor-parallel shard's margins are sent even after a load has dropped them.
    with_margins = gather.world_size == 1 or (shard._shared.was_cut and not splits_inputs)
    missing = gather.shard_length - shard.shape[dim]  # FSDP2 pads only dim 0
    padded: Any = F.pad(weight, (0, 0) * (shard.ndim - 1) + (0, missing)) if missing else weight
    tensors = to_wire(padded, with_margins=with_margins)
    codes = tensors.pop("codes")
    codes = (codes if _keeps_layout(weight, gather) else codes.permute(weight._format.axes)).contiguous()
    codes = codes.view(padded.shape)
    if gather.world_size == 1:  # FSDP2 then gathers nothing, and copies only the first input
        return (codes,), gather._replace(own=tensors)
    packed = packing.pack(tensors.values()).view(torch.int8)
    gather = gather._replace(own={name: tensor.to("meta") for name, tensor in tensors.items()})
    if dim == 0 and size[0] % gather.world_size == 0:
        return (codes, packed), gather
    # With other shards, FSDP2 insists that every input has the padded weight's shape.
    return (codes, *F.pad(packed, (0, -len(packed) % codes.numel())).view(-1, *codes.shape)), gather


def post_all_gather(
    shard: Int8Weight, gathered: Sequence[Tensor], gather: _Gather, dtype: torch.dtype, *, out: Any = None
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    old: Any = None if out is None else local(out)
    shape = list(gather.size)
    shape[gather.dim] = gather.shard_length * gather.world_size
    codes, *packed = (part.view(shape) if index == 0 or gather.dim else part for index, part in enumerate(gathered))
    codes = codes[: gather.size[0]]
    layout = shard._format
    codes = codes.view(layout.permute(codes.shape)) if _keeps_layout(shard, gather) else codes.permute(layout.axes)

    by_rank = _unpack(packed, gather)
    tensors = {"codes": codes} | _join(by_rank, layout, gather)
    if _splits_inputs(shard, gather):
        format = _fit_columns(shard, tensors, by_rank, gather)
    elif old is None or old._format != layout or not shard.numel():  # only then, since reading it synchronizes
        format = _common_format(by_rank, layout)
    else:
        format = layout
    weight = from_wire(tensors, shard, format)
    if old is None:
        return Int8Weight(weight._inner, weight._format, dtype), ()
    for name in weight._own_names[1:]:
        getattr(old, name).data.copy_(getattr(weight, name))
    old._shared.format, old._shared.margins = weight._format, weight.margins
    backend.forget(old._inner.values())
    return None


def _splits_inputs(shard: Int8Weight, gather: _Gather) -> bool:
    return gather.world_size > 1 and shard._format.axes[gather.dim] == IN


def _keeps_layout(shard: Int8Weight, gather: _Gather) -> bool:
    """FSDP2 joins tensors of the weight's own shape. Experts lie along its dim 0 however each is laid out."""
    return shard._format.grouped and gather.dim == 0


def _on_its_own(weight: Int8Weight) -> Int8Weight:
    """Return the weight, rotated from its own first channel."""
    copy: Any = weight.clone()
    make_whole(copy, tuple(slice(0, size) for size in copy.codes.shape))
    return copy


def _unpack(packed: list[Tensor], gather: _Gather) -> dict[str, Tensor]:
    """Return each tensor of the ranks that are not empty, stacked along a new first dimension."""
    if gather.world_size == 1:
        return {name: tensor[None].clone() for name, tensor in gather.own.items()}
    parts = [part.unflatten(gather.dim, (gather.world_size, -1)).movedim(gather.dim, 0).flatten(1) for part in packed]
    return packing.unpack(torch.cat(parts, dim=1)[: gather.filled_ranks].view(torch.uint8), gather.own)


def _join(by_rank: dict[str, Tensor], layout: WeightFormat, gather: _Gather) -> dict[str, Tensor]:
    """Return the whole weight's tensors. What is not sharded comes from rank 0."""
    axis, joined = layout.axes[gather.dim], {}
    for name, stacked in by_rank.items():
        if name in layout.inner and axis in layout.inner[name].axes:
            dim = layout.inner[name].axes.index(axis)
            padded = stacked.movedim(0, dim).flatten(dim, dim + 1)
            joined[name] = padded.narrow(dim, 0, gather.size[gather.dim]).contiguous()
        else:
            joined[name] = stacked[0].clone()
    return joined


def _formats(by_rank: dict[str, Tensor], layout: WeightFormat) -> list[WeightFormat]:
    formats = [read_format(numbers, layout) for numbers in by_rank["format"].tolist()]
    rotations = sorted({format.rotation for format in formats})
    if len(rotations) > 1:
        raise ValueError(
            f"The shards of an Int8Weight have the rotations {rotations}. Load the same checkpoint on every rank."
        )
    return formats


def _common_format(by_rank: dict[str, Tensor], layout: WeightFormat) -> WeightFormat:
    first, *others = _formats(by_rank, layout)
    if any(format.cut != first.cut for format in others):
        raise ValueError("Floats were written to some shards of a rotated Int8Weight. Write to it on every rank.")
    return first


def _fit_columns(
    shard: Int8Weight, tensors: dict[str, Tensor], by_rank: dict[str, Tensor], gather: _Gather
) -> WeightFormat:
    """Return the format of joined column shards. If floats were written to them, first round them to common scales."""
    formats, width = _formats(by_rank, shard._format), gather.size[gather.dim]
    whole = formats[0].as_whole(width)
    scales = by_rank["scale"]
    if all(format.rotated_width == whole.rotated_width for format in formats) and (scales == scales[0]).all():
        return whole
    codes, smoothing = tensors["codes"], tensors["smoothing"]
    columns = zip(codes.split(gather.shard_length, IN), smoothing.split(gather.shard_length, IN), strict=True)
    values = []
    for format, scale, (own_codes, own_smoothing) in zip(formats, scales, columns, strict=True):
        cut = None if format.cut and format.cut.padding and not format.cut.margin_width else format.cut
        inner = {"codes": own_codes, "scale": scale, "smoothing": own_smoothing}
        values.append(Int8Weight(inner, format._replace(transposed=False, cut=cut), torch.float32).dequantize())
    new_codes, tensors["scale"] = quantize_rows(torch.cat(values, IN), smoothing, whole.rotation)
    codes.data.copy_(new_codes)
    return whole


Int8Weight.fsdp_pre_all_gather = pre_all_gather  # type: ignore[attr-defined]
Int8Weight.fsdp_post_all_gather = post_all_gather  # type: ignore[attr-defined]
