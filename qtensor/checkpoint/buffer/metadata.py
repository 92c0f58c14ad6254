"""Tensors without their bytes: what another process needs in order to see them in a copy of the buffer."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...distributed.dtensor import local, shard_offset
from ...tensors.flat_view import carve

Key = tuple[str | int, ...]  # the way to a value in a nested state dict


class Dense(NamedTuple):
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class Wrapped(NamedTuple):
    """A wrapper subclass, in the terms of `__tensor_flatten__`."""

    inner: dict[str, "Outline"]
    subclass: Any
    context: Any
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class Shard(NamedTuple):
    """One rank's part of a DTensor. A mesh means nothing outside its processes."""

    local: "Outline"
    global_shape: torch.Size
    start: tuple[int, ...]


Outline = Dense | Wrapped | Shard


def outline(tensor: Any, locate: Callable[[Tensor], Dense]) -> Outline:
    if not hasattr(tensor, "__tensor_flatten__"):
        return locate(tensor)
    if isinstance(tensor, DTensor):
        return Shard(outline(local(tensor), locate), tensor.shape, tuple(shard_offset(tensor)))
    names, context = tensor.__tensor_flatten__()
    inner = {name: outline(getattr(tensor, name), locate) for name in names}
    return Wrapped(inner, type(tensor), context, tensor.shape, tensor.stride(), tensor.dtype)


def leaves(tensor: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """The plain tensors that hold a tensor's bytes: the very objects, so that they can be pointed elsewhere."""
    tensor = local(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        for inner in tensor.__tensor_flatten__()[0]:
            yield from leaves(getattr(tensor, inner), f"{name}.{inner}")
    else:
        yield name, tensor


def view(outline: Outline, memory: Tensor) -> Tensor:
    """The outlined tensor, or this rank's shard of it, on the bytes of `memory`."""
    if isinstance(outline, Dense):
        return carve(memory, *outline)
    if isinstance(outline, Shard):
        return view(outline.local, memory)
    inner = {name: view(part, memory) for name, part in outline.inner.items()}
    return outline.subclass.__tensor_unflatten__(inner, outline.context, outline.shape, outline.stride)


def dotted(key: Key) -> str:
    return ".".join(map(str, key))
