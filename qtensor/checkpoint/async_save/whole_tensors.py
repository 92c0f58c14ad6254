"""Whole tensors on the first worker, joined from the other workers' shards one at a time."""

import io
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...distributed.ranks import gather_results
from ..buffer.tensor_metadata import DTensorMetadata, TensorMetadata

Offset = tuple[int, ...]


class WholeTensors:
    """Rank 0 calls `get` and then `close`, while the other ranks are in `serve`. The constructor is a collective."""

    def __init__(self, names: Collection[str], values: Mapping[str, Any], metadata: Mapping[str, TensorMetadata]):
        self._values = values
        self._last: dict[str, Tensor] = {}
        offsets = {
            name: each.global_offset
            for name, each in metadata.items()
            if name in names and isinstance(each, DTensorMetadata) and values[name].numel()
        }
        self._holders: dict[str, dict[Offset, int]] = defaultdict(dict)  # the lowest rank that has each shard
        for rank, shards in enumerate(gather_results(offsets)):
            for name, offset in shards.items():
                self._holders[name].setdefault(offset, rank)

    def get(self, name: str) -> Tensor:
        holders = self._holders.get(name)
        if not holders:
            return self._values[name]
        if name not in self._last:
            gather_results(name)
            shards = {offset: _receive(rank) if rank else self._values[name] for offset, rank in holders.items()}
            self._last = {name: _join(shards, 0)}
        return self._last[name]

    def close(self) -> None:
        gather_results(None)

    def serve(self) -> None:
        while name := gather_results(None)[0]:
            if dist.get_rank() in self._holders[name].values():
                _send(self._values[name])


def _send(shard: Tensor) -> None:
    archive = io.BytesIO()
    torch.save(shard, archive)
    data = torch.frombuffer(archive.getbuffer(), dtype=torch.uint8)
    dist.send(torch.tensor([len(data)], device="cpu"), 0)
    dist.send(data, 0)


def _receive(rank: int) -> Tensor:
    length = torch.zeros(1, dtype=torch.int64, device="cpu")
    dist.recv(length, rank)
    data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
    dist.recv(data, rank)
    return torch.load(io.BytesIO(data.numpy().data), weights_only=True)


def _join(shards: Mapping[Offset, Tensor], dim: int) -> Tensor:
    """Concatenate a grid of shards along `dim` and the later dimensions."""
    if len(shards) == 1:
        return next(iter(shards.values()))
    slabs: dict[int, dict[Offset, Tensor]] = defaultdict(dict)
    for offset in sorted(shards):
        slabs[offset[dim]][offset] = shards[offset]
    parts = [_join(slab, dim + 1) for slab in slabs.values()]
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
