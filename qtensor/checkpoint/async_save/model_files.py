"""A model's safetensors files, which the first worker writes from a snapshot into the folder around the checkpoint."""

import dataclasses
import functools
import io
import math
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.storage import WriteResult

from ..._compat import private
from ...io import checksums
from ...io.dcp_reader import MODEL_FILES
from ...io.safetensors_reader import DTYPES, TensorSpec
from ...io.safetensors_writer import PartWriter, part_name, size_of, write_index
from ...tensors.base import as_dense
from ...tensors.int8.packed import pack_weight, packed_spec
from ...tensors.int8.weight import Int8Weight
from ..buffer.tensor_metadata import TensorMetadata
from ..shared_tensors import PACKED, RawChunk, chunks_of
from .whole_tensors import WholeTensors

StorageInfo = private("torch.distributed.checkpoint.filesystem:_StorageInfo")

MODEL_FILES_VERSION = 1

_CHUNK_BYTES = 16 * 2**20  # a rank that resumes reads only the chunks that overlap its shard
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class FileTensor(NamedTuple):
    """A tensor of a model's file, as a view of a snapshot's tensor that is whole and contiguous."""

    source: str  # DCP's name
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_packed: bool = False  # otherwise an int8 source is dequantized


class _Range(NamedTuple):
    """Where a chunk of a snapshot's tensor lies in a model's file."""

    chunk: ChunkStorageMetadata
    raw: RawChunk
    file: str
    start: int
    length: int


@dataclasses.dataclass
class SharedTensors:
    """What DCP's metadata must say of the tensors that are in the model's files."""

    entries: dict[str, TensorStorageMetadata] = dataclasses.field(default_factory=dict)
    results: list[WriteResult] = dataclasses.field(default_factory=list)

    def add(self, name: str, whole: TensorSpec, ranges: list[_Range]) -> None:
        chunks = [each.chunk for each in ranges]
        self.entries[name] = TensorStorageMetadata(TensorProperties(whole.dtype), torch.Size(whole.shape), chunks)
        for index, (chunk, raw, file, start, length) in enumerate(ranges):
            info = StorageInfo(f"../{file}", start, length, [raw.get_descriptor()])
            self.results.append(WriteResult(MetadataIndex(name, chunk.offsets, index), length, info))


class ModelFiles(NamedTuple):
    """The files to write."""

    stems: dict[str, dict[str, FileTensor]]  # by each file's path in the model folder, without `.safetensors`
    ties: dict[str, str]  # for each further name of a source, that source
    computed: bytes  # the sources that are in no snapshot, from torch.save
    max_part_size: int
    are_shared: bool  # if False, the checkpoint keeps a copy of its own

    def write(self, folder: Path, values: Mapping[str, Any], metadata: Mapping[str, TensorMetadata]) -> SharedTensors:
        """Write the files and their list. This is a collective, whose result and errors are rank 0's."""
        sources = {tensor.source for tensors in self.stems.values() for tensor in tensors.values()}
        computed = torch.load(io.BytesIO(self.computed), weights_only=True)
        wholes = WholeTensors(sources, {**values, **computed}, metadata)
        if dist.is_initialized() and dist.get_rank():
            wholes.serve()
            return SharedTensors()
        writer = _Writer(folder, wholes, self.max_part_size)
        try:
            for stem, tensors in self.stems.items():
                writer.write(PurePosixPath(stem), tensors)
        finally:
            wholes.close()
        headers = [header_checksum(folder / name) for name in writer.records]
        listing = {"version": MODEL_FILES_VERSION, "files": writer.records, "headers": headers}
        checksums.write_manifest(folder / MODEL_FILES, listing)
        names = {name: self.ties.get(name, name) for name in values}
        return writer.shared(names) if self.are_shared else SharedTensors()


def header_checksum(path: Path) -> str:
    """This tells a file that the worker wrote, even a damaged one, from one that has replaced it."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
    return checksums.file_checksum(path, 0, 8 + length)


class _Writer:
    def __init__(self, folder: Path, wholes: WholeTensors, max_part_size: int) -> None:
        self._folder = folder
        self._wholes = wholes
        self._max_part_size = max_part_size
        self._specs: dict[str, TensorSpec] = {}
        self._ranges: dict[str, dict[torch.Size, _Range]] = defaultdict(dict)
        self.records: checksums.FileRecords = {}

    def write(self, stem: PurePosixPath, tensors: Mapping[str, FileTensor]) -> None:
        specs = {
            key: packed_spec(self._wholes.get(each.source)) if each.is_packed else TensorSpec(each.dtype, each.shape)  # type: ignore[arg-type]
            for key, each in tensors.items()
        }
        chunks = {}
        with PartWriter(
            self._folder / stem.parent, functools.partial(part_name, stem.name), specs, self._max_part_size
        ) as writer:
            for key in writer.order:
                whole = self._wholes.get(tensors[key].source)
                stored = _stored(whole, tensors[key])
                writer.append(stored)
                self._specs[tensors[key].source] = TensorSpec.of(whole)
                chunks[key] = _shared_chunks(whole, tensors[key], stored)
        write_index(self._folder / stem.parent, stem.name, writer.parts)

        for name, part in writer.parts.items():
            file = str(stem.with_name(name))
            self.records[file] = writer.records[name]
            position = self.records[file]["size"] - size_of(part)
            for key, spec in part.items():
                start = position
                for chunk, raw, length in chunks[key]:
                    self._ranges[tensors[key].source][chunk.offsets] = _Range(chunk, raw, file, start, length)
                    start += length
                position += spec.nbytes

    def shared(self, sources: Mapping[str, str]) -> SharedTensors:
        """Describe the tensors whose sources have every element in the files."""
        shared = SharedTensors()
        for name, source in sources.items():
            ranges = list(self._ranges.get(source, {}).values())
            if ranges and sum(each.chunk.sizes.numel() for each in ranges) == math.prod(self._specs[source].shape):
                shared.add(name, self._specs[source], ranges)
        return shared


def _stored(whole: Any, tensor: FileTensor) -> Tensor:
    if tensor.is_packed:
        return pack_weight(whole)
    dense = (whole.dequantize() if isinstance(whole, Int8Weight) else as_dense(whole)).contiguous()
    return dense.as_strided(tensor.shape, tensor.stride, dense.storage_offset() + tensor.offset)


def _shared_chunks(
    whole: Tensor, tensor: FileTensor, stored: Tensor
) -> list[tuple[ChunkStorageMetadata, RawChunk, int]]:
    """Cut a file's tensor into chunks of its source, each with its length in bytes. A transposed one has none."""
    if tensor.is_packed:
        chunk = ChunkStorageMetadata(torch.Size([0] * whole.ndim), whole.shape)
        return [(chunk, RawChunk(PACKED, tuple(whole.shape), zlib.crc32(stored.numpy().data)), len(stored))]
    if isinstance(whole, Int8Weight) or not (whole.ndim and stored.numel() and stored.is_contiguous()):
        return []
    width = stored.element_size()
    data = stored.as_strided((stored.numel(),), (1,)).view(torch.uint8).numpy().data
    chunks = []
    for chunk in chunks_of(whole.shape, tensor.offset, tensor.offset + stored.numel(), _CHUNK_BYTES // width):
        length = chunk.sizes.numel() * width
        raw = RawChunk(_DTYPE_NAMES[stored.dtype], tuple(chunk.sizes), zlib.crc32(data[:length]))
        chunks.append((chunk, raw, length))
        data = data[length:]
    return chunks
