"""The flat buffer's memory between two rebuilds, and the handle that refers to it."""

import os
import uuid
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .allocation import Allocation
from .copy_queue import CopyQueue
from .packing import DeviceExtent, Packing
from .shared_memory import SharedMemory, SharedMemoryHandle
from .tensor_metadata import DenseMetadata, StateKey, TensorMetadata

HANDLE_VERSION = 1

_OUTSIDE = -1  # the offset of a tensor that is not in the buffer


class BufferHandle(NamedTuple):
    """A picklable reference to a buffer, for any process on this machine. It holds no tensor data."""

    version: int
    owner: tuple[int, str]  # the process id, and the storage's id in that process
    retired: SharedMemoryHandle  # one byte, which a rebuild sets
    extents: list[DeviceExtent]
    exports: list[Any]  # from `Allocation.export`
    metadata: dict[StateKey, TensorMetadata]

    def __repr__(self) -> str:
        return f"BufferHandle({len(self.metadata)} tensors of process {self.owner[0]})"


class BufferStorage:
    """One allocation per device. The constructor moves the packed tensors into them.

    Args:
        packing: Where each tensor goes.
        refresh: The owning buffer's `refresh`, which mirrors in this process call. It is held weakly.
        queues: The owning buffer's set of copy queues, to which those mirrors add theirs.
    """

    _by_owner: ClassVar["weakref.WeakValueDictionary[tuple[int, str], BufferStorage]"] = weakref.WeakValueDictionary()

    def __init__(self, packing: Packing, refresh: Callable[[], None], queues: weakref.WeakSet[CopyQueue]) -> None:
        self.entries = packing.entries
        self.extents = packing.extents
        self.retired = SharedMemory.reserved(1, "the flat buffer")
        self.allocations = {
            extent.device: Allocation(extent, [region for region in packing.regions if region.device == extent.device])
            for extent in packing.extents
        }
        self.metadata: dict[StateKey, TensorMetadata] = {}
        self.refresh = weakref.WeakMethod(refresh)
        self.queues = queues
        self._bounds = {
            device: (allocation.bytes.data_ptr(), allocation.bytes.nbytes, allocation.extent.start)
            for device, allocation in self.allocations.items()
        }
        self._owner = os.getpid(), uuid.uuid4().hex
        self._by_owner[self._owner] = self

    @classmethod
    def find(cls, handle: BufferHandle) -> "BufferStorage | None":
        """Return the handle's storage, if it lives in this process."""
        return cls._by_owner.get(handle.owner) if handle.owner[0] == os.getpid() else None

    @classmethod
    def wait_for_all_copies(cls) -> None:
        """Block until no buffer of this process is being copied."""
        for storage in list(cls._by_owner.values()):
            for queue in list(storage.queues):
                queue.wait()

    def handle(self) -> BufferHandle:
        exports = [allocation.export() for allocation in self.allocations.values()]
        return BufferHandle(HANDLE_VERSION, self._owner, self.retired.handle, self.extents, exports, self.metadata)

    def locate(self, tensor: Tensor) -> DenseMetadata:
        """Describe a plain tensor by its current offset in the buffer."""
        if tensor.layout != torch.strided:
            return DenseMetadata(_OUTSIDE, tensor.shape, (), tensor.dtype)
        address, nbytes, start = self._bounds.get(tensor.device, (0, 0, 0))
        distance = tensor.data_ptr() - address
        offset = start + distance if 0 <= distance < nbytes else _OUTSIDE
        return DenseMetadata(offset, tensor.shape, tensor.stride(), tensor.dtype)

    def try_restore(self, packing: Packing) -> bool:
        """Copy reallocated tensors back into their slots. Return False, and change nothing, if they do not fit."""
        if (packing.entries, packing.extents) != (self.entries, self.extents):
            return False
        moved = [region for region in packing.regions if not self.allocations[region.device].contains(region)]
        if not all(self.allocations[region.device].is_slot_free(region) for region in moved):
            return False
        for region in moved:
            self.allocations[region.device].move_in([region])
        return True

    def retire(self) -> None:
        """Invalidate every handle, and release the memory, so that it is freed as soon as the tensors have left."""
        self.entries, self.extents, self.allocations, self._bounds = [], [], {}, {}  # at once, for an interrupt
        if self._owner[0] == os.getpid():  # a forked child retires only its own copy
            self.retired.bytes.fill_(1)  # last: if this is interrupted, the next refresh must still rebuild
