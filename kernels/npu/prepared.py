"""Operands that are derived from a weight's tensors once, and kept until those change or die."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")

# By storage, because dispatch makes new views of a weight for every call. Then by what was built, and from which view.
_cache: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple, tuple[list, Any]]]" = weakref.WeakKeyDictionary()


def prepared(build: Callable[..., Value], owner: Tensor, *others: Any) -> Value:
    """`build(owner, *others)`, of which the latest is kept for as long as `owner`'s memory lives.

    The result must not share that memory, or it would keep itself alive.
    """
    entries, key = _cache.setdefault(owner.untyped_storage(), {}), (build, _view(owner))
    stamps = [_stamp(argument) if isinstance(argument, Tensor) else argument for argument in (owner, *others)]
    entry = entries.get(key)
    if entry is None or entry[0] != stamps:
        del entry  # the stale operand is freed before the new one is built
        entries.pop(key, None)
        _drop_released()
        entry = entries[key] = stamps, build(owner, *others)
    return entry[1]


def forget(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        _cache.pop(tensor.untyped_storage(), None)


def _view(tensor: Tensor) -> tuple:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.storage_offset(), tensor.shape, *strides


def _stamp(tensor: Tensor) -> tuple:
    version = None if tensor.is_inference() else tensor._version
    return weakref.ref(tensor.untyped_storage()), _view(tensor), version


def _drop_released() -> None:
    """FSDP frees a gathered weight by shrinking its storage, which lives on."""
    for storage in [storage for storage in _cache if not storage.nbytes()]:
        del _cache[storage]
