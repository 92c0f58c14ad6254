"""The backward pass of a frozen layer, in floats: `npu_quant_matmul` has no step for each block of a gradient."""

from torch import Tensor

from ..backward import looped_backward
from .rotation import rotate


def _backward(grad: Tensor, codes: Tensor, scale: Tensor, smoothing: Tensor, rotation: int) -> Tensor:
    """Undo the rotation on the result. The weight takes the smoothing's size, so that fp16 holds the product."""
    size = smoothing.abs().amax()
    product = (grad @ (codes * (scale * size)[:, None]).to(grad.dtype)).float()
    return (rotate(product, rotation) if rotation > 1 else product) * (smoothing / size)


int8_backward = looped_backward(_backward)
