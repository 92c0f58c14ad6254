"""Deciding where each tensor goes. Nothing here touches memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...tensors.flat_view import span
from .metadata import dotted, leaves
from .training_state import Holding

ALIGNMENT = 256


class Entry(NamedTuple):
    """A row of the table. Offsets count through all allocations, laid end to end."""

    name: str
    device: torch.device
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class Extent(NamedTuple):
    """One device's part of the buffer. What is volatile comes first."""

    device: torch.device
    start: int
    volatile_stop: int
    stop: int


class Member(NamedTuple):
    name: str | None  # None for an alias that moves along, and is not in the table
    tensor: Tensor
    volatile: bool
    position: int  # among all members


@dataclass
class Region:
    """Tensors whose memory overlaps. They move as one, and so they stay tied."""

    device: torch.device
    address: int  # where they are now
    nbytes: int
    members: list[Member]
    offset: int = 0  # where they are to go

    @property
    def volatile(self) -> bool:
        return any(member.volatile for member in self.members)


class Plan(NamedTuple):
    entries: list[Entry]
    extents: list[Extent]
    regions: list[Region]


def align(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def plan(holdings: Sequence[Holding], aliases: Sequence[Tensor]) -> Plan:
    """The same tensors give the same plan, wherever they lie now."""
    named = [(name, leaf, volatile) for key, tensor, volatile in holdings for name, leaf in leaves(tensor, dotted(key))]
    by_device = defaultdict(list)
    for position, fields in enumerate([*named, *((None, alias, False) for alias in aliases)]):
        by_device[fields[1].device].append(Member(*fields, position))

    result, offset = Plan([], [], []), 0
    for device in sorted(by_device, key=lambda device: (device.type == "cpu", str(device))):
        start = volatile_stop = offset
        regions = [region for region in _regions(by_device[device]) if any(member.name for member in region.members)]
        for region in sorted(regions, key=lambda r: (not r.volatile, min(member.position for member in r.members))):
            region.offset, offset = offset, align(offset + region.nbytes)
            volatile_stop = offset if region.volatile else volatile_stop
            result.regions.append(region)
            for name, tensor, _, _ in sorted(region.members, key=lambda member: member.position):
                if name:
                    place = region.offset + (tensor.data_ptr() - region.address if region.nbytes else 0)
                    result.entries.append(Entry(name, device, place, tensor.shape, tensor.stride(), tensor.dtype))
        result.extents.append(Extent(device, start, volatile_stop, offset))
    return result


def _regions(members: Sequence[Member]) -> list[Region]:
    regions: list[Region] = []
    for member in sorted((member for member in members if member.tensor.numel()), key=lambda m: m.tensor.data_ptr()):
        tensor = member.tensor
        if not regions or tensor.data_ptr() >= regions[-1].address + regions[-1].nbytes:
            regions.append(Region(tensor.device, tensor.data_ptr(), 0, []))
        region = regions[-1]
        end = max(region.address + region.nbytes, tensor.data_ptr() + span(tensor.shape, tensor.stride(), tensor.dtype))
        region.address -= (region.address - tensor.data_ptr()) % tensor.itemsize  # keeps a wider dtype aligned
        region.nbytes = end - region.address
        region.members.append(member)
    return regions + [Region(member.tensor.device, 0, 0, [member]) for member in members if not member.tensor.numel()]
