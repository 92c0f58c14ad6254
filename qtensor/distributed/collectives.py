"""Collectives that move a quantized tensor's own bytes.

Every rank must pass the same kind of tensor. Each handler waits for its data, because it has to unpack it. A broadcast,
a point-to-point transfer and any reduction send dense values instead: the other side may hold a plain tensor.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import private
from ..tensors import packing
from ..tensors.base import TensorSubclass, wait_for
from ..tensors.int8.packed import pack_weight, unpack_weight
from ..tensors.int8.weight import Int8Weight
from ..tensors.quantized import QuantizedTensor
from . import wire
from .stacked_shards import stack

c10d = torch.ops.c10d
ALL_GATHER = private("torch:ops._c10d_functional.all_gather_into_tensor.default")
ALL_TO_ALL = private("torch:ops._c10d_functional.all_to_all_single.default")
WAIT = private("torch:ops._c10d_functional.wait_tensor.default")
group_by_name = private("torch.distributed.distributed_c10d:_resolve_process_group")
_device_types = attrgetter("_device_types")


def _to_wire(tensor: Any) -> dict[str, Tensor]:
    canonical = tensor._canonical()
    return wire.to_wire(canonical) if isinstance(canonical, Int8Weight) else canonical._inner


def _pack(tensor: Any) -> Tensor:
    return packing.pack(_to_wire(tensor).values())


def _meta_like(like: QuantizedTensor, size: Sequence[int]) -> Any:
    return like._zeros(size, like.dtype, torch.device("meta"))


def _packed_size(like: QuantizedTensor, size: Sequence[int]) -> int:
    return sum(tensor.nbytes for tensor in _to_wire(_meta_like(like, size)).values())


def _unpack(data: Tensor, like: QuantizedTensor, size: Sequence[int]) -> Tensor:
    meta = _meta_like(like, size)
    tensors = packing.unpack(data, _to_wire(meta))
    return (
        wire.from_wire(tensors, meta) if isinstance(meta, Int8Weight) else type(like)(tensors, meta._format, like.dtype)
    )


def _are_packable(*tensors: Tensor) -> bool:
    return all(isinstance(tensor, QuantizedTensor) and tensor._is_packable for tensor in tensors)


def _finish(result: Any) -> Any:
    work = result[-1] if isinstance(result, tuple) else result
    wait_for(work)
    return work


def _all_to_all(outgoing: Sequence[Any], sizes: Sequence[Sequence[int]], group: Any) -> list[Tensor]:
    like = outgoing[0]
    parts = [_pack(tensor) for tensor in outgoing]
    lengths = [_packed_size(like, size) for size in sizes]
    data = WAIT(ALL_TO_ALL(torch.cat(parts), lengths, [len(part) for part in parts], group))
    return [_unpack(part, like, size) for part, size in zip(data.split(lengths), sizes, strict=True)]


def broadcast_weight(weight: Any, source: int, group: dist.ProcessGroup | None, device: torch.device) -> Int8Weight:
    """Return the exact weight of the group's rank `source`, on `device`. Other ranks' `weight` is not read."""
    is_source = dist.get_rank(group) == source
    data = pack_weight(weight) if is_source else None
    size = torch.tensor([0 if data is None else len(data)], device=_device_for(group, device))
    dist.broadcast(size, group=group, group_src=source)
    data = size.new_empty(int(size), dtype=torch.uint8) if data is None else data.to(size.device)
    dist.broadcast(data, group=group, group_src=source)
    return weight.to(device) if is_source else unpack_weight(data.to(device), "A weight that was broadcast")


def _device_for(group: dist.ProcessGroup | None, preferred: torch.device) -> torch.device:
    supported = _device_types(group or dist.group.WORLD)
    return preferred if any(each.type == preferred.type for each in supported) else supported[0]


@QuantizedTensor.implements(ALL_GATHER)  # full_tensor
def all_gather(tensor: Any, group_size: int, group: Any) -> Tensor:
    if not _are_packable(tensor):
        return NotImplemented
    data = WAIT(ALL_GATHER(_pack(tensor), group_size, group))
    return stack([_unpack(part, tensor, tensor.shape) for part in data.view(group_size, len(data) // group_size)])


@QuantizedTensor.implements(ALL_TO_ALL)
def all_to_all(tensor: Any, output_rows: list[int], input_rows: list[int], group: Any) -> Tensor:
    if not _are_packable(tensor):
        return NotImplemented
    sizes = [(rows, *tensor.shape[1:]) for rows in output_rows]
    return stack(_all_to_all(tensor.split(input_rows), sizes, group))


@QuantizedTensor.implements(private("torch:ops._dtensor.shard_dim_alltoall.default"))  # Shard(i) to Shard(j) on GPUs
def shard_dim_all_to_all(tensor: Any, gather_dim: int, shard_dim: int, group: Any) -> Tensor:
    group = group if isinstance(group, str) else dist.ProcessGroup.unbox(group).group_name
    chunks = tensor.chunk(group_by_name(group).size(), shard_dim)
    if not _are_packable(*chunks):
        return NotImplemented
    return torch.cat(_all_to_all(chunks, [chunk.shape for chunk in chunks], group), gather_dim)


@TensorSubclass.implements(WAIT, private("torch:ops._c10d_functional._wrap_tensor_autograd.default"))
def wait(tensor: Tensor) -> Tensor:
    return tensor


@QuantizedTensor.implements(c10d.scatter_.default)  # distribute_tensor
def scatter(outputs: list[Any], inputs: list[list[Tensor]], *args: Any) -> Any:
    (output,) = outputs
    if not _are_packable(output):
        return NotImplemented
    parts = [[_pack(torch.zeros_like(output).copy_(tensor)) for tensor in tensors] for tensors in inputs]
    data = output.codes.new_empty(_packed_size(output, output.shape), dtype=torch.uint8)
    work = _finish(c10d.scatter_([data], parts, *args))
    return [output.copy_(_unpack(data, output, output.shape))], work


@QuantizedTensor.implements(c10d.allgather_.default)
def all_gather_into_list(outputs: list[list[Tensor]], inputs: list[Any], *args: Any) -> Any:
    (destinations,) = outputs
    (tensor,) = inputs
    if not _are_packable(tensor) or any(destination.shape != tensor.shape for destination in destinations):
        return NotImplemented
    data = _pack(tensor)
    parts = [torch.empty_like(data) for _ in destinations]
    work = _finish(c10d.allgather_([parts], [data], *args))
    for destination, part in zip(destinations, parts, strict=True):
        destination.copy_(_unpack(part, tensor, tensor.shape))
    return outputs, work


@QuantizedTensor.implements(private("torch:ops.c10d._allgather_base_.default"))
def all_gather_into_tensor(output: Tensor, tensor: Any, group: Any, *args: Any) -> Any:
    if not _are_packable(tensor):
        return NotImplemented
    ranks = dist.ProcessGroup.unbox(group).size()
    parts = output.view(-1, *tensor.shape[1:]).split(len(tensor)) if len(tensor) else [output] * ranks
    return output, all_gather_into_list([list(parts)], [tensor], group, *args)[1]


@QuantizedTensor.implements(c10d.alltoall_base_.default)
def all_to_all_into_tensor(
    output: Tensor, tensor: Any, group: Any, output_rows: list[int], input_rows: list[int], *args: Any
) -> Any:
    if not _are_packable(tensor):
        return NotImplemented
    ranks = dist.ProcessGroup.unbox(group).size()
    destinations = output.split(output_rows or [len(output) // ranks] * ranks)
    parts = [_pack(part) for part in tensor.split(input_rows or [len(tensor) // ranks] * ranks)]
    lengths = [_packed_size(tensor, destination.shape) for destination in destinations]
    data = parts[0].new_empty(sum(lengths))
    work = _finish(c10d.alltoall_base_(data, torch.cat(parts), group, lengths, [len(part) for part in parts], *args))
    for destination, part in zip(destinations, data.split(lengths), strict=True):
        destination.copy_(_unpack(part, tensor, destination.shape))
    return work
