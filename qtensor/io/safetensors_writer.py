"""Writing safetensors files as a stream. The library's writer needs a whole file's tensors in memory at once."""

import functools
import json
import os
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, Self

import torch
from torch import Tensor

from .checksums import FileRecords
from .folders import write_json
from .safetensors_reader import DTYPES, INDEX_SUFFIX, TensorSpec

MAX_PART_SIZE = 5 * 10**9

_DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
_CHUNK_BYTES = 2**20  # small enough to stay in the CPU cache between its checksum and its write
_WRITEBACK_BYTES = 32 * 2**20


class PartWriter:
    """Streams tensors into safetensors files (parts) of bounded size. No tensor is split between parts.

    Append the tensors' data in the order given by `order`, in chunks of any size.

    Args:
        folder: Where the parts are written.
        name_part: Returns a part's file name, given its index and the number of parts.
        specs: Each tensor's dtype and shape.
        max_part_size: The size limit of a part, in bytes.
    """

    def __init__(
        self, folder: Path, name_part: Callable[[int, int], str], specs: Mapping[str, TensorSpec], max_part_size: int
    ) -> None:
        if not isinstance(max_part_size, int) or max_part_size < 1:
            raise ValueError(f"max_part_size={max_part_size!r} is not a size. Give a positive number of bytes.")
        # The format allows no gaps, so the widest dtypes go first to keep every tensor aligned.
        self.order = sorted(specs, key=lambda key: -specs[key].dtype.itemsize)
        groups = _group({key: specs[key] for key in self.order}, max_part_size)
        self.parts = {name_part(number, len(groups)): group for number, group in enumerate(groups)}
        self.records: FileRecords = {}
        self._folder, self._unopened = folder, deque(self.parts)
        self._file: BinaryIO | None = None
        self._remaining = self._checksum = self._written_back = 0

    def __enter__(self) -> Self:
        self._advance()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self._file is not None:
            self._file.close()
            if error_type is None:
                raise RuntimeError(f"{self._file.name} was left {self._remaining} bytes short of its header.")

    def append(self, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        whole = torch.atleast_1d(tensor.detach().cpu().resolve_conj())
        for rows in whole.split(max(1, _CHUNK_BYTES // whole[0].nbytes)):  # columns are gathered a chunk at a time
            self._write(rows.contiguous().as_strided((rows.numel(),), (1,)).view(torch.uint8).numpy().data)
        self._advance()

    def _advance(self) -> None:
        """Close the current part if it is full, and open the next."""
        while not self._remaining:
            if self._file is not None:
                self.records[Path(self._file.name).name] = {"size": self._file.tell(), "crc32": f"{self._checksum:08x}"}
                self._file.close()
                self._file = None
            if not self._unopened:
                return
            name = self._unopened.popleft()
            specs = self.parts[name]
            header = header_bytes(specs)
            self._file = (self._folder / name).open("wb")
            self._remaining = len(header) + size_of(specs)
            self._checksum = self._written_back = 0
            self._write(memoryview(header))

    def _write(self, content: memoryview) -> None:
        assert self._file is not None and len(content) <= self._remaining
        self._remaining -= len(content)
        self._checksum = zlib.crc32(content, self._checksum)
        self._file.write(content)
        pending = self._file.tell() - self._written_back
        if hasattr(os, "posix_fadvise") and pending > _WRITEBACK_BYTES:
            # This starts writeback now, rather than at the final fsync.
            os.posix_fadvise(self._file.fileno(), self._written_back, pending, os.POSIX_FADV_DONTNEED)
            self._written_back += pending


def write_tensors(folder: Path, stem: str, tensors: Mapping[str, Tensor], max_part_size: int) -> FileRecords:
    specs = {key: TensorSpec.of(tensor) for key, tensor in tensors.items()}
    return write_parts(folder, stem, specs, tensors.__getitem__, max_part_size)


def write_parts(
    folder: Path, stem: str, specs: Mapping[str, TensorSpec], read: Callable[[str], Tensor], max_part_size: int
) -> FileRecords:
    """Write the tensors that `read` returns in transformers' layout: one file, or numbered parts and an index."""
    with PartWriter(folder, functools.partial(part_name, stem), specs, max_part_size) as writer:
        for key in writer.order:
            writer.append(read(key))
    write_index(folder, stem, writer.parts)
    return writer.records


def part_name(stem: str, number: int, count: int) -> str:
    return f"{stem}.safetensors" if count == 1 else f"{stem}-{number + 1:05}-of-{count:05}.safetensors"


def write_index(
    folder: Path, stem: str, parts: Mapping[str, Mapping[str, TensorSpec]], *, always: bool = False
) -> None:
    """Write transformers' index of `PartWriter.parts`, by default only if there are several."""
    if always or len(parts) > 1:
        files = {key: name for name, keys in parts.items() for key in keys}
        size = sum(map(size_of, parts.values()))
        write_json(folder / (stem + INDEX_SUFFIX), {"metadata": {"total_size": size}, "weight_map": files})


def size_of(tensors: Mapping[str, Tensor | TensorSpec]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _group(specs: Mapping[str, TensorSpec], max_part_size: int) -> list[dict[str, TensorSpec]]:
    """Group tensors into parts. Headers count, so only a part with a single tensor can exceed the limit."""
    groups: list[dict[str, TensorSpec]] = [{}]
    size = empty_size = len(header_bytes({})) + 8
    for key, spec in specs.items():
        if spec.dtype not in _DTYPE_CODES:
            raise ValueError(f"{key} is {spec.dtype}, which safetensors cannot hold. Convert it, or use torch.save.")
        needed = spec.nbytes + len(json.dumps({key: _entry(spec, max_part_size)}))
        if groups[-1] and size + needed > max_part_size:
            groups.append({})
            size = empty_size
        groups[-1][key] = spec
        size += needed
    return groups


def header_bytes(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str] = {}) -> bytes:
    """All that comes before the data of these tensors, which follow in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for key, spec in specs.items():
        entries[key] = _entry(spec, start)
        start += spec.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _entry(spec: TensorSpec, start: int) -> dict[str, object]:
    return {"dtype": _DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": (start, start + spec.nbytes)}
