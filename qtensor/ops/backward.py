"""The op of a frozen layer's backward pass, and the switch that makes it dequantize."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ..backend import kernel
from ..kernels.backward import float_backward
from .grouped_linear import check_offsets
from .library import FLOAT_DTYPES, FP32, INT8, INT32, define
from .linear import check_rotation, dequantize_weight
from .validation import readable, readable_or_none

_dequantizes = False  # for all threads, because autograd has its own


@contextlib.contextmanager
def dequantized_backward() -> Iterator[None]:
    """Make the backward passes that run in this block multiply by dequantized weights, and not in int8.

    Gradients are then those of the float layers that the weights stand for, at the cost of a float matmul. It holds for
    all threads, and for compiled models too, which do not compile again.
    """
    global _dequantizes
    previous, _dequantizes = _dequantizes, True
    try:
        yield
    finally:
        _dequantizes = previous


@define(
    "int8_backward(Tensor grad, Tensor? offsets, Tensor codes, Tensor scale, Tensor smoothing, int rotation) -> Tensor",
    lambda grad, offsets, codes, *_: grad.new_empty((grad.shape[0], codes.shape[-1])),
)
def int8_backward(
    grad: Tensor, offsets: Tensor | None, codes: Tensor, scale: Tensor, smoothing: Tensor, rotation: int
) -> Tensor:
    """Multiply the rows of `grad` by a stack of weights: by one, or by experts as in `int8_grouped_linear`."""
    if grad.ndim != 2 or codes.ndim != 3:
        raise ValueError(f"int8_backward takes a 2-D gradient and a 3-D weight, not {grad.ndim}-D and {codes.ndim}-D.")
    M, (N, K), device = len(grad), codes.shape[1:], grad.device
    E = 1 if offsets is None else len(codes)
    check_rotation(rotation)
    operands = (
        readable("the gradient", grad, (M, N), FLOAT_DTYPES, device),
        readable_or_none("offsets", offsets, (E,), INT32, device),
        readable("the weight", codes, (E, N, K), INT8, device),
        readable("the weight's scale", scale, (E, N), FP32, device),
        readable("smoothing", smoothing, (E, K), FP32, device),
    )
    if offsets is not None:
        check_offsets(offsets, M)
    with torch.no_grad():
        return (differentiable_backward if _dequantizes else kernel("int8_backward", device.type))(*operands, rotation)


differentiable_backward = float_backward(dequantize_weight)
