"""The weight of an int8 linear layer, with all that is needed to quantize the layer's input."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ... import _compat, ops
from ...kernels.activations import ActivationQuantizer
from ...kernels.hadamard import rotate
from ...ops.launch_cache import LaunchCache
from .. import pickling, strict
from ..callers import callers
from ..quantized import QuantizedTensor
from .format import WeightFormat, quantize_rows

# For each weight that floats have changed, how many of those edits could not be undone exactly. The key is the
# codes, which all aliases of a weight share.
edits = WeakIdKeyDictionary()


class Submatrix(NamedTuple):
    """A view that is a range of output channels by a range of input channels."""

    slices: tuple[slice, slice]  # of the codes
    transposed: bool


class Int8Weight(QuantizedTensor, kind="Int8Weight", version=1):
    """A float matrix stored as int8: `weight[out, in] = codes[out, in] × scale[out] × smoothing[in]`.

    A linear layer quantizes `x × smoothing` to int8, and multiplies that by the codes in int32.
    Make one with `from_float` or `from_codes`, or let `quantize_` do it.

    Attributes:
        codes: int8 `[out, in]`.
        scale: fp32 `[out]`.
        smoothing: fp32 `[in]`.
        input_scale: The input's fp32 scale, or None if each token gets a symmetric scale of its own.
        zero_point: The input's int32 zero point, or None if `input_scale` is.
    """

    _dtypes = ops.FLOAT_DTYPES
    _format: WeightFormat
    scale: Tensor
    smoothing: Tensor
    input_scale: Tensor | None = None
    zero_point: Tensor | None = None

    # Set on `.data`, and on its views and copies. They stand for the weight's values, and not for the layer.
    _is_data = False
    _is_data_of_trained = False

    _fast_paths: ClassVar[dict[Callable, Callable]] = {}  # by torch function. Each gives its result, or None.
    _creation_hooks: ClassVar[list[Callable[[], None]]] = []
    _unfreezing_hooks: ClassVar[list[Callable[[], None]]] = []

    def __init__(self, *args: Any, **attributes: Any) -> None:
        super().__init__(*args)
        self._launches = LaunchCache()
        for hook in self._creation_hooks:
            hook()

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
            weight: An fp32, bf16 or fp16 `[out, in]` matrix.
            input_scale: The static scale of the layer's input. By default each token gets its own.
            zero_point: The input's zero point, from −128 to 127. It is used only with `input_scale`.
            smoothing: `[in]` factors that multiply the input and divide the weight. By default, ones.
            rotation: The block size of a Hadamard rotation of the input channels: a power of two, or 1 for none.
            transposed: Whether `weight` is `[in, out]`.

        Returns:
            An `Int8Weight` with the shape and dtype of `weight`.
        """
        if weight.ndim != 2 or weight.dtype not in ops.FLOAT_DTYPES or not weight.numel():
            raise ValueError(
                f"An Int8Weight is made from an fp32, bf16 or fp16 matrix, not {weight.dtype} {list(weight.shape)}."
            )
        ops.check_rotation(rotation)
        matrix = weight.detach().T if transposed else weight.detach()
        smoothing = torch.ones(matrix.shape[1]) if smoothing is None else smoothing
        smoothing = smoothing.to(weight.device, torch.float32)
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
            codes: int8 `[out, in]`.
            scale: fp32 `[out]`.
            input_scale: As in `from_float`.
            zero_point: As in `from_float`.
            smoothing: The fp32 `[in]` factors that the weight was divided by. By default, ones.
            rotation: The block size of the Hadamard rotation that was applied to the weight, or 1 for none.
            transposed: Whether the result is `[in, out]`. The codes are `[out, in]` either way.
            dtype: The float dtype that the result reports.

        Returns:
            An `Int8Weight` that shares memory with `codes` and `scale`.
        """
        format = WeightFormat(transposed, rotation, codes.shape[-1] if rotation > 1 else 0)
        fields = {"codes": codes, "scale": scale, "dtype": str(dtype).removeprefix("torch.")} | format._asdict()
        fields["smoothing"] = scale.new_ones(codes.shape[1:]) if smoothing is None else smoothing.clone()
        if input_scale is not None:
            is_known = not isinstance(zero_point, Tensor) or (type(zero_point) is Tensor and not zero_point.is_meta)
            if is_known and not -128 <= int(zero_point) <= 127:
                raise ValueError(f"zero_point={int(zero_point)} is not an int8. Subtract 128 from one made for uint8.")
            fields["input_scale"] = torch.as_tensor(input_scale).to(codes.device, torch.float32, copy=True).reshape(1)
            fields["zero_point"] = torch.as_tensor(zero_point).to(codes.device, torch.int32, copy=True).reshape(1)
        return cls._from_stored_fields(fields)

    @property
    def rotation(self) -> int:
        """The block size of the Hadamard rotation of the input channels, or 1 for none."""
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
        weight._check_uncut()
        return ops.quantize_activations(x.reshape(-1, x.shape[-1]), *weight._quantizer)[0].view(x.shape)

    @property
    def data(self) -> Tensor:
        alias: Any = super().data
        alias._is_data, alias._is_data_of_trained = True, self._is_trained
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        QuantizedTensor.data.fset(self, value)  # type: ignore[attr-defined]

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        for hook in self._unfreezing_hooks if requires_grad else ():
            hook()
        return super().requires_grad_(requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Copy exactly, except that PEFT's `modules_to_save` gets floats: it copies a layer in order to train it."""
        caller = next((name for name, _ in callers() if not name.startswith("copy.")), None)
        if caller == "peft.utils.other.update" and isinstance(self, torch.nn.Parameter):
            return memo.setdefault(id(self), torch.nn.Parameter(self.dequantize(), self.requires_grad))
        return super().__deepcopy__(memo)

    @property
    def _is_trained(self) -> bool:
        """Whether this is an unfrozen weight that holds a gradient, or the `.data` of one."""
        return self._is_data_of_trained or (self.requires_grad and self.is_leaf and self.grad is not None)

    @property
    def _is_stale(self) -> bool:
        """Whether the values have changed since the input's scale was measured."""
        return self.is_static and self.codes in edits

    def _map_inner(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Self:
        result = super()._map_inner(function, dtype)
        if self.codes in edits:
            edits[result.codes] = edits[self.codes]
        return result

    @property
    def _quantizer(self) -> ActivationQuantizer:
        return ActivationQuantizer(self.smoothing, self._format.rotation, self.input_scale, self.zero_point)

    def _check_uncut(self) -> None:
        if self._format.is_cut:
            raise ValueError(
                f"These {self.codes.shape[1]} input channels of a rotated Int8Weight cut through a block of "
                f"{self.rotation}, so they have no values on their own. Use the whole weight, or cut between blocks."
            )

    def _submatrix(self) -> Submatrix | None:
        (size, stride, offset), (rows, columns) = self._geometry, self._base_matrix
        if len(size) != 2:
            return None
        top, left = divmod(offset, columns) if size[0] * size[1] else (0, 0)
        for flipped in (stride[0] < stride[1], stride[0] >= stride[1]):
            (height, width), (down, across) = (size[::-1], stride[::-1]) if flipped else (size, stride)
            is_dense = (height < 2 or down == max(columns, 1)) and (width < 2 or across == 1)
            if is_dense and top + height <= rows and left + width <= columns:
                slices = slice(top, top + height), slice(left, left + width)
                return Submatrix(
                    slices[::-1] if self._format.transposed else slices, self._format.transposed != flipped
                )
        return None

    def _as_base(self) -> Self | None:
        """Return this view as a base tensor on the same memory, for reading, or None if it is not a submatrix."""
        if self._view is None:
            return self
        if (submatrix := self._submatrix()) is None:
            return None
        (outputs, inputs), transposed = submatrix
        format = self._format.of_columns(inputs.start, inputs.stop, self.codes.shape[1])._replace(transposed=transposed)
        return type(self)(format.inner.select(self._inner, (outputs, inputs)), format, self.dtype)

    def _dequantize_rows(self, rows: slice) -> Tensor:
        self._check_uncut()
        outputs, inputs = (slice(None), rows) if self._format.transposed else (rows, slice(None))
        if self.rotation == 1:
            values = self.codes[outputs, inputs] * self.scale[outputs, None]
        else:
            values = rotate(self.codes[outputs] * self.scale[outputs, None], self.rotation)[:, inputs]
        values = values * self.smoothing[inputs]
        return (values.T if self._format.transposed else values).contiguous()

    def _compact(self) -> Tensor:
        if (weight := self._as_base()) is None:
            strict.check_fallback("A copy", self)
            return self.dequantize()
        return weight._map_inner(lambda inner: inner.clone(memory_format=torch.contiguous_format))

    @property
    def _is_packable(self) -> bool:
        return self._submatrix() is not None

    def _canonical(self) -> Self:
        weight = self._as_base()
        assert weight is not None
        return weight

    def _zeros(self, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The zeros keep the scales that fit their size, so that a slice of this weight can fill them."""
        if len(size) != 2 or dtype not in self._dtypes:
            return torch.zeros(size, dtype=dtype, device=device)
        like = self._canonical() if self._is_packable else self
        inner, codes_shape = {}, size[::-1] if like._format.transposed else size
        for name, tensor in like._inner.items():
            spec = like._format.inner[name]
            if name != "codes" and tensor.shape == spec.shape(codes_shape) and not tensor.is_meta:
                inner[name] = tensor.to(device, copy=True)
            else:
                inner[name] = tensor.new_full(spec.shape(codes_shape), spec.padding, device=device)
        if like.is_meta and like.is_static:
            inner["input_scale"].fill_(torch.nan)  # unknown, and no guess would be safe
        return type(self)(inner, like._format, dtype)

    def _stored_fields(self) -> dict[str, Any]:
        return super()._stored_fields() | {"dtype": str(self.dtype).removeprefix("torch.")}

    @classmethod
    def _from_stored_fields(cls, fields: dict[str, Any]) -> Self:
        codes, dtype = fields["codes"], getattr(torch, fields["dtype"])
        if codes.ndim != 2 or dtype not in ops.FLOAT_DTYPES:
            raise ValueError(f"An Int8Weight is an fp32, bf16 or fp16 matrix, not {dtype} {list(codes.shape)}.")
        format = WeightFormat(*(fields[name] for name in WeightFormat._fields))
        ops.check_rotation(format.rotation)
        specs = {name: spec for name, spec in format.inner.items() if spec.axes or "input_scale" in fields}
        for name, spec in specs.items():
            pickling.check_tensor(name, fields[name], spec.shape(codes.shape), spec.dtype, codes.device)
        return cls({name: fields[name] for name in specs}, format, dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fast_path, kwargs = cls._fast_paths.get(function), kwargs or {}
        if fast_path is not None and len(args) > 1 and (result := fast_path(*args, **kwargs)) is not None:
            return result
        with _compat.no_torch_function():
            result = function(*args, **kwargs)
        is_from_data = isinstance(result, Int8Weight) and args and isinstance(args[0], Int8Weight) and args[0]._is_data
        if is_from_data and function is not Tensor.detach:  # nn.Parameter detaches
            result._is_data = True
        return result

    def _stable_hash_for_caching(self) -> str:
        """Return torch.compile's cache key: everything about this tensor but its values."""
        inner = [(name, tensor.shape, tensor.stride()) for name, tensor in self._inner.items()]
        return repr((self._kind, inner, self._format, self._view, self.dtype, self.device, self.requires_grad))
