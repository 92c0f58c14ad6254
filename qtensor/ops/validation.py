"""Validating tensors before a kernel takes their raw pointers. Every operand of every kernel is checked here.

A tensor can lack the memory that its shape promises: its storage may be freed or shrunk, a ZeroTensor has none, and a
lazily negated view holds other values than it stands for. A cached launch is repeated only on operands that the
launch cache finds indistinguishable from those that passed here.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._compat import private

_is_zero_tensor = private("torch:Tensor._is_zerotensor")


def readable(
    name: str, tensor: Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> Tensor:
    """Check an operand that a kernel reads, and return it, or a copy if its values are not yet in memory."""
    _check_metadata(name, tensor, shape, dtypes, device)
    if _is_zero_tensor(tensor):
        return torch.zeros(shape, dtype=tensor.dtype, device=device)
    check_storage(name, tensor)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def readable_or_none(name: str, tensor: Tensor | None, *expected: Any) -> Tensor | None:
    return None if tensor is None else readable(name, tensor, *expected)


def check_writable(
    name: str, tensor: Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    """Check an operand that a kernel writes in place."""
    _check_metadata(name, tensor, shape, dtypes, device)
    if _is_zero_tensor(tensor) or tensor.is_neg() or _overlaps_itself(tensor):
        raise ValueError(
            f"{name} of shape {list(shape)} is an expanded, negated or all-zero view, so it has no memory location "
            "of its own for each element to write to. Replace it with its clone()."
        )
    check_storage(name, tensor)


def check_storage(name: str, tensor: Tensor) -> None:
    if not tensor.numel() or tensor.is_meta:
        return
    needed, size = tensor.storage_offset() * tensor.itemsize + _extent(tensor), tensor.untyped_storage().nbytes()
    if size < needed or not tensor.data_ptr():
        raise ValueError(
            f"The storage of {name} of shape {list(tensor.shape)} has been freed or shrunk: it needs {needed} bytes. "
            "Reallocate and refill it first."
        )


def _check_metadata(
    name: str, tensor: Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        raise ValueError(f"{name} is a {'nested' if tensor.is_nested else tensor.layout} tensor, but must be dense.")
    if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != device:
        raise ValueError(
            f"{name} is {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}, "
            f"but must be {' or '.join(map(str, dtypes))} of shape {list(shape)} on {device}."
        )


def _extent(tensor: Tensor) -> int:
    """The bytes from the start of a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _overlaps_itself(tensor: Tensor) -> bool:
    """Whether some dimension's stride fails to step over all that the smaller strides cover."""
    if tensor.is_contiguous():
        return False
    covered = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= covered:
            return True
        covered += (size - 1) * stride
    return False


class Footprint(NamedTuple):
    """The address ranges that some tensors occupy. All devices share one address space, so at worst it is cautious."""

    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> "Footprint":
        ranges = [(0, 0) if tensor.is_meta else (tensor.data_ptr(), _extent(tensor)) for tensor in tensors]
        starts, lengths = np.array(ranges, dtype=np.int64).reshape(-1, 2).T
        return cls(starts, starts + lengths)

    def moved_to(self, starts: np.ndarray) -> "Footprint":
        return Footprint(starts, starts + (self.stops - self.starts))

    def sorted(self) -> "Footprint":
        """Return what `count_overlaps` searches: the starts and the stops of the non-empty ranges, each in order."""
        used = self.stops > self.starts
        return Footprint(np.sort(self.starts[used]), np.sort(self.stops[used]))

    def count_overlaps(self, ordered: "Footprint") -> np.ndarray:
        """For each of these ranges, count the ranges of a `sorted` footprint that share a byte with it."""
        begun, ended = ordered.starts.searchsorted(self.stops), ordered.stops.searchsorted(self.starts, "right")
        return np.where(self.stops > self.starts, begun - ended, 0)
