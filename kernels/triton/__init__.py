"""Triton kernels for CUDA and ROCm. With TRITON_INTERPRET=1 they run on CPU tensors instead, slowly."""

from ..activations import unfused_linear
from .activations import quantize_activations
from .adam import adam_step, plan_adam_step
from .blocks import dequantize_blocks, quantize_blocks
from .matmul import int8_matmul
from .runtime import DEVICE_TYPES, check_machine

__all__ = [
    "DEVICE_TYPES",
    "adam_step",
    "check_machine",
    "dequantize_blocks",
    "int8_linear",
    "int8_matmul",
    "plan_adam_step",
    "quantize_activations",
    "quantize_blocks",
]

int8_linear = unfused_linear(quantize_activations, int8_matmul)
