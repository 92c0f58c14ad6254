"""Triton kernels for CUDA and ROCm. With TRITON_INTERPRET=1 they run on CPU tensors instead, slowly."""

from ..activations import unfused_linear
from .activations import quantize_activations as quantize_activations
from .adam import adam_step as adam_step
from .adam import plan_adam_step as plan_adam_step
from .blocks import dequantize_blocks as dequantize_blocks
from .blocks import quantize_blocks as quantize_blocks
from .matmul import int8_matmul as int8_matmul
from .runtime import DEVICE_TYPES as DEVICE_TYPES
from .runtime import check_machine as check_machine

int8_linear = unfused_linear(quantize_activations, int8_matmul)
