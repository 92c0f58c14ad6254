"""One device's part of the buffer, and moving tensors into it."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef, rebuild_cuda_tensor, reduce_tensor

from ...tensors.flat_view import span, tensor_on
from .packing import Extent, Region
from .shared_memory import Address, SharedMemory

_TRIM_EVERY = 16 * 2**20


class Allocation:
    """Making one moves the regions into it, without ever holding all their bytes twice on the device."""

    def __init__(self, extent: Extent, regions: Sequence[Region]) -> None:
        self.extent = extent
        self._slots: dict[int, StorageWeakRef] = {}  # by offset
        self._shared: SharedMemory | None = None
        if extent.device.type == "cpu":
            self._shared = SharedMemory(extent.stop - extent.start, "the flat buffer")
            self.bytes = self._shared.bytes
            self.take(regions)
        else:
            self._fill_by_way_of_host(regions)

    def holds(self, region: Region) -> bool:
        return not region.nbytes or region.address - self.bytes.data_ptr() == region.offset - self.extent.start

    def has_room_for(self, region: Region) -> bool:
        """Not while its old slot is in use: a caller who swaps weights out may mean to swap them back."""
        return region.offset in self._slots and self._slots[region.offset].expired()

    def take(self, regions: Sequence[Region]) -> None:
        untrimmed = 0
        for region in regions:
            if not region.nbytes:
                continue
            if self._shared:
                self._shared.reserve(region.offset - self.extent.start, region.nbytes)
            slot, places = self._slot(region), _places(region)
            _gather(places, slot)
            _point(places, slot)
            if (untrimmed := untrimmed + region.nbytes) > _TRIM_EVERY:
                untrimmed = 0
                _return_freed_memory()

    def export(self) -> "Address | CudaExport | None":
        """What another process attaches through, if this device has such a thing."""
        if self._shared:
            return self._shared.address
        return CudaExport(self.bytes) if self.bytes.is_cuda else None

    def _slot(self, region: Region) -> UntypedStorage:
        """A storage of its own, so that `torch.save`, `deepcopy` and safetensors treat a tensor as they did before."""
        start = region.offset - self.extent.start
        slot = self.bytes.untyped_storage()[start : start + region.nbytes]
        self._slots[region.offset] = StorageWeakRef(slot)
        return slot

    def _fill_by_way_of_host(self, regions: Sequence[Region]) -> None:
        """An accelerator's memory is taken at once, not page by page, so the old tensors must go first."""
        device = self.extent.device
        parked = [(region, _places(region), UntypedStorage(region.nbytes)) for region in regions if region.nbytes]
        for _, places, host in parked:
            _gather(places, host)
        try:
            for place in (place for _, places, _ in parked for place in places):
                # It stays on its device: otherwise autograd drops its accumulator, and DDP's hook with it.
                _point([place._replace(offset=0, shape=(0,), stride=(1,))], UntypedStorage(0, device=device))
            torch.get_device_module(device).empty_cache()
            self.bytes = torch.zeros(self.extent.stop - self.extent.start, dtype=torch.uint8, device=device)
            for region, places, host in parked:
                _point(places, self._slot(region).copy_(host))
        except BaseException:
            for _, places, host in parked:
                if not all(place.tensor.numel() for place in places):
                    _point(places, UntypedStorage(host.nbytes(), device=device).copy_(host))
            raise


class CudaExport:
    """Becomes an IPC handle when it is pickled. CUDA memory is held until each such handle has been used once."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = weakref.ref(memory)

    def __reduce__(self) -> Any:
        if (memory := self._memory()) is None:
            raise RuntimeError("The buffer has been rebuilt or dropped since this handle was made. Take a fresh one.")
        return CudaImport, (reduce_tensor(memory)[1],)


class CudaImport(NamedTuple):
    arguments: tuple[Any, ...]

    def open(self) -> Tensor:
        return rebuild_cuda_tensor(*self.arguments)


class _Place(NamedTuple):
    tensor: Tensor
    offset: int  # in its region
    shape: Sequence[int]
    stride: Sequence[int]


def _places(region: Region) -> list[_Place]:
    tensors = {id(member.tensor): member.tensor for member in region.members}.values()
    return [_Place(tensor, tensor.data_ptr() - region.address, tensor.shape, tensor.stride()) for tensor in tensors]


def _gather(places: Sequence[_Place], destination: UntypedStorage) -> None:
    for tensor, offset, shape, stride in places:
        size, first = (span(shape, stride, tensor.dtype),), int(tensor.storage_offset()) * tensor.itemsize
        source = tensor_on(tensor.untyped_storage(), size, (1,), torch.uint8, first)
        tensor_on(destination, size, (1,), torch.uint8, offset).copy_(source)


def _point(places: Sequence[_Place], storage: UntypedStorage) -> None:
    """Assigning `.data` keeps the object, and with it ties, hooks, gradients and the optimizer's references."""
    for tensor, offset, shape, stride in places:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor_on(storage, shape, stride, tensor.dtype, offset)


def _return_freed_memory() -> None:
    """glibc keeps freed blocks for later, and shared memory cannot be made from those."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
