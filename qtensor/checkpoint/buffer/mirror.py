"""A copy of the flat buffer in host memory."""

import contextlib
import os
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from ..._compat import set_element
from .allocation import unreachable
from .copy_queue import CopyQueue
from .shared_memory import SharedMemory, SharedMemoryHandle
from .storage import HANDLE_VERSION, BufferHandle, BufferStorage
from .tensor_metadata import StateKey, TensorMetadata, view_from_metadata

# Only CUDA and ROCm can pin an existing allocation. Other devices copy through a pinned chunk.
_PINNING_DEVICES = ("cuda",)
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_STALE_HANDLE = "The buffer has been rebuilt or dropped since this handle was made. Attach to a fresh buffer.handle()."


class HostMirror:
    """A copy of a `FlatBuffer` in shared host memory, updated on request.

    Pickling a mirror shares its memory: the receiver can call `state_dict`, and needs no access to the device.

    Args:
        handle: The result of `FlatBuffer.handle()`, from this process or another on this machine.
    """

    def __init__(self, handle: BufferHandle) -> None:
        self._queue = CopyQueue()
        self._reset()
        self.attach(handle)

    def _reset(self) -> None:
        self._handle: BufferHandle | None = None
        self._imported: list[Tensor] = []  # the buffer's allocations, if it is in another process
        self._metadata: dict[StateKey, TensorMetadata] = {}
        self._memory: SharedMemory | None = None
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._tried_pinning = self._pinned = False

    @property
    def nbytes(self) -> int:
        """The size of the mirror in bytes, which equals the buffer's."""
        return len(self._bytes)

    def attach(self, handle: BufferHandle) -> None:
        """Attach to a buffer, for example after a rebuild. The contents are undefined until the next `copy`.

        Args:
            handle: A fresh result of `FlatBuffer.handle()`.
        """
        _check_handle(handle)
        retired = handle.retired.open()
        storage = BufferStorage.find(handle)
        if retired.item():
            raise RuntimeError(_STALE_HANDLE)
        imported = [] if storage else _open_allocations(handle)
        nbytes = sum(extent.stop - extent.start for extent in handle.extents)
        pinning = [extent.device for extent in handle.extents if extent.device.type in _PINNING_DEVICES]
        self.wait()
        if self._memory is None or (nbytes, bool(pinning)) != (self.nbytes, self._tried_pinning):
            self.close()
            memory = SharedMemory.reserved(nbytes, "the host mirror")
            pinned = bool(pinning and nbytes) and _try_to_pin(memory, pinning[0])
            # Each statement sets all of its attributes, so that an interrupt leaves none out of step.
            self._memory, self._bytes, self._tried_pinning, self._pinned = memory, memory.bytes, bool(pinning), pinned
        self._handle, self._retired, self._imported, self._metadata = handle, retired, imported, handle.metadata
        if storage:
            storage.queues.add(self._queue)

    def copy(self, start: int = 0, stop: int | None = None) -> None:
        """Start to copy a range of the buffer's bytes, and return without waiting.

        In the buffer's own process, the next `optimizer.step()` waits for the copy, and a copy that starts at 0 first
        refreshes the buffer.

        Args:
            start: The offset of the first byte.
            stop: The offset after the last byte. Defaults to `nbytes`.
        """
        stop = self.nbytes if stop is None else stop
        if not 0 <= start <= stop <= self.nbytes:
            raise ValueError(f"Bytes {start} to {stop} are not a range of this mirror. Stay within 0 to {self.nbytes}.")
        storage = BufferStorage.find(self._attached())
        refresh = storage.refresh() if storage else None
        if start == 0 and refresh:
            refresh()
        self._start(start, stop)

    def wait(self) -> None:
        """Block until every copy is complete. The caller copies the chunks that no thread has started."""
        self._queue.wait()

    def state_dict(self) -> dict[str, Any]:
        """Wait for pending copies, and view the buffer's tensors in the mirror.

        Returns:
            `{"model": ..., "optim": {"state": ...}}`, with views that later copies overwrite. A DTensor appears as
            this rank's local shard.
        """
        self.wait()
        state: dict[str, Any] = {}
        for key, metadata in self._metadata.items():
            set_element(state, tuple(map(str, key)), view_from_metadata(metadata, self._bytes))
        return state

    def close(self) -> None:
        """Wait for pending copies, and release the buffer and the host memory. Views from `state_dict` stay valid."""
        try:
            self.wait()
        finally:
            self._reset()

    def _attached(self) -> BufferHandle:
        if self._handle is None:
            raise RuntimeError(
                "This mirror is not attached to a buffer: it was closed, or it came from another process, which does "
                "the copying. Call attach(buffer.handle())."
            )
        return self._handle

    def _start(self, start: int, stop: int) -> None:
        handle = self._attached()
        storage = BufferStorage.find(handle)
        if self._retired.item() or not (storage or len(self._imported) == len(handle.extents)):
            raise RuntimeError(_STALE_HANDLE)
        sources = [allocation.bytes for allocation in storage.allocations.values()] if storage else self._imported
        for extent, source in zip(handle.extents, sources, strict=True):
            first, last = max(start, extent.start), min(stop, extent.stop)
            if first < last:
                part = source[first - extent.start : last - extent.start]
                self._queue.add(self._bytes[first:last], part, self._pinned)

    @property
    def _memory_handle(self) -> SharedMemoryHandle:
        if self._memory is None:
            raise RuntimeError("This mirror has no memory of its own to share. Share the one that does the copying.")
        return self._memory.handle

    def __getstate__(self) -> tuple[SharedMemoryHandle, dict[StateKey, TensorMetadata]]:
        return self._memory_handle, self._metadata

    def __setstate__(self, state: tuple[SharedMemoryHandle, dict[StateKey, TensorMetadata]]) -> None:
        self._reset()
        memory, self._metadata = state
        self._queue = CopyQueue()
        self._bytes = memory.open()


def _check_handle(handle: BufferHandle) -> None:
    if not isinstance(handle, BufferHandle):
        raise TypeError(f"A HostMirror attaches to a handle, not to a {type(handle).__name__}. Pass buffer.handle().")
    if handle.version != HANDLE_VERSION:
        raise ValueError(
            f"This handle has version {handle.version}, and this qtensor reads version {HANDLE_VERSION}. "
            "Run the same qtensor in both processes."
        )


def _open_allocations(handle: BufferHandle) -> list[Tensor]:
    allocations = []
    for extent, export in zip(handle.extents, handle.exports, strict=True):
        if not callable(export):
            raise unreachable(extent.device, "it has no IPC")
        try:
            allocations.append(export())
        except RuntimeError as error:
            if extent.device.type == "cpu":
                raise
            raise unreachable(extent.device, error) from error
    return allocations


def _try_to_pin(memory: SharedMemory, device: torch.device) -> bool:
    status = torch.cuda.cudart().cudaHostRegister(memory.bytes.data_ptr(), memory.bytes.nbytes, _PORTABLE)
    if int(status):
        with contextlib.suppress(RuntimeError):  # CUDA keeps the error for the next launch, so this one takes it
            torch.ones(1, device=device)
        warnings.warn(
            f"CUDA cannot pin the {memory.bytes.nbytes:,} bytes of the host mirror (error {int(status)}), so copies "
            "to it pass through a pinned chunk, and are slower. Raising the limit on locked memory may help.",
            RuntimeWarning,
            stacklevel=3,
        )
        return False
    weakref.finalize(memory, _unpin, memory.bytes, os.getpid()).atexit = False
    return True


def _unpin(memory: Tensor, process: int) -> None:
    if os.getpid() == process:  # a forked child must not call CUDA
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
