"""The weight of an int8 linear layer, with all that is needed to quantize the layer's input."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import backend, ops
from ...distributed import fsdp, stacked_shards
from ...kernels.hadamard import rotate
from .. import pickling
from ..quantized import QuantizedTensor
from . import linear, writes


class WeightFormat(NamedTuple):
    transposed: bool  # the tensor is [in, out], as GPT-2's Conv1D keeps it. The codes are always [out, in].
    rotation: int = 1
    # A column shard of a rotated weight may end inside a block. It then has no values until it is joined to the
    # other shards, in order, and is as wide again as the weight that was rotated.
    rotated_width: int = 0
    is_cut: bool = False

    def of_columns(self, start: int, stop: int, width: int) -> "WeightFormat":
        """The format of some of the input channels, of which there are `width`."""
        if self.rotation == 1:
            return self
        aligned = not self.is_cut and start % self.rotation == 0 and (stop == width or stop % self.rotation == 0)
        return self._replace(is_cut=start < stop and not aligned and (start, stop) != (0, self.rotated_width))


class Rectangle(NamedTuple):
    """A view that is some output channels by some input channels."""

    outputs: slice
    inputs: slice
    transposed: bool


class Int8Weight(QuantizedTensor):
    """A float matrix stored as int8: `weight[out, in] = codes[out, in] × scale[out] × smoothing[in]`.

    A linear layer quantizes `x × smoothing` to int8, and multiplies that by the codes in int32. The input's step
    is `input_scale`, around `zero_point`. If those are None, each token gets a symmetric step of its own.
    With a `rotation` above 1, both factors are Hadamard-rotated in blocks of that many input channels.
    """

    _kind = "Int8Weight"
    _format: WeightFormat
    scale: Tensor
    smoothing: Tensor
    input_scale: Tensor | None = None
    zero_point: Tensor | None = None
    _plan: linear.Plan | None = None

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
        """Quantize an `[out, in]` weight, or an `[in, out]` one if `transposed`."""
        if weight.ndim != 2 or weight.dtype not in ops.FLOAT_DTYPES or not weight.numel():
            raise ValueError(
                f"An Int8Weight is made from an fp32, bf16 or fp16 matrix, not {weight.dtype} {list(weight.shape)}."
            )
        ops.check_rotation(rotation)
        matrix = weight.detach().T if transposed else weight.detach()
        smoothing = torch.ones(matrix.shape[1]) if smoothing is None else smoothing
        smoothing = smoothing.to(weight.device, torch.float32)
        return cls.from_codes(
            *writes.quantize_rows(matrix, smoothing, rotation),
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
        """Wrap `[out, in]` codes and their `[out]` scales. With `transposed`, the result is `[in, out]`."""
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
        return self._format.rotation

    @property
    def transposed(self) -> bool:
        """Whether this is `[in, out]`."""
        return self._format.transposed if (place := self._rectangle()) is None else place.transposed

    @property
    def is_static(self) -> bool:
        return self.input_scale is not None

    def quantize_input(self, x: Tensor) -> Tensor:
        """`x` as int8. The layer takes that in place of `x` and gives the same output, so send this between ranks."""
        weight = self._cropped()
        if weight is None or not self.is_static:
            raise ValueError("quantize_input needs a static input scale. Quantize the model with Int8StaticConfig.")
        weight._check_uncut()
        rows = x.reshape(-1, x.shape[-1])
        return ops.quantize_activations(rows, weight.smoothing, weight.rotation, weight.input_scale, weight.zero_point)[
            0
        ].view(x.shape)

    def _check_uncut(self) -> None:
        if self._format.is_cut:
            raise ValueError(
                f"These {self.codes.shape[1]} input channels of a rotated Int8Weight cut through a block of "
                f"{self.rotation}, so they have no values on their own. Use the whole weight, or cut between blocks."
            )

    @staticmethod
    def _base_shape(codes: Tensor, format: WeightFormat) -> Sequence[int]:
        return codes.shape[::-1] if format.transposed else codes.shape

    def _can_report(self, dtype: torch.dtype) -> bool:
        return dtype in ops.FLOAT_DTYPES

    def _rectangle(self) -> Rectangle | None:
        (size, stride, offset), (rows, columns) = self._geometry, self._base_matrix
        if len(size) != 2:
            return None
        top, left = divmod(offset, columns) if size[0] * size[1] else (0, 0)
        for flipped in (stride[0] < stride[1], stride[0] >= stride[1]):
            (height, width), (down, across) = (size[::-1], stride[::-1]) if flipped else (size, stride)
            if (height < 2 or down == max(columns, 1)) and (width < 2 or across == 1):
                if top + height > rows or left + width > columns:
                    continue
                ranges = [slice(top, top + height), slice(left, left + width)]
                outputs, inputs = ranges[::-1] if self._format.transposed else ranges
                return Rectangle(outputs, inputs, self._format.transposed != flipped)
        return None

    def _cropped(self) -> Self | None:
        """For reading: this view as a root of its own, if it is a rectangle."""
        if self._view is None:
            return self
        if (rectangle := self._rectangle()) is None:
            return None
        outputs, inputs, transposed = rectangle
        cut = {"codes": self.codes[outputs, inputs], "scale": self.scale[outputs], "smoothing": self.smoothing[inputs]}
        format = self._format.of_columns(inputs.start, inputs.stop, self.codes.shape[1])
        return type(self)(self._inner | cut, format._replace(transposed=transposed), self.dtype)

    def _dequantize_rows(self, rows: slice) -> Tensor:
        self._check_uncut()
        outputs, inputs = (slice(None), rows) if self._format.transposed else (rows, slice(None))
        if self.rotation == 1:
            values = self.codes[outputs, inputs] * self.scale[outputs, None]
        else:
            values = rotate(self.codes[outputs] * self.scale[outputs, None], self.rotation)[:, inputs]
        values = values * self.smoothing[inputs]
        return (values.T if self._format.transposed else values).contiguous()

    def _write(self, source: Tensor) -> None:
        writes.write(self, source)
        backend.forget(self._inner.values())

    def _compact(self) -> Tensor:
        if (weight := self._cropped()) is None:
            return self.dequantize()
        return weight._map_inner(lambda inner: inner.clone(memory_format=torch.contiguous_format))

    @property
    def _can_travel(self) -> bool:
        return self._rectangle() is not None

    def _regular(self) -> Self:
        weight = self._cropped()
        assert weight is not None
        return weight

    def _zeros(self, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """They keep what scales fit them, so that they can be filled from a slice of this weight."""
        like = self._cropped()
        if len(size) != 2 or not self._can_report(dtype):
            return torch.zeros(size, dtype=dtype, device=device)
        like = self if like is None else like
        outputs, inputs = size[::-1] if like._format.transposed else size
        inner = {"codes": torch.zeros((outputs, inputs), dtype=torch.int8, device=device)}
        for name, length in {"scale": outputs, "smoothing": inputs, "input_scale": 1, "zero_point": 1}.items():
            if (vector := getattr(like, name)) is not None:
                fits = len(vector) == length and not vector.is_meta
                inner[name] = vector.to(device, copy=True) if fits else vector.new_ones(length, device=device)
        if like.is_meta and like.is_static:
            inner["input_scale"].fill_(torch.nan)  # unknown, and no guess would be safe
        return type(self)(inner, like._format, dtype)

    @staticmethod
    def _stack(shards: Sequence[Tensor]) -> Tensor:
        return stacked_shards.stack(shards)

    def _stored_fields(self) -> dict[str, Any]:
        return self._inner | self._format._asdict() | {"dtype": str(self.dtype).removeprefix("torch.")}

    @classmethod
    def _from_stored_fields(cls, fields: dict[str, Any]) -> Self:
        codes, dtype = fields["codes"], getattr(torch, fields["dtype"])
        if codes.ndim != 2 or dtype not in ops.FLOAT_DTYPES:
            raise ValueError(f"An Int8Weight is an fp32, bf16 or fp16 matrix, not {dtype} {list(codes.shape)}.")
        expected = {
            "codes": (codes.shape, torch.int8),
            "scale": (codes.shape[:1], torch.float32),
            "smoothing": (codes.shape[1:], torch.float32),
        }
        if "input_scale" in fields:
            expected |= {"input_scale": ((1,), torch.float32), "zero_point": ((1,), torch.int32)}
        for name, (shape, inner_dtype) in expected.items():
            pickling.check_tensor(name, fields[name], shape, inner_dtype, codes.device)
        format = WeightFormat(*(fields[name] for name in WeightFormat._fields))
        ops.check_rotation(format.rotation)
        return cls({name: fields[name] for name in expected}, format, dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Sends a layer's product straight to the kernel: dispatching `t` and `addmm` takes longer than running it."""
        x: Any = None
        weight = bias = None
        if function is F.linear and len(args) > 1:
            x, weight, bias = args if len(args) == 3 else (*args, (kwargs or {}).get("bias"))
        elif function is torch.addmm and len(args) == 3 and not kwargs:
            bias, x, weight = args
        if isinstance(weight, cls):
            result = linear.shortcut(x, weight, bias, transposed=function is torch.addmm)
            if result is not None:
                return result
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    def _stable_hash_for_caching(self) -> str:
        """torch.compile's cache key: everything about this tensor but its values."""
        inner = [(name, tensor.shape, tensor.stride()) for name, tensor in self._inner.items()]
        return repr((self._kind, inner, self._format, self._view, self.dtype, self.device, self.requires_grad))

    def fsdp_pre_all_gather(self, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any) -> Any:
        return fsdp.before_gather(self, mesh.size(), size)

    def fsdp_post_all_gather(self, gathered: Any, metadata: Any, dtype: torch.dtype, *, out: Any = None) -> Any:
        return fsdp.after_gather(self, gathered, metadata, dtype, out)


pickling.KINDS[Int8Weight._kind] = Int8Weight
