"""Giving memory back to the system: the heap's freed blocks, and the pages of files that another library has mapped."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterable
from pathlib import Path

_MAPS = Path("/proc/self/maps")
_MADV_PAGEOUT = 21  # unlike MADV_DONTNEED, it can lose no data


def return_freed_memory() -> None:
    """Make glibc return freed blocks to the kernel. By itself it keeps those that lie between blocks in use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def release_pages(address: int, size: int) -> None:
    """Ask Linux to reclaim some pages of a mapped file. Any that is used again is read again."""
    if sys.platform == "linux":
        start = address - address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_PAGEOUT)


class MappedPages:
    """The pages of those mappings of some files that are made from now on. They stay resident once they are read."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = {os.fsencode(os.path.realpath(path)) for path in paths}
        self._earlier = self._ranges()

    def release(self) -> None:
        for start, stop in self._ranges() - self._earlier:
            release_pages(start, stop - start)

    def _ranges(self) -> set[tuple[int, int]]:
        lines = _MAPS.read_bytes().splitlines() if self._paths and _MAPS.exists() else []
        ranges = (line.split()[0].split(b"-") for line in lines if line.split(maxsplit=5)[-1] in self._paths)
        return {(int(start, 16), int(stop, 16)) for start, stop in ranges}
