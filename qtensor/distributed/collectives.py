"""Collectives that move a quantized tensor's own bytes.

Every rank must pass the same format. Each handler waits for its data, because it has to unpack it. A broadcast, a
point-to-point transfer and any reduction send dense values instead: the other side may hold a plain tensor, as it
does under `broadcast_from_rank0`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives  # registers the legacy and DTensor collectives
from torch import Tensor

from ..tensors.base import TensorSubclass
from ..tensors.quantized import QuantizedTensor
from . import wire

c10d, functional, legacy = torch.ops.c10d, torch.ops._c10d_functional, torch.ops.c10d_functional


def _pack(tensor: Any) -> Tensor:
    return wire.pack(list(tensor._regular()._inner.values()))


def _blank(like: QuantizedTensor, size: Sequence[int]) -> Any:
    return like._zeros(size, like.dtype, torch.device("meta"))


def _unpack(data: Tensor, like: QuantizedTensor, size: Sequence[int]) -> Tensor:
    blank = _blank(like, size)
    inner = dict(zip(blank._inner_names, wire.unpack(data, blank._inner.values()), strict=True))
    return type(like)(inner, blank._format, like.dtype)


def _travels_as_bytes(*tensors: Tensor) -> bool:
    return all(isinstance(tensor, QuantizedTensor) and tensor._can_travel for tensor in tensors)


def _finish(result: Any) -> Any:
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    return work


def _all_gather(tensor: QuantizedTensor, group_size: int, group: Any) -> list[Tensor]:
    data = functional.wait_tensor(functional.all_gather_into_tensor(_pack(tensor), group_size, group))
    return [_unpack(part, tensor, tensor.shape) for part in data.view(group_size, len(data) // group_size)]


def _all_to_all(outgoing: Sequence[Any], sizes: Sequence[Sequence[int]], group: Any) -> list[Tensor]:
    like, parts = outgoing[0], [_pack(tensor) for tensor in outgoing]
    lengths = [_blank(like, size).nbytes for size in sizes]
    data = functional.all_to_all_single(torch.cat(parts), lengths, [len(part) for part in parts], group)
    return [
        _unpack(part, like, size) for part, size in zip(functional.wait_tensor(data).split(lengths), sizes, strict=True)
    ]


def _group_name(tag: str, ranks: list[int], group_size: int) -> str:
    return dist.distributed_c10d._find_or_create_pg_by_ranks_and_tag(tag, ranks, group_size).group_name


@QuantizedTensor.implements(functional.all_gather_into_tensor.default)  # full_tensor
def all_gather(tensor: Any, group_size: int, group: Any) -> Tensor:
    return tensor._stack(_all_gather(tensor, group_size, group)) if _travels_as_bytes(tensor) else NotImplemented


@QuantizedTensor.implements(legacy.all_gather_into_tensor.default)
def legacy_all_gather(tensor: Tensor, tag: str, ranks: list[int], group_size: int) -> Tensor:
    return all_gather(tensor, group_size, _group_name(tag, ranks, group_size))


@QuantizedTensor.implements(functional.all_to_all_single.default)
def all_to_all(tensor: Any, output_rows: list[int], input_rows: list[int], group: Any) -> Tensor:
    if not _travels_as_bytes(tensor):
        return NotImplemented
    sizes = [(rows, *tensor.shape[1:]) for rows in output_rows]
    return tensor._stack(_all_to_all(tensor.split(input_rows), sizes, group))


@QuantizedTensor.implements(torch.ops._dtensor.shard_dim_alltoall.default)  # Shard(i) to Shard(j) on accelerators
def shard_dim_all_to_all(tensor: Any, gather_dim: int, shard_dim: int, group: Any) -> Tensor:
    group = group if isinstance(group, str) else dist.ProcessGroup.unbox(group).group_name
    chunks = tensor.chunk(dist.distributed_c10d._resolve_process_group(group).size(), shard_dim)
    if not _travels_as_bytes(*chunks):
        return NotImplemented
    return torch.cat(_all_to_all(chunks, [chunk.shape for chunk in chunks], group), gather_dim)


@TensorSubclass.implements(functional.wait_tensor.default, legacy.wait_tensor.default)
def wait(tensor: Tensor) -> Tensor:
    return tensor


if hasattr(functional, "_wrap_tensor_autograd"):
    TensorSubclass.implements(functional._wrap_tensor_autograd.default)(wait)


@QuantizedTensor.implements(c10d.scatter_.default)  # distribute_tensor
def scatter(outputs: list[Any], inputs: list[list[Tensor]], *args: Any) -> Any:
    (output,) = outputs
    if not _travels_as_bytes(output):
        return NotImplemented
    parts = [[_pack(torch.zeros_like(output).copy_(tensor)) for tensor in tensors] for tensors in inputs]
    data = output.codes.new_empty(_blank(output, output.shape).nbytes, dtype=torch.uint8)
    work = _finish(c10d.scatter_([data], parts, *args))
    return [output.copy_(_unpack(data, output, output.shape))], work


@QuantizedTensor.implements(c10d.allgather_.default)
def all_gather_into_list(outputs: list[list[Tensor]], inputs: list[Any], *args: Any) -> Any:
    (destinations,), (tensor,) = outputs, inputs
    if not _travels_as_bytes(tensor) or any(destination.shape != tensor.shape for destination in destinations):
        return NotImplemented
    data = _pack(tensor)
    parts = [torch.empty_like(data) for _ in destinations]
    work = _finish(c10d.allgather_([parts], [data], *args))
    for destination, part in zip(destinations, parts, strict=True):
        destination.copy_(_unpack(part, tensor, tensor.shape))
    return outputs, work


@QuantizedTensor.implements(c10d._allgather_base_.default)
def all_gather_into_tensor(output: Tensor, tensor: Any, group: Any, *args: Any) -> Any:
    if not _travels_as_bytes(tensor):
        return NotImplemented
    parts = output.view(-1, *tensor.shape[1:]).split(len(tensor)) if len(tensor) else [output] * _size(group)
    return output, all_gather_into_list([list(parts)], [tensor], group, *args)[1]


@QuantizedTensor.implements(c10d.alltoall_base_.default)
def all_to_all_into_tensor(
    output: Tensor, tensor: Any, group: Any, output_rows: list[int], input_rows: list[int], *args: Any
) -> Any:
    if not _travels_as_bytes(tensor):
        return NotImplemented
    destinations = output.split(output_rows or [len(output) // _size(group)] * _size(group))
    parts = [_pack(part) for part in tensor.split(input_rows or [len(tensor) // _size(group)] * _size(group))]
    lengths = [_blank(tensor, destination.shape).nbytes for destination in destinations]
    data = parts[0].new_empty(sum(lengths))
    work = _finish(c10d.alltoall_base_(data, torch.cat(parts), group, lengths, [len(part) for part in parts], *args))
    for destination, part in zip(destinations, data.split(lengths), strict=True):
        destination.copy_(_unpack(part, tensor, destination.shape))
    return work


def _size(group: Any) -> int:
    return dist.ProcessGroup.unbox(group).size()
