"""numba kernels, compiled for the host's vector units."""

from .activations import quantize_activations
from .adam import adam_step, plan_adam_step
from .blocks import dequantize_blocks, quantize_blocks
from .linear import int8_linear, int8_matmul, plan_int8_linear

__all__ = [
    "adam_step",
    "dequantize_blocks",
    "int8_linear",
    "int8_matmul",
    "plan_adam_step",
    "plan_int8_linear",
    "quantize_activations",
    "quantize_blocks",
]

DEVICE_TYPES = ("cpu",)
