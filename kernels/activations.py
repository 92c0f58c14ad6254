"""The parameters of the activation quantizer, which every backend's int8 linear layer takes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .hadamard import rotate

MAX_SIBLINGS = 3  # layers of one input that a launch serves
LAYER_TENSORS = 6  # the length of `LinearOperands.tensors`


class ActivationQuantizer(NamedTuple):
    """How a layer's input becomes int8: `round(transform(x) / scale) + zero_point`."""

    smoothing: Tensor  # fp32 [K]
    rotation: int = 1
    input_scale: Tensor | None = (
        None  # fp32 [1], or None to find a scale per token. The quantizer alone also takes [M].
    )
    zero_point: Tensor | None = None  # int32 [1]

    def contiguous(self) -> "ActivationQuantizer":
        static = (None if each is None else each.contiguous() for each in (self.input_scale, self.zero_point))
        return ActivationQuantizer(self.smoothing.contiguous(), self.rotation, *static)

    def transform(self, x: Tensor) -> Tensor:
        """Smooth and rotate `x`, in fp32."""
        return rotate(x.float() * self.smoothing, self.rotation)


class Int8Input(NamedTuple):
    """A layer's quantized input, which stands for `(codes − zero_point) × scale[:, None]`."""

    codes: Tensor  # int8 [M, K]
    scale: Tensor  # fp32 [M]
    zero_point: Tensor | None = None


class LinearOperands(NamedTuple):
    """The operands of `int8_linear`, but for the input."""

    quantizer: ActivationQuantizer
    codes: Tensor  # int8 [N, K]
    scale: Tensor  # fp32 [N]
    bias: Tensor | None

    @classmethod
    def of(cls, rotation: int, tensors: Sequence[Any]) -> "LinearOperands":
        codes, scale, smoothing, input_scale, zero_point, bias = tensors[:LAYER_TENSORS]
        return cls(ActivationQuantizer(smoothing, rotation, input_scale, zero_point), codes, scale, bias)

    @property
    def tensors(self) -> tuple[Any, ...]:
        """The tensors, in the order in which a planned launch takes them."""
        smoothing, _, input_scale, zero_point = self.quantizer
        return self.codes, self.scale, smoothing, input_scale, zero_point, self.bias


def unfused_linear(quantize_activations: Callable, int8_matmul: Callable) -> Callable[..., Tensor]:
    """Build a backend's `int8_linear` from its two kernels."""

    def linear(x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        x_codes, x_scale = quantize_activations(x.reshape(-1, x.shape[-1]), quantizer)
        rows = Int8Input(x_codes, x_scale, quantizer.zero_point)
        return int8_matmul(rows, codes, scale, bias, x.dtype).view(*x.shape[:-1], codes.shape[0])

    return linear
