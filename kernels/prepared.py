"""A cache of operands derived from a weight's tensors, kept until those are modified or freed."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._compat import version_of

Value = TypeVar("Value")


class _CacheEntry(NamedTuple):
    sources: list
    versions: list[int]
    value: Any


# Keyed by storage, because dispatch makes new views of a weight on every call, and then by builder and view geometry.
_cache: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple, _CacheEntry]]" = weakref.WeakKeyDictionary()


def prepared(build: Callable[..., Value], owner: Tensor, *others: Any) -> Value:
    """Return `build(owner, *others)`, caching the latest result for as long as `owner`'s storage lives.

    The result must not share that storage, or it would keep itself alive.
    """
    entries, key = _cache.setdefault(owner.untyped_storage(), {}), (build, _geometry(owner))
    arguments = owner, *others
    sources, versions = [*map(_identity, arguments)], [*map(_version, arguments)]
    if key not in entries or _is_stale(entries[key], sources, versions):
        entries.pop(key, None)  # the old operand is freed before the new one is built
        _drop_released()
        entries[key] = _CacheEntry(sources, versions, build(*arguments))
    return entries[key].value


def forget(tensors: Iterable[Tensor]) -> None:
    """Drop every cached operand that these tensors own."""
    for tensor in tensors if _cache else ():
        _cache.pop(tensor.untyped_storage(), None)


def _geometry(tensor: Tensor) -> tuple:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.storage_offset(), tensor.shape, *strides


def _identity(argument: Any) -> Any:
    return (weakref.ref(argument.untyped_storage()), _geometry(argument)) if isinstance(argument, Tensor) else argument


def _version(argument: Any) -> int:
    return version_of(argument) if isinstance(argument, Tensor) and not argument.is_inference() else 0


def _is_stale(entry: _CacheEntry, sources: list, versions: list[int]) -> bool:
    """Whether a source was replaced or modified. Version 0 is ignored: views made in dispatch have a new counter."""
    return entry.sources != sources or any(
        new not in (0, old) for new, old in zip(versions, entry.versions, strict=True)
    )


def _drop_released() -> None:
    """Drop the entries of empty storages: FSDP frees a gathered weight by resizing its storage, which lives on."""
    for storage in [storage for storage in _cache if not storage.nbytes()]:
        del _cache[storage]
