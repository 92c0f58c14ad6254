"""The buffer as it is from one rebuild to the next, and the handle to it."""

import os
import uuid
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .allocation import Allocation
from .copies import CopyQueue
from .metadata import Dense, Key, Outline
from .packing import Extent, Plan, Region
from .shared_memory import Address, SharedMemory

HANDLE_VERSION = 1

_OUTSIDE = -1


class Handle(NamedTuple):
    """All that a process on this machine needs to attach to a buffer. It holds none of the buffer's bytes."""

    version: int
    owner: tuple[int, str]  # the process, and the layout in it
    retired: Address
    extents: list[Extent]
    exports: list[Any]
    outlines: dict[Key, Outline]

    def __repr__(self) -> str:
        return f"Handle({len(self.outlines)} tensors of process {self.owner[0]})"


class Layout:
    """Making one moves the plan's tensors into new allocations."""

    _all: ClassVar["weakref.WeakValueDictionary[tuple[int, str], Layout]"] = weakref.WeakValueDictionary()

    def __init__(self, plan: Plan, refresh: Callable[[], None]) -> None:
        self.entries, self.extents = plan.entries, plan.extents
        self.retired = SharedMemory.reserved(1, "the flat buffer")
        self.allocations = {
            extent.device: Allocation(extent, [region for region in plan.regions if region.device == extent.device])
            for extent in plan.extents
        }
        self.outlines: dict[Key, Outline] = {}
        self.refresh = weakref.WeakMethod(refresh)
        self.queues: weakref.WeakSet[CopyQueue] = weakref.WeakSet()  # of the mirrors in this process
        self._bounds = {
            device: (allocation.bytes.data_ptr(), allocation.bytes.nbytes, allocation.extent.start)
            for device, allocation in self.allocations.items()
        }
        self._owner = os.getpid(), uuid.uuid4().hex
        self._all[self._owner] = self

    @classmethod
    def find(cls, handle: Handle) -> "Layout | None":
        """The layout itself, if it is in this process."""
        return cls._all.get(handle.owner) if handle.owner[0] == os.getpid() else None

    def handle(self) -> Handle:
        exports = [allocation.export() for allocation in self.allocations.values()]
        return Handle(HANDLE_VERSION, self._owner, self.retired.address, self.extents, exports, self.outlines)

    def locate(self, tensor: Tensor) -> Dense:
        if tensor.layout != torch.strided:
            return Dense(_OUTSIDE, tensor.shape, (), tensor.dtype)
        address, nbytes, start = self._bounds.get(tensor.device, (0, 0, 0))
        offset = tensor.data_ptr() - address
        return Dense(start + offset if 0 <= offset < nbytes else _OUTSIDE, tensor.shape, tensor.stride(), tensor.dtype)

    def take_back(self, plan: Plan) -> bool:
        """Return the strays to their old places, if that is all that the plan needs."""
        if (plan.entries, plan.extents) != (self.entries, self.extents):
            return False
        strays = [region for region in plan.regions if not self._home(region).holds(region)]
        if not all(self._home(region).has_room_for(region) for region in strays):
            return False
        for region in strays:
            self._home(region).take([region])
        return True

    def retire(self) -> None:
        """Tell every mirror, and let go of the memory, so that it is freed as soon as the tensors have left."""
        self.retired.bytes.fill_(1)
        self.entries, self.extents, self.allocations, self._bounds = [], [], {}, {}

    def _home(self, region: Region) -> Allocation:
        return self.allocations[region.device]
