"""Operands that are derived from a weight's tensors once, and kept until those change or die."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")


class _Entry(NamedTuple):
    sources: list
    versions: list[int]
    value: Any


# By storage, because dispatch makes new views of a weight for every call. Then by what was built, and from which view.
_cache: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple, _Entry]]" = weakref.WeakKeyDictionary()


def prepared(build: Callable[..., Value], owner: Tensor, *others: Any) -> Value:
    """`build(owner, *others)`, of which the latest is kept for as long as `owner`'s memory lives.

    The result must not share that memory, or it would keep itself alive.
    """
    entries, key = _cache.setdefault(owner.untyped_storage(), {}), (build, _view(owner))
    arguments = owner, *others
    sources, versions = [*map(_identity, arguments)], [*map(_version, arguments)]
    if key not in entries or _is_stale(entries[key], sources, versions):
        entries.pop(key, None)  # the old operand is freed before the new one is built
        _drop_released()
        entries[key] = _Entry(sources, versions, build(*arguments))
    return entries[key].value


def forget(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        _cache.pop(tensor.untyped_storage(), None)


def _view(tensor: Tensor) -> tuple:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.storage_offset(), tensor.shape, *strides


def _identity(argument: Any) -> Any:
    return (weakref.ref(argument.untyped_storage()), _view(argument)) if isinstance(argument, Tensor) else argument


def _version(argument: Any) -> int:
    return argument._version if isinstance(argument, Tensor) and not argument.is_inference() else 0


def _is_stale(entry: _Entry, sources: list, versions: list[int]) -> bool:
    # A view that was made inside dispatch has a counter of its own, so a version of 0 says nothing.
    return entry.sources != sources or any(
        new not in (0, old) for new, old in zip(versions, entry.versions, strict=True)
    )


def _drop_released() -> None:
    """FSDP frees a gathered weight by shrinking its storage, which lives on."""
    for storage in [storage for storage in _cache if not storage.nbytes()]:
        del _cache[storage]
