"""Giving memory back to the system: the heap's freed blocks, and the pages of files that another library has mapped."""

import ctypes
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


class MappedPages:
    """The pages of those mappings of some files that are made from now on. They stay resident once they are read."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = {os.fsencode(os.path.realpath(path)) for path in paths}
        self._earlier = self._ranges()

    def release(self) -> None:
        """Ask Linux to reclaim the pages. Any that is used again is read again."""
        for start, stop in self._ranges() - self._earlier:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), _MADV_PAGEOUT)

    def _ranges(self) -> set[tuple[int, int]]:
        lines = _MAPS.read_bytes().splitlines() if self._paths and _MAPS.exists() else []
        ranges = (line.split()[0].split(b"-") for line in lines if line.split(maxsplit=5)[-1] in self._paths)
        return {(int(start, 16), int(stop, 16)) for start, stop in ranges}
