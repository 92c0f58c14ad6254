"""Tensors that a DCP folder shares with a model's safetensors files, so that one copy serves both.

DCP's metadata gives a file and a byte range for each chunk, and the extensions that decode it. Its reader expects a
`torch.save` archive, which `RawChunk` makes from a safetensors file's raw bytes.
"""

import io
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn, Self

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

from .._compat import private
from ..io.dcp_reader import METADATA, DcpFolder
from ..io.folders import DAMAGE_HINT, file_in, parsing
from ..io.safetensors_reader import DTYPES
from ..tensors.int8.packed import unpack_weight

StreamTransformExtension: Any = private(
    "torch.distributed.checkpoint._extension:StreamTransformExtension", fallback=object
)

PACKED = "packed"  # in place of a dtype, for an int8 weight

_NAME = "qtensor.raw"
_VERSION = "1"


@dataclass(frozen=True)
class RawChunk(StreamTransformExtension):
    """How to read a range of a safetensors file. Its descriptor is `qtensor.raw/1:<dtype>:<shape>:<CRC-32>`."""

    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    checksum: int

    @staticmethod
    def registry_name() -> str:
        return _NAME

    def get_descriptor(self) -> str:
        return f"{_NAME}/{_VERSION}:{self.dtype}:{','.join(map(str, self.shape))}:{self.checksum:08x}"

    @classmethod
    def from_descriptor(cls, text: str) -> Self:
        version, *fields = text.split(":")
        if version != _VERSION:
            raise ValueError(f"A tensor is stored as version {version} of {_NAME}. Upgrade qtensor.")
        dtype, shape, checksum = fields
        return cls(dtype, tuple(map(int, shape.split(","))), int(checksum, 16))

    def transform_from(self, stream: IO[bytes]) -> IO[bytes]:
        archive = io.BytesIO()
        torch.save(self.decode(stream.read(), "A model file"), archive)
        archive.seek(0)
        return archive

    def transform_to(self, stream: IO[bytes]) -> NoReturn:
        raise TypeError(f"{_NAME} only reads. Leave it out of the writer's extensions.")

    def decode(self, content: bytes, source: object) -> Tensor:
        if not content or zlib.crc32(content) != self.checksum:
            raise ValueError(f"{source} does not match its checksum, so it is damaged. {DAMAGE_HINT}")
        data = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        if self.dtype == PACKED:
            return unpack_weight(data, f"An int8 weight in {source}").clone()  # an archive cannot hold views of `data`
        return data.view(DTYPES[self.dtype]).view(self.shape)


def read_shared(folder: Path, info: Any) -> Tensor:
    """Read and verify one of `DcpFolder.shared`, from the model folder around `folder`."""
    path = file_in(folder.parent, info.relative_path.removeprefix("../"))
    with parsing(folder / METADATA), path.open("rb") as file:
        chunk = RawChunk.from_descriptor(info.transform_descriptors[0].partition("/")[2])
        file.seek(info.offset)
        return chunk.decode(file.read(min(info.length, path.stat().st_size)), path)


def verify_shared(folder: Path, share: slice) -> None:
    """Verify a share of the chunks that a DCP folder keeps in the model folder around it."""
    distinct = {(info.relative_path, info.offset): info for info in DcpFolder(folder).shared.values()}
    for info in list(distinct.values())[share]:
        read_shared(folder, info)


def chunks_of(shape: Sequence[int], start: int, stop: int, limit: int) -> Iterator[ChunkStorageMetadata]:
    """Cut a range of a contiguous tensor's elements into consecutive chunks of at most `limit` elements."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while start < stop:
        room = min(stop - start, limit)
        offsets = [start // stride % length for stride, length in zip(strides, shape, strict=True)]
        dim = next(dim for dim, stride in enumerate(strides) if stride <= room and not start % stride)
        count = min(room // strides[dim], shape[dim] - offsets[dim])
        yield ChunkStorageMetadata(torch.Size(offsets), torch.Size([*[1] * dim, count, *shape[dim + 1 :]]))
        start += count * strides[dim]
