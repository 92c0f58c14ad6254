"""The flat buffer's memory on the CPU. A fork gets its own copy, as it does of any other tensor."""

import ctypes
import mmap
import os
import sys
import weakref
from typing import ClassVar

from torch import Tensor

from .shared_memory import SharedMemory

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs. The mmap module does not have it.
_CHUNK_BYTES = 64 * 2**20


class HostMemory(SharedMemory):
    """Private memory until `share` is called. Its address never changes, so the tensors in it stay valid."""

    _file_bytes: Tensor  # the shared file, which `bytes` is not until `share`
    _not_for_forks: ClassVar["weakref.WeakSet[HostMemory]"] = weakref.WeakSet()

    def __init__(self, nbytes: int, purpose: str) -> None:
        super().__init__(nbytes, purpose)
        self.is_shared = sys.platform == "win32"  # which cannot fork
        if not self.is_shared:
            self._remap(0, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)

    def share(self, *, with_forks: bool = False) -> None:
        """Move the contents into the shared file, a chunk at a time, so that `handle` gives access to them."""
        if self.is_shared:
            return
        if self._owner != os.getpid():  # the inherited file is the parent's
            self._create_file()
        if not with_forks:
            self._not_for_forks.add(self)
        for start in range(0, self._nbytes, _CHUNK_BYTES):
            chunk = self.bytes[start : start + _CHUNK_BYTES]
            self.reserve(start, len(chunk))
            ctypes.memmove(self._file_bytes.data_ptr() + start, chunk.data_ptr(), len(chunk))
            self._remap(start, len(chunk), mmap.MAP_SHARED, self._file.fileno())
        self.is_shared, self._file_bytes = True, self.bytes

    def _create_file(self) -> None:
        super()._create_file()
        self._owner = os.getpid()
        self._file_bytes = self.handle.open()

    @classmethod
    def _keep_writes_private(cls) -> None:
        for memory in cls._not_for_forks:
            if memory.is_shared:
                memory._remap(0, memory._nbytes, mmap.MAP_PRIVATE, memory._file.fileno())
                memory.is_shared = False

    def _remap(self, start: int, nbytes: int, flags: int, descriptor: int) -> None:
        if not nbytes:
            return
        address = self.bytes.data_ptr() + start
        access = mmap.PROT_READ | mmap.PROT_WRITE
        with self._explain_errors():
            if _mmap(address, nbytes, access, flags | _MAP_FIXED, descriptor, start) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if sys.platform != "win32":
    _mmap = ctypes.CDLL(None, use_errno=True).mmap
    _mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    _mmap.restype = ctypes.c_void_p
    os.register_at_fork(after_in_child=HostMemory._keep_writes_private)
