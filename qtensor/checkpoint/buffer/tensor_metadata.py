"""Tensor metadata: what another process needs to rebuild a tensor as a view of a copy of the buffer."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...distributed.dtensor import local, shard_offset
from ...tensors.flat_view import carve

StateKey = tuple[str | int, ...]  # the path to a value in a nested state dict


class DenseMetadata(NamedTuple):
    offset: int  # in bytes
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class SubclassMetadata(NamedTuple):
    """The arguments of a wrapper subclass's `__tensor_unflatten__`, with metadata for its inner tensors."""

    inner: dict[str, "TensorMetadata"]
    subclass: Any
    context: Any
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class DTensorMetadata(NamedTuple):
    """One rank's shard of a DTensor. It has no device mesh, which is meaningless in another process."""

    local: "TensorMetadata"
    global_shape: torch.Size
    global_offset: tuple[int, ...]


TensorMetadata = DenseMetadata | SubclassMetadata | DTensorMetadata


def metadata_of(tensor: Any, locate: Callable[[Tensor], DenseMetadata]) -> TensorMetadata:
    """Describe a tensor, with `locate` describing each plain tensor inside it."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return locate(tensor)
    if isinstance(tensor, DTensor):
        return DTensorMetadata(metadata_of(local(tensor), locate), tensor.shape, tuple(shard_offset(tensor)))
    names, context = tensor.__tensor_flatten__()
    inner = {name: metadata_of(getattr(tensor, name), locate) for name in names}
    return SubclassMetadata(inner, type(tensor), context, tensor.shape, tensor.stride(), tensor.dtype)


def plain_tensors(tensor: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the named plain tensors that hold a tensor's data: the objects themselves, so that they can be rebound."""
    tensor = local(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        for inner in tensor.__tensor_flatten__()[0]:
            yield from plain_tensors(getattr(tensor, inner), f"{name}.{inner}")
    else:
        yield name, tensor


def view_from_metadata(metadata: TensorMetadata, memory: Tensor) -> Tensor:
    """Rebuild a tensor, or this rank's shard of a DTensor, as a view of the bytes in `memory`."""
    if isinstance(metadata, DenseMetadata):
        return carve(memory, *metadata)
    if isinstance(metadata, DTensorMetadata):
        return view_from_metadata(metadata.local, memory)
    inner = {name: view_from_metadata(part, memory) for name, part in metadata.inner.items()}
    return metadata.subclass.__tensor_unflatten__(inner, metadata.context, metadata.shape, metadata.stride)


def fqn(key: StateKey) -> str:
    return ".".join(map(str, key))
