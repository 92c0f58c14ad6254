"""Assigning each tensor its offset in the flat buffer. Nothing here touches memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...tensors.flat_view import span
from .tensor_metadata import DenseMetadata, fqn, plain_tensors
from .training_state import StateTensor

ALIGNMENT = 256


class TableEntry(NamedTuple):
    """A row of `FlatBuffer.table()`. Offsets count through all allocations, laid end to end."""

    name: str
    device: torch.device
    metadata: DenseMetadata


class DeviceExtent(NamedTuple):
    """One device's byte range of the buffer. Volatile tensors (see `StateTensor`) come first."""

    device: torch.device
    start: int
    volatile_stop: int
    stop: int


class PackedTensor(NamedTuple):
    name: str | None  # None for an alias that moves along, and is not in the table
    tensor: Tensor
    volatile: bool
    position: int  # in the order given to `pack`


@dataclass
class MemoryRegion:
    """Tensors whose memory overlaps. They move together, so that they stay aliased."""

    device: torch.device
    address: int  # where they are now
    nbytes: int
    members: list[PackedTensor]
    volatile: bool  # whether any member is
    offset: int = 0  # where they go in the buffer


class Packing(NamedTuple):
    entries: list[TableEntry]
    extents: list[DeviceExtent]
    regions: list[MemoryRegion]


def align(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def pack(tensors: Sequence[StateTensor], aliases: Sequence[Tensor]) -> Packing:
    """Assign offsets to `tensors` and to `aliases` of them. The offsets do not depend on their current addresses."""
    named = [(*leaf, volatile) for key, tensor, volatile in tensors for leaf in plain_tensors(tensor, fqn(key))]
    by_device: dict[torch.device, list[PackedTensor]] = defaultdict(list)
    for position, fields in enumerate([*named, *((None, alias, False) for alias in aliases)]):
        if fields[0] or fields[1].device in by_device:  # aliases alone need no allocation
            by_device[fields[1].device].append(PackedTensor(*fields, position))

    packing = Packing([], [], [])
    offset = 0
    for device in sorted(by_device, key=lambda device: (device.type == "cpu", str(device))):
        start = volatile_stop = offset
        regions = [region for region in _regions(by_device[device]) if any(member.name for member in region.members)]
        for region in sorted(regions, key=lambda r: (not r.volatile, min(member.position for member in r.members))):
            region.offset = offset
            offset = align(offset + region.nbytes)
            volatile_stop = offset if region.volatile else volatile_stop
            packing.regions.append(region)
            for name, tensor, _, _ in sorted(region.members, key=lambda member: member.position):
                if name:
                    at = region.offset + (tensor.data_ptr() - region.address if region.nbytes else 0)
                    metadata = DenseMetadata(at, tensor.shape, tensor.stride(), tensor.dtype)
                    packing.entries.append(TableEntry(name, device, metadata))
        packing.extents.append(DeviceExtent(device, start, volatile_stop, offset))
    return packing


def _regions(members: Sequence[PackedTensor]) -> list[MemoryRegion]:
    """Group one device's tensors by overlapping memory. Each empty tensor is a region of its own."""
    regions: list[MemoryRegion] = []
    for member in sorted((member for member in members if member.tensor.numel()), key=lambda m: m.tensor.data_ptr()):
        tensor = member.tensor
        if not regions or tensor.data_ptr() >= regions[-1].address + regions[-1].nbytes:
            regions.append(MemoryRegion(tensor.device, tensor.data_ptr(), 0, [], False))
        region = regions[-1]
        end = max(region.address + region.nbytes, tensor.data_ptr() + span(tensor.shape, tensor.stride(), tensor.dtype))
        region.address -= (region.address - tensor.data_ptr()) % tensor.itemsize  # keeps a wider dtype aligned
        region.nbytes = end - region.address
        region.members.append(member)
        region.volatile |= member.volatile
    return regions + [MemoryRegion(m.tensor.device, 0, 0, [m], m.volatile) for m in members if not m.tensor.numel()]
