"""FSDP2's all-gather of an Int8Weight: the codes in place, and the other inner tensors as bytes beside them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backend
from ..tensors import packing
from ..tensors.int8.weight import Int8Weight
from .dtensor import local


def pre_all_gather(shard: Int8Weight, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any) -> Any:
    if shard.shape[1:] != size[1:]:
        raise NotImplementedError("FSDP2 can shard an Int8Weight on dim 0 only. Return None from shard_placement_fn.")
    missing = -(-size[0] // mesh.size()) - len(shard)
    padded: Any = F.pad(shard, (0, 0) * (shard.ndim - 1) + (0, missing)) if missing else shard._as_base()
    scales = padded._inner
    # FSDP2 joins along dim 0 of the weight's own shape. Experts lie along it already, however each is laid out.
    codes = scales.pop("codes")
    codes = (codes if padded._format.grouped else codes.permute(padded._format.axes)).contiguous().view(padded.shape)
    if mesh.size() == 1:  # FSDP2 then gathers nothing, and copies only the first input
        return (codes,), (1, scales)
    packed = packing.pack(scales.values()).view(torch.int8)
    metadata = mesh.size(), {name: tensor.to("meta") for name, tensor in scales.items()}
    if size[0] % mesh.size() == 0:
        return (codes, packed), metadata
    # With uneven shards, FSDP2 insists that every input has the padded weight's shape.
    return (codes, *F.pad(packed, (0, -len(packed) % codes.numel())).view(-1, *codes.shape)), metadata


def post_all_gather(
    shard: Int8Weight, gathered: Sequence[Tensor], metadata: Any, dtype: torch.dtype, *, out: Any = None
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    codes, *packed = gathered
    format = shard._format
    scales = _join_scales(packed, format, *metadata)
    if out is None:
        codes = codes.view(format.permute(codes.shape)) if format.grouped else codes.permute(format.axes)
        return Int8Weight({"codes": codes} | scales, format, dtype), ()
    weight: Any = local(out)
    for name, tensor in scales.items():
        weight._inner[name].data.copy_(tensor)
    backend.forget(weight._inner.values())
    return None


def _join_scales(packed: list[Tensor], format: Any, world_size: int, own: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the whole weight's scales. With several ranks, `own` gives only the shapes and dtypes of each rank's."""
    if world_size == 1:
        return {name: tensor.clone() for name, tensor in own.items()}
    by_rank = torch.cat([part.view(world_size, -1) for part in packed], dim=1).view(torch.uint8)
    # What is not sharded comes from rank 0. An empty shard reads nothing from a checkpoint, so its copy is stale.
    return {
        name: stacked.flatten(0, 1) if format.axes[0] in format.inner[name].axes else stacked[0].clone()
        for name, stacked in packing.unpack(by_rank, own).items()
    }


Int8Weight.fsdp_pre_all_gather = pre_all_gather  # type: ignore[attr-defined]
Int8Weight.fsdp_post_all_gather = post_all_gather  # type: ignore[attr-defined]
