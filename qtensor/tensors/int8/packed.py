"""An `Int8Weight` as one uint8 vector, which fits under the weight's own key in a safetensors file.

It is the one encoding that qtensor writes there. A reader that does not know the layout fails on the vector's shape.
"""

import json
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...io.folders import DAMAGE_HINT
from ...io.safetensors_reader import DTYPES, TensorSpec
from .. import pickling
from .weight import Int8Weight

_PREFIX = b"qtensor weight "
_MAGIC = _PREFIX + b"2"
_PREAMBLE = struct.Struct("<16sII")  # the magic, the CRC-32 of all that follows that field, and the header's length
_CHECKED_FROM = len(_MAGIC) + 4
_ALIGNMENT = 64
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def is_packed(value: Any) -> bool:
    """Whether this is a packed weight, of any version."""
    is_bytes = type(value) is Tensor and value.dtype == torch.uint8 and value.ndim == 1 and not value.is_meta
    return is_bytes and bytes(value[: len(_PREFIX)].tolist()) == _PREFIX


def packed_spec(weight: Int8Weight) -> TensorSpec:
    """Return the dtype and shape of `pack_weight(weight)`, without packing it."""
    weight = weight._canonical()
    sizes = [_PREAMBLE.size + len(_header(weight)), *(tensor.nbytes for tensor in weight._inner.values())]
    return TensorSpec(torch.uint8, (sum(map(_aligned, sizes)),))


def pack_weight(weight: Int8Weight) -> Tensor:
    """Return the weight's bytes, on the CPU."""
    weight = weight._canonical()
    header = _header(weight)
    start = _aligned(_PREAMBLE.size + len(header))
    data = torch.zeros(packed_spec(weight).shape, dtype=torch.uint8, device="cpu")
    for tensor in weight._inner.values():
        data[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        start += _aligned(tensor.nbytes)
    memory = data.numpy().data
    memory[: _PREAMBLE.size + len(header)] = _PREAMBLE.pack(_MAGIC, 0, len(header)) + header
    _PREAMBLE.pack_into(memory, 0, _MAGIC, zlib.crc32(memory[_CHECKED_FROM:]), len(header))
    return data


def joined_spec(stacks: Iterable[Int8Weight]) -> TensorSpec:
    """Return the dtype and shape of what `pack_joined` yields in all."""
    return packed_spec(_joined_on_meta(stacks))


def pack_joined(stacks: Callable[[], Iterable[Int8Weight]]) -> Iterator[Tensor]:
    """Yield in pieces the bytes of `pack_weight(torch.cat(stacks()))`. Only one of the stacks is used at a time."""
    whole = _joined_on_meta(stacks())
    header = _header(whole)

    def body() -> Iterator[Tensor]:
        yield torch.zeros(-(_PREAMBLE.size + len(header)) % _ALIGNMENT, dtype=torch.uint8, device="cpu")
        for name, tensor in whole._inner.items():
            yield from (stack._inner[name].flatten().view(torch.uint8) for stack in stacks())
            yield torch.zeros(-tensor.nbytes % _ALIGNMENT, dtype=torch.uint8, device="cpu")

    checksum = zlib.crc32((_PREAMBLE.pack(_MAGIC, 0, len(header)) + header)[_CHECKED_FROM:])
    for piece in filter(Tensor.numel, body()):
        checksum = zlib.crc32(piece.numpy().data, checksum)
    yield torch.frombuffer(bytearray(_PREAMBLE.pack(_MAGIC, checksum, len(header)) + header), dtype=torch.uint8)
    yield from body()


def check_packed(data: Tensor, name: str) -> None:
    """Raise unless a packed weight is intact, and of this version."""
    memory = data.cpu().numpy().data
    if memory[: len(_MAGIC)] != _MAGIC:
        raise ValueError(f"{name} is damaged, or was packed by a later qtensor. Upgrade qtensor.")
    if len(memory) < _PREAMBLE.size or _PREAMBLE.unpack_from(memory)[1] != zlib.crc32(memory[_CHECKED_FROM:]):
        raise ValueError(f"{name} is damaged: it does not match its checksum. {DAMAGE_HINT}")


def unpack_weight(data: Tensor, name: str) -> Int8Weight:
    """Return a weight whose codes are a view of `data`, which has passed `check_packed`."""
    try:
        end = _PREAMBLE.size + _PREAMBLE.unpack(bytes(data[: _PREAMBLE.size].tolist()))[2]
        description = json.loads(bytes(data[_PREAMBLE.size : end].tolist()))
        tensors, start = {}, _aligned(end)
        for field, dtype, shape in description["tensors"]:
            spec = TensorSpec(DTYPES[dtype], shape)
            part = data[start : start + spec.nbytes]
            # A file aligns the vector to bytes only, so wider elements are copied out.
            tensors[field] = (part if spec.dtype.itemsize == 1 else part.clone()).view(spec.dtype).view(shape)
            start += _aligned(spec.nbytes)
        weight: Any = pickling.rebuild(Int8Weight._kind, description["version"], description["settings"] | tensors)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be read. {error}") from error
    return weight


def _joined_on_meta(stacks: Iterable[Int8Weight]) -> Int8Weight:
    parts = [stack._map_inner(lambda inner: inner.to("meta")) for stack in stacks]
    experts = sum(map(len, parts))
    return parts[0]._map_inner(lambda inner: inner.new_empty(experts, *inner.shape[1:]))


def _header(weight: Int8Weight) -> bytes:
    tensors = weight._inner
    description = {
        "version": weight._stored_version,
        "settings": {name: value for name, value in weight._stored_fields().items() if name not in tensors},
        "tensors": [[name, _DTYPE_NAMES[tensor.dtype], list(tensor.shape)] for name, tensor in tensors.items()],
    }
    return json.dumps(description, sort_keys=True).encode()


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
