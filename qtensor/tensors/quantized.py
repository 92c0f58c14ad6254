"""The base of the quantized subclasses: copies, views, factories and moves.

A quantized tensor is its inner tensors, which encode a contiguous base tensor, and a view geometry on that base. So any
view op works and shares memory, although blocks and scales cannot follow it.
"""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from .. import _compat
from ..kernels.blocks import matrix_shape, row_chunks
from . import pickling
from .base import TensorSubclass, aten
from .geometry import ViewGeometry

_no_dispatch_modes = _compat.private("torch.utils._python_dispatch:_disable_current_modes")
_rebuild_parameter = _compat.private("torch._utils:_rebuild_parameter")


class QuantizedTensor(TensorSubclass):
    """A float tensor that is stored as integer codes and scales.

    A subclass is declared with its `kind` and `version` in stored files, and with `upgrades`, which maps an earlier
    version to a function that turns its stored fields into the next version's, unless that only added some.
    """

    _dtypes: ClassVar[tuple[torch.dtype, ...]]  # that it can report
    _kind: ClassVar[str]
    _format_version: ClassVar[int]
    _upgrades: ClassVar[dict[int, Callable[[dict[str, Any]], dict[str, Any]]]]

    codes: Tensor
    _is_packable: Any  # whether `_canonical` works
    _inner_names: tuple[str, ...]
    _format: Any  # a named tuple of all else that decoding needs, with `inner` (InnerSpecs) and `base_shape`
    _view: ViewGeometry | None  # None for the base tensor itself

    def __init_subclass__(cls, kind: str | None = None, version: int = 1, upgrades: Any = None) -> None:
        super().__init_subclass__()
        if kind is not None:
            cls._kind = kind
            cls._format_version = version
            cls._upgrades = upgrades or {}
            pickling.KINDS[kind] = cls

    @staticmethod
    def __new__(
        cls: Any, inner: Any, format: Any = None, dtype: Any = None, view: ViewGeometry | None = None, **attributes: Any
    ) -> Any:
        if isinstance(inner, Tensor):
            return cls._as_parameter(inner, attributes.get("requires_grad", False))
        size, stride, offset = view or ViewGeometry.contiguous(format.base_shape(inner["codes"]))
        # dcp.save clones every tensor whose storage is not `nbytes` long, and keeps all the clones until it is done.
        is_real = view is None and type(inner["codes"]) is Tensor
        nbytes = sum(tensor.nbytes for tensor in inner.values()) if is_real else None
        return _compat.make_wrapper_subclass(
            cls, size, stride, offset, dtype=dtype, device=inner["codes"].device, storage_size=nbytes
        )

    def __init__(
        self, inner: Any, format: Any = None, dtype: Any = None, view: ViewGeometry | None = None, **attributes: Any
    ) -> None:
        if not isinstance(inner, Tensor):
            vars(self).update(inner, _inner_names=tuple(inner), _format=format, _view=view)

    @classmethod
    def _as_parameter(cls, value: Tensor, requires_grad: bool) -> Tensor:
        """Serve `type(parameter)(value, requires_grad=...)`, with which a parameter is rebuilt on another device."""
        if not isinstance(value, cls):
            raise TypeError(
                f"A {value.dtype} tensor of shape {list(value.shape)} cannot take the place of an {cls.__name__}: it "
                "has no codes or scales. Offload or load the quantized model's own state dict, or quantize afterwards."
            )
        return torch.nn.Parameter(value, requires_grad)

    # What a subclass defines, beside registering with `write` below.

    def _dequantize_rows(self, rows: slice) -> Tensor:
        """Return contiguous fp32 values for some rows of the base tensor, seen as a matrix."""
        raise NotImplementedError

    def _compact(self) -> Tensor:
        """Return an exact copy in memory of its own. It is plain if this class cannot hold them."""
        raise NotImplementedError

    def _zeros(self, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return zeros in this format. They are plain if this class cannot take that size or dtype."""
        raise NotImplementedError

    def _canonical(self) -> Self:
        """Return these values, for reading, with the inner shapes that `_zeros` gives, which a receiver can predict."""
        raise NotImplementedError

    def _share_state(self, other: Any) -> None:
        """Finish making this an alias of `other`, if writes change more than the values of the inner tensors."""

    def _finish_unpickling(self) -> None:
        """Do as `_share_state` does, if the pickle has built another tensor on the same memory."""

    @property
    def _stored_version(self) -> int:
        """The oldest version that can hold this tensor, so that as many releases as possible read it."""
        return self._format_version

    def _stored_fields(self) -> dict[str, Any]:
        """Return plain tensors, numbers and strings, for `_from_stored_fields`."""
        return self._inner | self._format._asdict()

    @classmethod
    def _from_stored_fields(cls, fields: dict[str, Any]) -> Self:
        raise NotImplementedError

    # What a subclass gets.

    def dequantize(self) -> Tensor:
        """Return the values as a new plain tensor of this one's shape and dtype."""
        view = self._geometry
        rows = view.rows(self._base_matrix[1])
        return view.on(self._dequantize_rows(rows), rows.start).to(self.dtype).contiguous()

    dense = dequantize

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes of the inner tensors, which are fewer than the dtype suggests."""
        return sum(tensor.nbytes for tensor in self._inner.values())

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    @_compat.disable_dynamo  # which cannot follow a tensor whose inner ones are replaced
    def data(self, value: Tensor) -> None:
        """Replace the inner tensors too. The stock setter would take the new shape, and keep the old codes."""
        kind = type(self).__name__
        if not isinstance(value, type(self)):
            if value.shape != self.shape or value.dtype not in self._dtypes:
                raise ValueError(
                    f"An {kind} of shape {list(self.shape)} cannot become {value.dtype} {list(value.shape)} in place. "
                    "Cast or resize before quantizing, or replace the tensor with its .dequantize()."
                )
            value = self.detach().to(value.device, value.dtype, copy=True).copy_(value.detach())
        assert isinstance(value, QuantizedTensor)
        inner = value._inner
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        for name in self._inner_names:
            vars(self).pop(name, None)
        type(self).__init__(self, inner, value._format, value.dtype, value._view)
        self._share_state(value)

    @property
    def _inner(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._inner_names}

    @property
    def _base_matrix(self) -> tuple[int, int]:
        return matrix_shape(self._format.base_shape(self.codes))

    @property
    def _geometry(self) -> ViewGeometry:
        return self._view or ViewGeometry.contiguous(self._format.base_shape(self.codes))

    @property
    def _dequantizes_everything(self) -> bool:
        rows, columns = self._base_matrix
        return rows > 0 and self._geometry.rows(columns) == slice(0, rows)

    def _map_inner(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Self:
        inner = {name: function(tensor) for name, tensor in self._inner.items()}
        return type(self)(inner, self._format, dtype or self.dtype, self._view)

    def _view_at(self, view: ViewGeometry | None) -> Self:
        if view == ViewGeometry.contiguous(self._format.base_shape(self.codes)):
            view = None
        return self._alias(self._inner, view)

    def _alias(self, inner: dict[str, Tensor], view: ViewGeometry | None) -> Self:
        # A view shares its base's version counter, so both or neither must be inference tensors.
        if self.is_inference() == torch.is_inference_mode_enabled():
            alias = type(self)(inner, self._format, self.dtype, view)
        else:
            with torch.inference_mode(self.is_inference()):
                alias = type(self)(inner, self._format, self.dtype, view)
        alias._share_state(self)
        return alias

    def _apply_view(self, op: _compat.OpOverload, *args: Any, **kwargs: Any) -> Any:
        with _no_dispatch_modes(), _compat.no_torch_dispatch():
            result = op(self._geometry.as_meta(self.dtype), *args, **kwargs)
        views = [result] if isinstance(result, Tensor) else result
        rows, columns = self._base_matrix
        for view in views:
            if view.dtype != self.dtype or view.is_neg() or ViewGeometry.of(view).end > rows * columns:
                raise NotImplementedError(
                    f"{op} asks for memory that a {type(self).__name__} does not have: it stores codes, "
                    f"not {rows * columns} {self.dtype} values. Use it on .dequantize()."
                )
        aliases = [self._view_at(ViewGeometry.of(view)) for view in views]
        return aliases[0] if isinstance(result, Tensor) else aliases

    def _chunks(self) -> list[Any]:
        """Return indices that split this into chunks whose float temporaries are small."""
        return row_chunks(*matrix_shape(self.shape)) if self.ndim > 1 and self.is_contiguous() else [...]

    def share_memory_(self) -> Self:
        for tensor in self._inner.values():
            tensor.share_memory_()
        return self

    def storage(self) -> Any:
        """Raise. Code that writes a tensor's raw bytes comes here once it finds no data pointer."""
        raise RuntimeError(
            f"An {type(self).__name__} has no single storage, so it cannot be written as a plain tensor's bytes. "
            "Use qtensor.save or qtensor.export for a model, or torch.save."
        )

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        with _compat.no_torch_function():  # a compiled model's guards call this for each weight, on each call
            return list(self._inner_names), (self._format, self.dtype, self._view)

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> Self:
        return cls(inner, *context)

    def __copy__(self) -> Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(self, self.requires_grad)
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self) not in memo:
            duplicate = self.detach().clone().requires_grad_(self.requires_grad)
            if isinstance(self, torch.nn.Parameter):
                duplicate = torch.nn.Parameter(duplicate, self.requires_grad)
            duplicate.grad = copy.deepcopy(self.grad, memo)
            memo[id(self)] = duplicate
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, torch.nn.Parameter):
            return _rebuild_parameter, (self.detach(), self.requires_grad, OrderedDict())
        # A pickle holds whole storages, and torch.distributed.checkpoint cannot see that inner ones are oversized.
        is_compact = self._view is None and all(
            tensor.nbytes == tensor.untyped_storage().nbytes() for tensor in self._inner.values()
        )
        stored = self if is_compact else self.detach().clone()
        if not isinstance(stored, QuantizedTensor):
            return stored.__reduce_ex__(protocol)
        return pickling.rebuild, (self._kind, stored._stored_version, stored._stored_fields())

    def __repr__(self) -> str:  # type: ignore[override]
        settings = "".join(f", {name}={value!r}" for name, value in self._format._asdict().items())
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}'{settings})"


@QuantizedTensor.implements(aten.detach.default, aten.alias.default)  # state_dict, nn.Parameter
def detach(tensor: QuantizedTensor) -> Tensor:
    return tensor._alias(tensor._inner, tensor._view)


@QuantizedTensor.implements(aten.t.default)  # every linear layer, so it skips the meta tensor
def t(tensor: QuantizedTensor) -> Tensor:
    size, stride, offset = tensor._geometry
    return tensor._view_at(ViewGeometry(size[::-1], stride[::-1], offset)) if len(size) == 2 else NotImplemented


@QuantizedTensor.implements(_compat.UNSAFE_VIEW)  # reshape, after it has made a copy
def unsafe_view(tensor: QuantizedTensor, size: Sequence[int]) -> Tensor:
    return tensor._apply_view(aten.view.default, size)


@QuantizedTensor.implements(aten.clone.default)
def clone(tensor: QuantizedTensor, memory_format: torch.memory_format | None = None) -> Tensor:
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return NotImplemented
    return tensor._compact()


@QuantizedTensor.implements(_compat.TO_COPY)
def to_copy(tensor: QuantizedTensor, non_blocking: bool = False, **options: Any) -> Tensor:
    dtype, device = _dtype_and_device(tensor, options)
    if dtype not in tensor._dtypes:
        return NotImplemented
    source = tensor._compact() if device == tensor.device or tensor._view is not None else tensor
    if not isinstance(source, QuantizedTensor):
        return NotImplemented
    moved = source._map_inner(lambda inner: inner.to(device=device, non_blocking=non_blocking), dtype)
    return pin(moved) if options.get("pin_memory") else moved


def _dtype_and_device(tensor: Tensor, options: dict[str, Any]) -> tuple[torch.dtype, torch.device]:
    return options.get("dtype") or tensor.dtype, options.get("device") or tensor.device


@QuantizedTensor.implements(_compat.private("torch:ops.aten._pin_memory.default"))
def pin(tensor: QuantizedTensor, device: torch.device | None = None) -> Tensor:
    return tensor._map_inner(Tensor.pin_memory)


@QuantizedTensor.implements(aten.is_pinned.default)  # torch.distributed.checkpoint asks before it copies
def is_pinned(tensor: QuantizedTensor, device: torch.device | None = None) -> bool:
    return all(inner.is_pinned() for inner in tensor._inner.values())


@QuantizedTensor.implements(aten.record_stream.default)
def record_stream(tensor: QuantizedTensor, stream: torch.Stream) -> None:
    for inner in tensor._inner.values():
        inner.record_stream(stream)


@QuantizedTensor.implements(aten.is_same_size.default)  # autograd asks, and needs no values
def is_same_size(tensor: Tensor, other: Tensor) -> bool:
    return tensor.shape == other.shape


# dcp.async_save fills in the attributes of what new_empty returns: given a plain tensor, it would save garbage.
@QuantizedTensor.implements(aten.new_empty.default, aten.new_zeros.default)
def new_zeros(tensor: QuantizedTensor, size: Sequence[int], **options: Any) -> Tensor:
    zeros = tensor._zeros(size, *_dtype_and_device(tensor, options))
    return zeros.pin_memory() if options.get("pin_memory") else zeros


@QuantizedTensor.implements(aten.empty_like.default, aten.zeros_like.default)
def zeros_like(tensor: QuantizedTensor, **options: Any) -> Tensor:
    return new_zeros(tensor, tensor.shape, **options)


@functools.singledispatch
def write(destination: QuantizedTensor, source: Tensor) -> None:
    """Store a plain or quantized tensor of the same shape and device, which shares no memory with the destination."""
    raise NotImplementedError


@QuantizedTensor.implements(aten.copy_.default)
def copy_(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if isinstance(source, TensorSubclass) and not isinstance(source, QuantizedTensor):
        source = source.dense()
    if source.shape != destination.shape:
        source = source.expand(destination.shape)
    if destination.is_meta or not destination.numel():
        return destination
    if not isinstance(destination, QuantizedTensor):
        assert isinstance(source, QuantizedTensor)
        for rows in source._chunks():
            destination[rows].copy_(source[rows].dequantize())
        return destination

    view = destination._geometry
    if view.is_expanded:
        raise RuntimeError(
            f"Several elements of this {type(destination).__name__} share one memory location. clone() it first."
        )
    if isinstance(source, QuantizedTensor) and source.codes.untyped_storage() is destination.codes.untyped_storage():
        if source._geometry == view and all(map(Tensor.is_set_to, source._inner.values(), destination._inner.values())):
            return destination
        source = source._compact()
    # The host would write at once, before a download has ended.
    write(destination, source.to(destination.device, non_blocking=non_blocking and not destination.is_cpu))
    return destination
