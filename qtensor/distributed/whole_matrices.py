"""Applying a function to whole matrices of sharded tensors, with each matrix handled by one rank.

Along one mesh dimension after another, an all-to-all brings a matrix's shards to the rank that takes it. The results
return the same way. So a rank sends and receives about as many bytes as its own shards have.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

Pieces = list[list[Tensor]]  # for each rank of a group, views of what is exchanged with it


class _Split(NamedTuple):
    """How one mesh dimension shards a matrix."""

    dim: int
    length: int  # of that dim, before this cut
    ranks: int
    split_factor: int  # above 1 for a strided shard, which has a chunk of each of that many sections

    def ranges(self, rank: int) -> list[range]:
        sections = (_chunk(range(self.length), self.split_factor, index) for index in range(self.split_factor))
        return [_chunk(section, self.ranks, rank) for section in sections]


class _MatrixShard(NamedTuple):
    values: Tensor
    cuts: tuple[_Split | None, ...]  # for each mesh dimension still to be gathered. None where it is replicated.


def map_whole_matrices_(
    function: Callable[[Tensor], Tensor], shards: Sequence[Tensor], likes: Sequence[Tensor]
) -> None:
    """Replace each matrix with `function` of it. Every rank of the meshes must make the same call.

    Args:
        function: Takes a contiguous matrix, which it may overwrite, and returns one of that shape.
        shards: This rank's contiguous parts of matrices, or of 3-D stacks of them, all in one dtype.
        likes: For each shard, a plain tensor or a DTensor with the global shape and the placements.
    """
    by_mesh: dict[tuple[DeviceMesh | None, tuple[int, ...]], list[_MatrixShard]] = defaultdict(list)
    for shard, like in zip(shards, likes, strict=True):
        mesh = like.device_mesh if isinstance(like, DTensor) else None
        if like.numel() and (mesh is None or mesh.get_coordinate() is not None):
            cuts = _cuts(like) if isinstance(like, DTensor) else {}
            matrices = shard.unbind() if shard.ndim == 3 else [shard]
            by_mesh[mesh, tuple(cuts)] += (_MatrixShard(matrix, tuple(cuts.values())) for matrix in matrices)
    for (mesh, mesh_dims), batch in by_mesh.items():
        _map(function, batch, mesh, mesh_dims)


def _cuts(tensor: DTensor) -> dict[int, _Split | None]:
    """The cut of each mesh dimension whose ranks hold the same matrices. Those that shard a stack do not."""
    mesh = tensor.device_mesh
    shape = list(tensor.shape[-2:])
    cuts: dict[int, _Split | None] = {}
    for mesh_dim, placement in enumerate(tensor.placements):
        if mesh.size(mesh_dim) == 1:
            continue
        if placement.is_replicate():
            cuts[mesh_dim] = None
            continue
        dim = placement.dim % tensor.ndim - (tensor.ndim - 2)  # type: ignore[attr-defined]
        if dim >= 0:
            cut = cuts[mesh_dim] = _Split(dim, shape[dim], mesh.size(mesh_dim), getattr(placement, "split_factor", 1))
            shape[dim] = sum(map(len, cut.ranges(mesh.get_local_rank(mesh_dim))))
    return cuts


def _chunk(indices: range, count: int, index: int) -> range:
    size = -(-len(indices) // count)
    return indices[index * size : (index + 1) * size]


def _map(
    function: Callable[[Tensor], Tensor], batch: list[_MatrixShard], mesh: DeviceMesh | None, mesh_dims: Sequence[int]
) -> None:
    """Deal the matrices out along the last mesh dimension, recurse on this rank's, and send the results back."""
    if mesh is None or not mesh_dims or not batch:
        for matrix, _ in batch:
            matrix.copy_(function(matrix if mesh is None else matrix.to(mesh.device_type)))  # FSDP2 may offload it
        return
    group = mesh.get_group(mesh_dims[-1])
    device = torch.device(mesh.device_type)  # FSDP2 may offload the shards
    rank, ranks = group.rank(), range(group.size())
    taken = [_joined(shard, device) for shard in batch[rank :: len(ranks)]]
    cuts = [shard.cuts[-1] for shard in batch[rank :: len(ranks)]]

    def pieces(with_replicas: bool) -> tuple[Pieces, Pieces]:
        own: Pieces = [[] for _ in ranks]
        joined: Pieces = [[] for _ in ranks]
        for position, (values, (*_, cut)) in enumerate(batch):
            if cut:
                own[position % len(ranks)] += values.split([*map(len, cut.ranges(rank))], cut.dim)
            elif with_replicas:
                own[position % len(ranks)].append(values)
        for peer in ranks:
            for (values, _), cut in zip(taken, cuts, strict=True):
                if cut:
                    joined[peer] += (values.narrow(cut.dim, part.start, len(part)) for part in cut.ranges(peer))
                elif with_replicas:
                    joined[peer].append(values)
        return own, joined

    if any(shard.cuts[-1] for shard in batch):
        _all_to_all(*pieces(with_replicas=False), group, batch[0].values.dtype, device)
    _map(function, taken, mesh, mesh_dims[:-1])
    own, joined = pieces(with_replicas=True)
    _all_to_all(joined, own, group, batch[0].values.dtype, device)


def _joined(shard: _MatrixShard, device: torch.device) -> _MatrixShard:
    """Room for the shards along the last mesh dimension. A replica has all of them already."""
    values, (*outer, cut) = shard
    if cut is None:
        return _MatrixShard(values.to(device), tuple(outer))
    shape = [cut.length if dim == cut.dim else size for dim, size in enumerate(values.shape)]
    return _MatrixShard(values.new_empty(shape, device=device), tuple(outer))


def _all_to_all(
    sources: Pieces, destinations: Pieces, group: dist.ProcessGroup, dtype: torch.dtype, device: torch.device
) -> None:
    def buffer(pieces: Pieces) -> tuple[Tensor, list[int], list[tuple[Tensor, Tensor]]]:
        views = [view for row in pieces for view in row]
        sizes = [sum(map(Tensor.numel, row)) for row in pieces]
        flat = torch.empty(sum(sizes), dtype=dtype, device=device)
        slots = flat.split([view.numel() for view in views]) if views else ()
        return flat, sizes, [(view, slot.view(view.shape)) for view, slot in zip(views, slots, strict=True)]

    sent, sent_sizes, outgoing = buffer(sources)
    received, received_sizes, incoming = buffer(destinations)
    for view, slot in outgoing:
        slot.copy_(view)
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=group)
    for view, slot in incoming:
        view.copy_(slot)
