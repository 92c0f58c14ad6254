"""One device's allocation of the flat buffer, and moving tensors into it."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef, rebuild_cuda_tensor, reduce_tensor

from ...io.resident_memory import return_freed_memory
from ...tensors.flat_view import span, tensor_on
from .host_memory import HostMemory
from .packing import DeviceExtent, MemoryRegion

_TRIM_EVERY = 16 * 2**20

# By slot: the storages of earlier views, which have to move again when the buffer is rebuilt.
_redirected: weakref.WeakKeyDictionary[UntypedStorage, weakref.WeakSet[UntypedStorage]] = weakref.WeakKeyDictionary()


class Allocation:
    """One device's memory. The constructor moves `regions` into it, without holding them all twice on the device."""

    def __init__(self, extent: DeviceExtent, regions: Sequence[MemoryRegion]) -> None:
        self.extent = extent
        self._slots: dict[int, StorageWeakRef] = {}  # by offset
        self._host: HostMemory | None = None
        if extent.device.type == "cpu":
            self._host = HostMemory(extent.stop - extent.start, "the flat buffer")
            self.bytes = self._host.bytes
            self.move_in(regions)
        else:
            self._move_in_via_host(regions)

    def contains(self, region: MemoryRegion) -> bool:
        return not region.nbytes or region.address - self.bytes.data_ptr() == region.offset - self.extent.start

    def is_slot_free(self, region: MemoryRegion) -> bool:
        """Whether nothing uses the region's old slot. A caller who swaps weights out may swap them back later."""
        return region.offset in self._slots and self._slots[region.offset].expired()

    def move_in(self, regions: Sequence[MemoryRegion]) -> None:
        untrimmed = 0
        for region in regions:
            if not region.nbytes:
                continue
            if self._host and any(member.tensor.is_shared() for member in region.members):  # by `share_memory`
                self._host.share(with_forks=True)
            slot = self._slot(region)
            views = _views(region)
            old = _old_storages(region)
            _copy_views(views, slot)
            _rebind(views, slot)
            _redirect(old, slot)
            untrimmed += region.nbytes
            if untrimmed > _TRIM_EVERY:
                untrimmed = 0
                return_freed_memory()  # a mapping cannot reuse the heap's blocks

    def share(self) -> None:
        """Let other processes map this memory."""
        if self._host:
            self._host.share()

    def export(self) -> "Callable[[], Tensor] | CudaExport | None":
        """Return what unpickles as a function that maps this memory, or None if no other process can."""
        if self._host:
            return self._host.handle.open if self._host.is_shared else None
        return CudaExport(self.bytes) if self.bytes.is_cuda else None

    def _slot(self, region: MemoryRegion) -> UntypedStorage:
        """Slice a storage for the region, so that `torch.save`, `deepcopy` and safetensors see only its own bytes."""
        start = region.offset - self.extent.start
        slot = self.bytes.untyped_storage()[start : start + region.nbytes]
        self._slots[region.offset] = StorageWeakRef(slot)
        return slot

    def _move_in_via_host(self, regions: Sequence[MemoryRegion]) -> None:
        """Offload the tensors, allocate, and copy them back: device memory is not allocated page by page."""
        device = self.extent.device
        offloaded = [(region, _views(region), UntypedStorage(region.nbytes)) for region in regions if region.nbytes]
        old = {region.offset: _old_storages(region) for region, _, _ in offloaded}
        for _, views, host in offloaded:
            _copy_views(views, host)
        try:
            for view in (view for _, views, _ in offloaded for view in views):
                # It stays on its device: otherwise autograd drops its accumulator, and DDP's hook with it.
                _rebind([view._replace(offset=0, shape=(0,), stride=(1,))], UntypedStorage(0, device=device))
            torch.get_device_module(device).empty_cache()
            self.bytes = torch.zeros(self.extent.stop - self.extent.start, dtype=torch.uint8, device=device)
            for region, views, host in offloaded:
                slot = self._slot(region).copy_(host)
                _rebind(views, slot)
                _redirect(old[region.offset], slot)
        except BaseException:
            for _, views, host in offloaded:
                if not all(view.tensor.numel() for view in views):
                    _rebind(views, UntypedStorage(host.nbytes(), device=device).copy_(host))
            raise


class CudaExport:
    """CUDA memory that makes an IPC handle each time it is pickled. It is held until each has been opened once."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = weakref.ref(memory)

    def __reduce__(self) -> Any:
        memory = self._memory()
        if memory is None:
            raise RuntimeError("The buffer has been rebuilt or dropped since this handle was made. Take a fresh one.")
        try:
            return functools.partial, (rebuild_cuda_tensor, *reduce_tensor(memory)[1])
        except RuntimeError as error:
            raise unreachable(memory.device, error) from error


def unreachable(device: torch.device, cause: object) -> RuntimeError:
    advice = ", or turn off expandable_segments, whose IPC containers often forbid" if device.type == "cuda" else ""
    return RuntimeError(
        f"Another process cannot reach the buffer's memory on {device} ({cause}). Make the HostMirror in the buffer's "
        f"own process, and send that instead{advice}."
    )


class _ViewInRegion(NamedTuple):
    tensor: Tensor
    offset: int  # in bytes
    shape: Sequence[int]
    stride: Sequence[int]


def _views(region: MemoryRegion) -> list[_ViewInRegion]:
    unique = {id(member.tensor): member.tensor for member in region.members}.values()
    return [_ViewInRegion(each, each.data_ptr() - region.address, each.shape, each.stride()) for each in unique]


def _old_storages(region: MemoryRegion) -> weakref.WeakKeyDictionary[UntypedStorage, int]:
    """Return the storages that lie wholly in a region, each with its offset, without keeping them alive."""
    storages = {member.tensor.untyped_storage() for member in region.members}
    storages |= {other for storage in storages for other in _redirected.get(storage, ())}
    offsets = {storage: storage.data_ptr() - region.address for storage in storages}
    inside = {storage: start for storage, start in offsets.items() if 0 <= start <= region.nbytes - storage.nbytes()}
    return weakref.WeakKeyDictionary(inside)


def _redirect(storages: Mapping[Any, int], slot: UntypedStorage) -> None:
    """Point the old storages that are still in use at `slot`, so that earlier views, such as an EMA's, stay live."""
    for storage, start in list(storages.items()):
        if hasattr(storage, "_swap_data_ptr_"):  # since 2.12
            swapped = slot[start : start + storage.nbytes()]
            weakref.finalize(storage, id, swapped).atexit = False  # NumPy or DLPack may point at the old memory
            storage._swap_data_ptr_(swapped)
            _redirected.setdefault(slot, weakref.WeakSet()).add(storage)


def _copy_views(views: Sequence[_ViewInRegion], destination: UntypedStorage) -> None:
    for tensor, offset, shape, stride in views:
        size = (span(shape, stride, tensor.dtype),)
        first = int(tensor.storage_offset()) * tensor.itemsize
        source = tensor_on(tensor.untyped_storage(), size, (1,), torch.uint8, first)
        tensor_on(destination, size, (1,), torch.uint8, offset).copy_(source)


def _rebind(views: Sequence[_ViewInRegion], storage: UntypedStorage) -> None:
    """Point tensors at `storage`. Assigning `.data` keeps ties, hooks, gradients and the optimizer's references."""

    def assign(tensor: Tensor, offset: int, shape: Sequence[int], stride: Sequence[int]) -> None:
        tensor.data = tensor_on(storage, shape, stride, tensor.dtype, offset)

    def assign_all() -> None:
        for view in views:  # one line, so that no interrupt falls between the block and its exit
            with torch.inference_mode(view.tensor.is_inference()): assign(*view)  # noqa: E701  # fmt: skip

    try:
        assign_all()
    except KeyboardInterrupt:  # views that overlap must not end up in different memory
        assign_all()
        raise
