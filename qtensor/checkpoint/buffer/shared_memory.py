"""Host memory that another process can map, and that cannot outlive the processes that use it."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple, Self

import torch
from torch import Tensor


class SharedMemoryHandle(NamedTuple):
    """A picklable reference to a `SharedMemory`, valid for as long as its owner holds it."""

    path: str
    file_id: tuple[int, int]  # device and inode: the path names a descriptor, and those are reused
    nbytes: int

    def open(self) -> Tensor:
        try:
            if _file_id(os.stat(self.path)) != self.file_id:
                raise FileNotFoundError(self.path)
            with open(self.path, "r+b") as file:
                return _map(file, self.nbytes)
        except FileNotFoundError:
            raise RuntimeError(
                "The shared memory behind this handle is gone: its owner has rebuilt it, dropped it or exited, or "
                "runs on another machine. Ask the owner for a fresh handle."
            ) from None


class SharedMemory:
    """Zero-filled shared memory, whose pages are allocated only when they are reserved.

    On Linux it is an anonymous file: the kernel frees it even after SIGKILL, and the size of /dev/shm is no limit.
    """

    def __init__(self, nbytes: int, purpose: str) -> None:
        self._purpose = purpose
        self._nbytes = nbytes
        self._create_file()
        with self._explain_errors():
            self.bytes = _map(self._file, nbytes)

    @classmethod
    def reserved(cls, nbytes: int, purpose: str) -> Self:
        """Allocate and fault in every page, so that the first copy into it is as fast as later ones."""
        memory = cls(nbytes, purpose)
        memory.reserve(0, nbytes)
        memory.bytes[:: mmap.PAGESIZE] = 0
        return memory

    def reserve(self, start: int, nbytes: int) -> None:
        """Allocate pages now, so that running out of memory raises instead of causing SIGBUS at the first write."""
        if nbytes and hasattr(os, "posix_fallocate"):
            with self._explain_errors():
                os.posix_fallocate(self._file.fileno(), start, nbytes)

    def _create_file(self) -> None:
        with self._explain_errors():
            self._file, path = _new_file()
            weakref.finalize(self, self._file.close).atexit = False
            self._file.truncate(max(self._nbytes, 1))
        self.handle = SharedMemoryHandle(path, _file_id(os.fstat(self._file.fileno())), self._nbytes)

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot get {self._nbytes:,} bytes of shared memory for {self._purpose}: {error.strerror}. "
                "Free some memory, or raise this process's limits (ulimit -f, -n and -v).",
            ) from None


def _new_file() -> tuple[IO[bytes], str]:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("qtensor")
        return open(descriptor, "r+b", buffering=0), f"/proc/{os.getpid()}/fd/{descriptor}"
    file = tempfile.NamedTemporaryFile(prefix="qtensor-")  # noqa: SIM115
    return file, file.name


def _file_id(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _map(file: IO[bytes], nbytes: int) -> Tensor:
    with torch.inference_mode(False):  # other threads write to it, and inference mode is thread-local
        return torch.frombuffer(mmap.mmap(file.fileno(), max(nbytes, 1)), dtype=torch.uint8)[:nbytes]
