"""A copy of the flat buffer in host memory."""

import os
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint._traverse import set_element

from .copies import CopyQueue
from .layout import HANDLE_VERSION, Handle, Layout
from .metadata import Key, Outline, view
from .shared_memory import Address, SharedMemory

# Only CUDA and ROCm can pin memory that exists already. Other devices copy through a pinned chunk.
_PINNING_DEVICES = ("cuda",)
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class HostMirror:
    """Host memory of the buffer's size and layout, filled on request.

    Pickling a mirror shares its memory: the receiver can call `state_dict`, and needs no access to the device.
    """

    def __init__(self, handle: Handle) -> None:
        self._queue = CopyQueue()
        self._memory: SharedMemory | None = None
        self._pinned = False
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._outlines: dict[Key, Outline] = {}
        self._handle: Handle | None = None
        self._imported: list[Tensor] = []
        self.attach(handle)

    @property
    def nbytes(self) -> int:
        return len(self._bytes)

    def attach(self, handle: Handle) -> None:
        """Follow the buffer after it has been rebuilt. The contents mean nothing until the next `copy`."""
        _check(handle)
        retired, layout = handle.retired.open(), Layout.find(handle)
        if retired.item():
            raise RuntimeError(_REBUILT)
        imported = [] if layout else _import(handle)
        nbytes = sum(extent.stop - extent.start for extent in handle.extents)
        pin = any(extent.device.type in _PINNING_DEVICES for extent in handle.extents)
        self.wait()
        if self._memory is None or (nbytes, pin) != (self.nbytes, self._pinned):
            self.close()
            memory = SharedMemory.reserved(nbytes, "the host mirror")
            if pin and nbytes:
                _pin(memory)
            self._memory, self._bytes, self._pinned = memory, memory.bytes, pin
        self._handle, self._retired, self._imported, self._outlines = handle, retired, imported, handle.outlines
        if layout:
            layout.queues.add(self._queue)

    def copy(self, start: int = 0, stop: int | None = None) -> None:
        """Start to copy the buffer's bytes from `start` to `stop`, and return at once.

        In the buffer's own process, the next `optimizer.step()` waits for the copy, and a copy that starts at 0 first
        takes back the tensors that have left the buffer.
        """
        stop = self.nbytes if stop is None else stop
        if not 0 <= start <= stop <= self.nbytes:
            raise ValueError(f"Bytes {start} to {stop} are not a range of this mirror. Stay within 0 to {self.nbytes}.")
        if start == 0 and (layout := Layout.find(self._attached())) and (refresh := layout.refresh()):
            refresh()
        self._start(start, stop)

    def wait(self) -> None:
        """Return once every copy is complete. This does the copying itself where no thread has got to it."""
        self._queue.wait()

    def state_dict(self) -> dict[str, Any]:
        """Wait, and give the buffer's tensors as views on the mirror. A DTensor appears as this rank's shard."""
        self.wait()
        state: dict[str, Any] = {}
        for key, outline in self._outlines.items():
            set_element(state, tuple(map(str, key)), view(outline, self._bytes))
        return state

    def close(self) -> None:
        """Wait, and let go of the buffer and of the host memory. Views from `state_dict` stay valid."""
        try:
            self.wait()
        finally:
            self._memory, self._handle, self._imported, self._outlines = None, None, [], {}
            self._bytes = self._bytes.new_empty(0)

    def _attached(self) -> Handle:
        if self._handle is None:
            raise RuntimeError(
                "This mirror is not attached to a buffer: it was closed, or it came from another process, which does "
                "the copying. Call attach(buffer.handle())."
            )
        return self._handle

    def _start(self, start: int, stop: int) -> None:
        handle = self._attached()
        layout = Layout.find(handle)
        if self._retired.item() or not (layout or len(self._imported) == len(handle.extents)):
            raise RuntimeError(_REBUILT)
        sources = [allocation.bytes for allocation in layout.allocations.values()] if layout else self._imported
        for extent, source in zip(handle.extents, sources, strict=True):
            first, last = max(start, extent.start), min(stop, extent.stop)
            if first < last:
                part = source[first - extent.start : last - extent.start]
                self._queue.add(self._bytes[first:last], part, self._pinned)

    @property
    def _address(self) -> Address:
        if self._memory is None:
            raise RuntimeError("This mirror has no memory of its own to share. Share the one that does the copying.")
        return self._memory.address

    def __getstate__(self) -> tuple[Address, dict[Key, Outline]]:
        return self._address, self._outlines

    def __setstate__(self, state: tuple[Address, dict[Key, Outline]]) -> None:
        address, self._outlines = state
        self._queue, self._bytes = CopyQueue(), address.open()
        self._memory, self._handle, self._imported, self._pinned = None, None, [], False


_REBUILT = "The buffer has been rebuilt or dropped since this handle was made. Attach to a fresh buffer.handle()."


def _check(handle: Handle) -> None:
    if not isinstance(handle, Handle):
        raise TypeError(f"A HostMirror attaches to a handle, not to a {type(handle).__name__}. Pass buffer.handle().")
    if handle.version != HANDLE_VERSION:
        raise ValueError(
            f"This handle has version {handle.version}, and this qtensor reads version {HANDLE_VERSION}. "
            "Run the same qtensor in both processes."
        )


def _import(handle: Handle) -> list[Tensor]:
    for extent, export in zip(handle.extents, handle.exports, strict=True):
        if not hasattr(export, "open"):
            raise RuntimeError(
                f"This process cannot reach the buffer's memory on {extent.device}. Make the HostMirror in the "
                "buffer's own process, and send that here instead."
            )
    return [export.open() for export in handle.exports]


def _pin(memory: SharedMemory) -> None:
    torch.cuda.check_error(
        torch.cuda.cudart().cudaHostRegister(memory.bytes.data_ptr(), memory.bytes.nbytes, _PORTABLE)
    )
    weakref.finalize(memory, _unpin, memory.bytes, os.getpid()).atexit = False


def _unpin(memory: Tensor, process: int) -> None:
    if os.getpid() == process:  # a forked child must not call CUDA
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
