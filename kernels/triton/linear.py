"""The whole int8 linear layer."""

from torch import Tensor

from .activations import quantize_activations
from .matmul import int8_matmul


def int8_linear(
    x: Tensor,
    smoothing: Tensor,
    rotation: int,
    input_scale: Tensor | None,
    zero_point: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
) -> Tensor:
    x_codes, x_scale = quantize_activations(x.reshape(-1, x.shape[-1]), smoothing, rotation, input_scale, zero_point)
    output = int8_matmul(x_codes, x_scale, zero_point, codes, scale, bias, x.dtype)
    return output.view(*x.shape[:-1], codes.shape[0])
