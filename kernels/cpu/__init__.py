"""numba kernels, compiled for the host's vector units."""

from .gemm.activations import quantize_activations
from .gemm.linear import int8_linear, int8_matmul, plan_int8_linear
from .optim.adam import adam_step, plan_adam_step
from .optim.blocks import dequantize_blocks, quantize_blocks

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
