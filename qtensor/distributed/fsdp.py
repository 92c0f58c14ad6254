"""How FSDP2 gathers an Int8Weight: the codes in place, and the small vectors as bytes beside them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backend
from . import wire

if TYPE_CHECKING:
    from ..tensors.int8.weight import Int8Weight


def before_gather(shard: "Int8Weight", world_size: int, size: torch.Size) -> tuple[tuple[Tensor, ...], Any]:
    if shard.shape[1] != size[1]:
        raise NotImplementedError("FSDP2 can shard an Int8Weight on dim 0 only. Return None from shard_placement_fn.")
    missing = -(-size[0] // world_size) - len(shard)
    padded: Any = F.pad(shard, (0, 0, 0, missing)) if missing else shard._cropped()
    codes = (padded.codes.T if padded._format.transposed else padded.codes).contiguous()
    _, *vectors = padded._inner.values()
    extras = wire.pack(vectors).view(torch.int8)
    layout = [tensor.to("meta") for tensor in vectors]
    if size[0] % world_size == 0:
        return (codes, extras), (world_size, layout)
    # With uneven shards, FSDP2 insists that every input has the padded weight's shape.
    return (codes, *F.pad(extras, (0, -len(extras) % codes.numel())).view(-1, *codes.shape)), (world_size, layout)


def after_gather(
    shard: "Int8Weight", gathered: Sequence[Tensor], metadata: Any, dtype: torch.dtype, out: Any
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    (codes, *extras), (world_size, layout) = gathered, metadata
    by_rank = torch.cat([extra.view(world_size, -1) for extra in extras], dim=1).view(torch.uint8)
    names, transposed = shard._inner_names[1:], shard._format.transposed
    ranks = [dict(zip(names, wire.unpack(data, layout), strict=True)) for data in by_rank]
    # What is not sharded comes from rank 0. An empty shard reads nothing from a checkpoint, so its copy is stale.
    sharded = "smoothing" if transposed else "scale"
    vectors = ranks[0] | {sharded: torch.cat([rank[sharded] for rank in ranks])}
    if out is None:
        inner = {"codes": codes.T if transposed else codes} | {name: tensor.clone() for name, tensor in vectors.items()}
        return type(shard)(inner, shard._format, dtype), ()
    weight = getattr(out, "_local_tensor", out)
    for name, tensor in vectors.items():
        weight._inner[name].data.copy_(tensor)
    backend.forget(weight._inner.values())
    return None
