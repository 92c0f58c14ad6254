"""A dense tensor that is a slice of a flat byte buffer."""

import copy
import weakref
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage

from .._compat import OpOverload, make_subclass
from .base import TensorSubclass, aten
from .geometry import ViewGeometry, contiguous_strides


def span(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> int:
    """Return the bytes from the start of a tensor's first element to the end of its last."""
    return ViewGeometry(tuple(shape), tuple(stride), 0).end * dtype.itemsize


def tensor_on(
    storage: UntypedStorage, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, offset: int = 0
) -> Tensor:
    """Return a plain tensor that starts `offset` bytes into `storage`."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset // dtype.itemsize, shape, stride)


def carve(buffer: Tensor, offset: int, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a plain tensor on some bytes of `buffer`, whose storage covers only those bytes.

    `torch.save` and `deepcopy` take whole storages, and the first refuses one that is seen as two dtypes.
    """
    nbytes = span(shape, stride, dtype)
    if not nbytes:
        return torch.empty_strided(shape, stride, dtype=dtype, device=buffer.device)
    start = int(buffer.storage_offset()) + offset
    return tensor_on(buffer.untyped_storage()[start : start + nbytes], shape, stride, dtype)


class FlatView(TensorSubclass):
    """A dense tensor that knows its offset in a flat buffer. Make one with `of`, or take it from a `FlatBuffer`.

    Views of it are FlatViews. Copies, results and pickles are plain tensors that hold only its own bytes.
    """

    # Weak, because dcp.async_save copies every attribute. The storage keeps the buffer alive.
    _buffer_storage: "weakref.ref[UntypedStorage] | None"

    @staticmethod
    def __new__(cls: Any, values: Tensor, buffer_storage: Any = None) -> Any:
        # Not an empty wrapper: dispatch cannot see into the nested lists of a scatter, which reads memory directly.
        return make_subclass(cls, values)

    def __init__(self, values: Tensor, buffer_storage: "weakref.ref[UntypedStorage] | None" = None) -> None:
        self._buffer_storage = buffer_storage

    @classmethod
    def of(cls, buffer: Tensor, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Self:
        """Make a contiguous view on some bytes of a buffer.

        Args:
            buffer: A contiguous uint8 vector.
            offset: Where the view starts, in bytes. It must be aligned for `dtype`.
            shape: The view's shape.
            dtype: The view's dtype.

        Returns:
            A `FlatView` that shares memory with `buffer`.
        """
        if buffer.dtype != torch.uint8 or buffer.ndim != 1 or not buffer.is_contiguous():
            raise ValueError(
                f"A flat buffer is a contiguous uint8 vector, not {buffer.dtype} {list(buffer.shape)}. "
                "Pass buffer.contiguous().view(-1).view(torch.uint8)."
            )
        stride = contiguous_strides(shape)
        if min(shape, default=0) < 0 or not 0 <= offset <= len(buffer) - span(shape, stride, dtype):
            raise ValueError(
                f"{dtype} {list(shape)} at offset {offset} does not fit in a buffer of {len(buffer)} bytes. "
                "Check the offset and the shape."
            )
        if (buffer.storage_offset() + offset) % dtype.itemsize:
            raise ValueError(f"Offset {offset} is misaligned for {dtype}. Use a multiple of {dtype.itemsize}.")
        return cls._within(buffer, carve(buffer, offset, shape, stride, dtype))

    @classmethod
    def _within(cls, buffer: Tensor, values: Tensor) -> Self:
        return cls(values, weakref.ref(buffer.untyped_storage()))

    @property
    def buffer(self) -> Tensor:
        """The whole allocation that holds this tensor, as a uint8 vector."""
        storage = self._buffer_storage() if self._buffer_storage else None
        if storage is None or not 0 <= self.data_ptr() - storage.data_ptr() < storage.nbytes():
            storage = self.untyped_storage()
        return tensor_on(storage, (storage.nbytes(),), (1,), torch.uint8)

    @property
    def offset(self) -> int:
        """The offset of the first element in `buffer`, in bytes. It is 0 if there are no elements."""
        return self.data_ptr() - self.buffer.data_ptr() if self.numel() else 0

    def dense(self) -> Tensor:
        """Return a plain tensor on the same memory."""
        offset = int(self.storage_offset()) * self.itemsize
        return tensor_on(self.untyped_storage(), self.shape, self.stride(), self.dtype, offset)

    def _apply_view(self, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        def wrap(view: Tensor) -> Tensor:
            return view if view.is_conj() or view.is_neg() else FlatView(view, self._buffer_storage)

        # A view shares its base's version counter, so both or neither must be inference tensors.
        with torch.inference_mode(self.is_inference()):
            result = op(self.dense(), *args, **kwargs)
            return wrap(result) if isinstance(result, Tensor) else [wrap(view) for view in result]

    def _plain_copy(self) -> Tensor:
        values = self.dense().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        duplicate = self._plain_copy()
        duplicate.grad = copy.deepcopy(self.grad, memo)
        return duplicate

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FlatView({self.dense()!r})"


@FlatView.implements(aten.copy_.default)
def copy_(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    target, values = (side.dense() if isinstance(side, FlatView) else side for side in (destination, source))
    target.copy_(values, non_blocking)
    return destination
