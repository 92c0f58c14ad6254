"""Triton kernels for CUDA and ROCm. With TRITON_INTERPRET=1 they run on CPU tensors instead, slowly."""

from .activations import quantize_activations as quantize_activations
from .adam import adam_step as adam_step
from .adam import plan_adam_step as plan_adam_step
from .append import append_states as append_states
from .append import plan_append_states as plan_append_states
from .attention import int8_attention as int8_attention
from .attention import plan_int8_attention as plan_int8_attention
from .backward import int8_backward as int8_backward
from .blocks import dequantize_blocks as dequantize_blocks
from .blocks import quantize_blocks as quantize_blocks
from .grouped import int8_grouped_linear as int8_grouped_linear
from .grouped import int8_routed_linear as int8_routed_linear
from .grouped import plan_int8_grouped_linear as plan_int8_grouped_linear
from .grouped import plan_int8_routed_linear as plan_int8_routed_linear
from .linear import int8_linear as int8_linear
from .linear import plan_cast_int8_linear as plan_cast_int8_linear
from .linear import plan_int8_linear as plan_int8_linear
from .linear import plan_int8_linears as plan_int8_linears
from .matmul import int8_matmul as int8_matmul
from .momentum import momentum_step as momentum_step
from .momentum import plan_momentum_step as plan_momentum_step
from .runtime import DEVICE_TYPES as DEVICE_TYPES
from .runtime import check_machine as check_machine
from .weights import dequantize_weight as dequantize_weight
