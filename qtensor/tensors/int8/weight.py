"""The weight of an int8 linear layer, with all that is needed to quantize the layer's input."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ... import _compat, ops
from ...kernels.activations import ActivationQuantizer
from ...kernels.hadamard import rotate
from ...ops.launch_cache import LaunchCache, is_traced
from .. import strict
from ..quantized import QuantizedTensor
from .fields import check_zero_point, parse_fields, stored_settings
from .format import IN, Submatrix, WeightFormat, find_submatrix, quantize_rows
from .margins import UNPLACED, Cut
from .state import SharedState, state_for_unpickled


class Int8Weight(QuantizedTensor, kind="Int8Weight", version=3):
    """A float matrix stored as int8: `weight[out, in] = codes[out, in] × scale[out] × smoothing[in]`.

    A linear layer quantizes `x × smoothing` to int8, and multiplies that by the codes in int32.
    Make one with `from_float` or `from_codes`, or let `quantize_` do it.

    A 3-D weight `[experts, out, in]` stacks the matrices of a mixture-of-experts layer. Each attribute then has a
    leading dimension of experts, and `weight[e]` is an ordinary 2-D view.

    Attributes:
        codes: int8 `[out, in]`.
        scale: fp32 `[out]`.
        smoothing: fp32 `[in]`.
        input_scale: The input's fp32 scale, or None if each token gets a symmetric scale of its own.
        zero_point: The input's int32 zero point, or None if `input_scale` is.
    """

    _dtypes = ops.FLOAT_DTYPES
    _shared: SharedState
    _own_names: tuple[str, ...]  # of the inner tensors that are not in the shared state
    scale: Tensor
    smoothing: Tensor
    input_scale: Tensor | None = None
    zero_point: Tensor | None = None

    _is_detached_from_trained = False  # see `_is_trained`

    _fast_paths: ClassVar[dict[Callable, Callable]] = {}  # by torch function. Each gives its result, or None.
    _creation_hooks: ClassVar[list[Callable[[], None]]] = []
    _unfreezing_hooks: ClassVar[list[Callable[[], object]]] = []

    def __init__(self, inner: Any, format: Any = None, dtype: Any = None, view: Any = None, **attributes: Any) -> None:
        if not isinstance(inner, Tensor):
            own = dict(inner)
            margins = own.pop("margins", None)
            shared = SharedState(format, margins, was_cut=format.cut is not None)
            vars(self).update(own, _own_names=tuple(own), _view=view, _shared=shared)
        self._launches = LaunchCache(depth=4)
        for hook in self._creation_hooks:
            hook()

    @property
    def _format(self) -> WeightFormat:
        return self._shared.format

    @property
    def _inner_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return self._own_names if self._shared.margins is None else (*self._own_names, "margins")

    @property
    def margins(self) -> Tensor | None:
        """The codes that complete the first and the last rotation block, if the input channels cut through them."""
        return self._shared.margins

    def _share_state(self, other: Self) -> None:
        self._shared = other._shared

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        *,
        input_scale: Tensor | float | None = None,
        zero_point: Tensor | int = 0,
        smoothing: Tensor | None = None,
        rotation: int = 1,
        transposed: bool = False,
    ) -> Self:
        """Quantize a float weight, with a symmetric scale for each output channel.

        Args:
            weight: An fp32, bf16 or fp16 `[out, in]` matrix, or `[experts, out, in]`. Experts share a scale, zero point
                or smoothing that has no dimension for them.
            input_scale: The static scale of the layer's input. By default each token gets its own.
            zero_point: The input's zero point, from −128 to 127. It is used only with `input_scale`.
            smoothing: `[in]` factors that multiply the input and divide the weight. By default, ones.
            rotation: The block size of a Hadamard rotation of the input channels: a power of two, or 1 for none.
            transposed: Whether the last two dimensions of `weight` are `[in, out]`.

        Returns:
            An `Int8Weight` with the shape and dtype of `weight`.
        """
        if weight.ndim not in (2, 3) or weight.dtype not in ops.FLOAT_DTYPES or not weight.numel():
            raise ValueError(
                "An Int8Weight is made from an fp32, bf16 or fp16 matrix, or a stack of them, "
                f"not {weight.dtype} {list(weight.shape)}."
            )
        ops.check_rotation(rotation)
        matrix = weight.detach().mT if transposed else weight.detach()
        smoothing = torch.ones(matrix.shape[IN]) if smoothing is None else smoothing
        smoothing = _for_each_expert(smoothing.to(weight.device, torch.float32), matrix)
        return cls.from_codes(
            *quantize_rows(matrix, smoothing, rotation),
            input_scale=input_scale,
            zero_point=zero_point,
            smoothing=smoothing,
            rotation=rotation,
            transposed=transposed,
            dtype=weight.dtype,
        )

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scale: Tensor,
        *,
        input_scale: Tensor | float | None = None,
        zero_point: Tensor | int = 0,
        smoothing: Tensor | None = None,
        rotation: int = 1,
        transposed: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> Self:
        """Wrap a weight that is quantized already.

        Args:
            codes: int8 `[out, in]` or `[experts, out, in]`.
            scale: fp32 `[out]` or `[experts, out]`.
            input_scale: As in `from_float`.
            zero_point: As in `from_float`.
            smoothing: The fp32 `[in]` factors that the weight was divided by. By default, ones.
            rotation: The block size of the Hadamard rotation that was applied to the weight, or 1 for none.
            transposed: Whether the result is `[in, out]`. The codes are `[out, in]` either way.
            dtype: The float dtype that the result reports.

        Returns:
            An `Int8Weight` that shares memory with `codes` and `scale`.
        """
        format = WeightFormat(transposed, rotation, codes.shape[IN] if rotation > 1 else 0)
        fields = {"codes": codes, "scale": scale} | stored_settings(format, dtype)
        smoothing = scale.new_ones(codes.shape[IN:]) if smoothing is None else smoothing
        fields["smoothing"] = _for_each_expert(smoothing, codes).clone(memory_format=torch.contiguous_format)
        if input_scale is not None:
            check_zero_point(zero_point)
            for name, value in {"input_scale": input_scale, "zero_point": zero_point}.items():
                vector = torch.as_tensor(value).to(codes.device, format.inner[name].dtype).reshape(-1)
                fields[name] = vector.repeat(len(codes) if codes.ndim == 3 and len(vector) == 1 else 1)
        return cls._from_stored_fields(fields)

    @property
    def rotation(self) -> int:
        """The block size of the Hadamard rotation of the input channels, or 1 for none. `copy_` brings it along."""
        return self._format.rotation

    @property
    def transposed(self) -> bool:
        """Whether this tensor is `[in, out]`."""
        return (self._submatrix() or self._format).transposed

    @property
    def is_static(self) -> bool:
        """Whether the layer's input has one fixed scale, and not one for each token."""
        return self.input_scale is not None

    def quantize_input(self, x: Tensor) -> Tensor:
        """Quantize a static layer's input ahead of the layer, for example to send it between ranks.

        Args:
            x: The float input, `[..., in]`.

        Returns:
            int8 codes of the same shape. The layer takes them in place of `x`, and gives the same output.
        """
        weight = self._as_base()
        if weight is None or not self.is_static:
            raise ValueError("quantize_input needs a static input scale. Quantize the model with Int8StaticConfig.")
        if weight._format.grouped:
            raise ValueError("Each expert quantizes its input differently. Call quantize_input on one: weight[index].")
        weight._check_uncut()
        return ops.quantize_activations(x.reshape(-1, x.shape[-1]), *weight._quantizer)[0].view(x.shape)

    def dequantize(self) -> Tensor:
        """Return the values as a new plain tensor of this one's shape and dtype."""
        weight = self._as_base() if self.dtype in ops.FLOAT_DTYPES and not is_traced() else None  # a compiler fuses it
        if weight is None or weight.shape != self.shape:
            return super().dequantize()
        whole = weight._whole_blocks()
        values = ops.dequantize_weight(whole.codes, whole.scale, whole.smoothing, whole.rotation, self.dtype)
        return weight._own_channels(values).permute(weight._format.axes).contiguous()

    dense = dequantize

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        for hook in self._unfreezing_hooks if requires_grad else ():
            hook()
        return super().requires_grad_(requires_grad)

    @property
    def _is_trained(self) -> bool:
        """Whether this is an unfrozen weight that holds a gradient, or the `.detach()` or `.data` of one."""
        if self.requires_grad:
            return self.is_leaf and self.grad is not None
        return self._is_detached_from_trained and not isinstance(self, torch.nn.Parameter)

    @property
    def _is_stale(self) -> bool:
        """Whether the values have changed since the input's scale was measured."""
        return self.is_static and self._shared.inexact_edits is not None

    def _map_inner(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Self:
        result = super()._map_inner(function, dtype)
        shared = result._shared
        shared.was_cut, shared.inexact_edits = self._shared.was_cut, self._shared.inexact_edits
        shared.clipped = None if self._shared.clipped is None else function(self._shared.clipped)
        return result

    @property
    def _quantizer(self) -> ActivationQuantizer:
        return ActivationQuantizer(self.smoothing, self._format.rotation, self.input_scale, self.zero_point)

    def _check_unmixed(self) -> None:
        if self._format.is_mixed:
            raise ValueError(
                f"Only a part of this Int8Weight, which has rotation={self.rotation}, was overwritten from one with "
                "another rotation. Copy or load the rest too, or copy that part's .dequantize()."
            )

    def _check_uncut(self) -> None:
        self._check_unmixed()
        if self._format.is_cut:
            raise ValueError(
                f"These {self.codes.shape[IN]} input channels of a rotated Int8Weight cut through a block of "
                f"{self.rotation}, and need the other channels for this. Use the whole weight, or quantize with "
                "rotate=False or with a block size that divides the shards."
            )

    def _whole_blocks(self) -> Self:
        """Return the base tensor, or if it is cut, a copy of the blocks that it touches, with zeros in its margins."""
        self._check_unmixed()
        cut = self._format.cut
        if cut is None or self.margins is None:
            self._check_uncut()
            return self
        inner = self._inner
        inner["codes"] = cut.add_margins(self.codes, inner.pop("margins"))
        inner["smoothing"] = cut.widen(self.smoothing)
        return type(self)(inner, self._format._replace(cut=None), self.dtype)

    def _in_whole_blocks(self, x: Tensor) -> tuple[Tensor, Self]:
        """Return an input and a weight with the same product as `x` and this base tensor, which the kernels take."""
        cut = self._format.cut
        return x if cut is None else cut.widen(x), self._whole_blocks()

    def _own_channels(self, values: Tensor) -> Tensor:
        """Return this base tensor's part of values for its `_whole_blocks`."""
        return values if self._format.cut is None else self._format.cut.narrow(values)

    def _submatrix(self) -> Submatrix | None:
        return find_submatrix(self._geometry, self._format.base_shape(self.codes), self._format.transposed)

    def _expert(self, index: int) -> Self:
        """Return one matrix of the base tensor as a base tensor on the same memory."""
        inner = {name: torch.atleast_1d(tensor[index]) for name, tensor in self._inner.items()}
        return type(self)(inner, self._format._replace(grouped=False), self.dtype)

    def _part(self, index: Sequence[Any], transposed: bool = False) -> Self:
        """Return what belongs to `codes[index]`, where the index is slices, as a base tensor on the same memory."""
        width = self.codes.shape[IN]
        format = self._format.of_columns(index[IN], width)._replace(transposed=transposed)
        inner = format.inner.select(self._inner, index)
        if index[IN] != slice(0, width):
            inner.pop("margins", None)
            if format.cut is not None and format.cut != UNPLACED:
                rows = tuple(index[-self.codes.ndim : IN])
                codes = self.codes[rows]
                margins = codes[..., :0] if self.margins is None else self.margins[rows]
                cut = self._format.cut or Cut(0, 0, 0)
                inner["margins"] = cut.margins_of_part(codes, margins, index[IN], format.cut)
        return type(self)(inner, format, self.dtype)

    def _as_base(self) -> Self | None:
        """Return this view as a base tensor on the same memory, for reading, or None if it is not a submatrix."""
        if self._view is None:
            return self
        submatrix = self._submatrix()
        if submatrix is None:
            return None
        slices, transposed, experts = submatrix
        whole = self._expert(experts) if isinstance(experts, int) else self
        if self.numel() != whole.codes.numel() or not self.numel():
            base = whole._part((experts, *slices), transposed)
        else:
            base = type(self)(whole._inner, whole._format._replace(transposed=transposed), self.dtype)
        if base.codes.shape[IN] == self.codes.shape[IN]:
            base._shared.was_cut = self._shared.was_cut
        base._shared.inexact_edits = self._shared.inexact_edits
        return base

    def _dequantize_rows(self, rows: slice) -> Tensor:
        codes = self._whole_blocks().codes
        if self._format.grouped:
            values = self._own_channels(rotate(codes[rows] * self.scale[rows, :, None], self.rotation))
            return (values * self.smoothing[rows, None]).permute(self._format.axes).flatten(1).contiguous()
        outputs, inputs = (slice(None), rows) if self._format.transposed else (rows, slice(None))
        if self.rotation == 1:
            values = codes[outputs, inputs] * self.scale[outputs, None]
        else:
            values = self._own_channels(rotate(codes[outputs] * self.scale[outputs, None], self.rotation))[:, inputs]
        values = values * self.smoothing[inputs]
        return (values.T if self._format.transposed else values).contiguous()

    def _compact(self) -> Tensor:
        weight = self._as_base()
        if weight is None:
            strict.check_fallback("A copy", self)
            return self.dequantize()
        return weight._map_inner(lambda inner: inner.clone(memory_format=torch.contiguous_format))

    @property
    def _is_packable(self) -> bool:
        return self._submatrix() is not None

    def _canonical(self) -> Self:
        weight = self._as_base()
        assert weight is not None
        weight._check_unmixed()
        return weight

    def _zeros(self, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The zeros keep the scales that fit their size, so that a slice of this weight can fill them."""
        base = self._as_base()
        like = self if base is None else base
        if len(size) != like.codes.ndim or dtype not in self._dtypes:
            return torch.zeros(size, dtype=dtype, device=device)
        codes_shape = like._format.permute(size)
        is_as_wide = codes_shape[IN] == like.codes.shape[IN]
        format = like._format._replace(is_mixed=False) if is_as_wide else like._format.as_whole(codes_shape[IN])
        inner = {}
        for name in like._own_names:
            tensor, spec = getattr(like, name), format.inner[name]
            if name != "codes" and tensor.shape == spec.shape(codes_shape) and not tensor.is_meta:
                inner[name] = tensor.to(device, copy=True)
            else:
                inner[name] = tensor.new_full(spec.shape(codes_shape), spec.padding, device=device)
        if is_as_wide and like.margins is not None:
            inner["margins"] = like.margins.new_zeros((*codes_shape[:IN], like.margins.shape[IN]), device=device)
        if like.input_scale is not None and (like.is_meta or like.input_scale.shape != inner["input_scale"].shape):
            inner["input_scale"].fill_(torch.nan)  # unknown, and no guess would be safe
        return type(self)(inner, format, dtype)

    @property
    def _stored_version(self) -> int:
        if self.margins is not None:  # which version 3 added, as version 2 added experts
            return 3
        return 2 if self._format.grouped else 1

    def _stored_fields(self) -> dict[str, Any]:
        self._check_unmixed()
        return self._inner | stored_settings(self._format, self.dtype)

    @classmethod
    def _from_stored_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(*parse_fields(fields))

    def _finish_unpickling(self) -> None:
        self._shared = state_for_unpickled(self.codes, self._shared)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        fast_path = cls._fast_paths.get(function)
        if fast_path is not None and len(args) > 1:
            result = fast_path(*args, **kwargs)
            if result is not None:
                return result
        with _compat.no_torch_function():
            return function(*args, **kwargs)

    def _stable_hash_for_caching(self) -> str:
        """Return torch.compile's cache key: everything about this tensor but its values."""
        inner = [(name, tensor.shape, tensor.stride()) for name, tensor in self._inner.items()]
        return repr((self._kind, inner, self._format, self._view, self.dtype, self.device, self.requires_grad))


def _for_each_expert(smoothing: Tensor, weight: Tensor) -> Tensor:
    return smoothing.expand(len(weight), -1) if weight.ndim == 3 and smoothing.ndim == 1 else smoothing
