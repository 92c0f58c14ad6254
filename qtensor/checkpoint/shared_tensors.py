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
from ..io.dcp_reader import DcpFolder
from ..io.folders import DAMAGE_HINT, file_in
from ..io.safetensors_reader import DTYPES
from ..tensors.int8.packed import unpack_weight

StreamTransformExtension: Any = private("torch.distributed.checkpoint._extension:StreamTransformExtension")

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
        data = torch.frombuffer(bytearray(self.read(stream, "A model file")), dtype=torch.uint8)
        if self.dtype == PACKED:
            tensor: Tensor = unpack_weight(data, "An int8 weight").clone()  # an archive cannot hold views of `data`
        else:
            tensor = data.view(DTYPES[self.dtype]).view(self.shape)
        archive = io.BytesIO()
        torch.save(tensor, archive)
        archive.seek(0)
        return archive

    def transform_to(self, stream: IO[bytes]) -> NoReturn:
        raise TypeError(f"{_NAME} only reads. Leave it out of the writer's extensions.")

    def read(self, stream: IO[bytes], source: object, length: int = -1) -> bytes:
        content = stream.read(length)
        if zlib.crc32(content) != self.checksum:
            raise ValueError(f"{source} does not match its checksum, so it is damaged. {DAMAGE_HINT}")
        return content


def verify_shared(folder: Path, share: slice) -> None:
    """Verify a share of the ranges that a DCP folder addresses in the model folder around it."""
    ranges = {(info.relative_path, info.offset): info for info in DcpFolder(folder).shared.values()}
    for info in list(ranges.values())[share]:
        path = file_in(folder.parent, info.relative_path.removeprefix("../"))
        chunk = RawChunk.from_descriptor(info.transform_descriptors[0].partition("/")[2])
        with path.open("rb") as file:
            file.seek(info.offset)
            chunk.read(file, path, min(info.length, path.stat().st_size))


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
