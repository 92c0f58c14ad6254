"""numba kernels, compiled for the host's vector units."""

from .attention.append import append_states as append_states
from .attention.launch import int8_attention as int8_attention
from .gemm.activations import quantize_activations as quantize_activations
from .gemm.backward import int8_backward as int8_backward
from .gemm.linear import int8_grouped_linear as int8_grouped_linear
from .gemm.linear import int8_linear as int8_linear
from .gemm.linear import int8_matmul as int8_matmul
from .gemm.linear import int8_routed_linear as int8_routed_linear
from .gemm.linear import plan_int8_linear as plan_int8_linear
from .gemm.linear import plan_int8_linears as plan_int8_linears
from .gemm.weights import dequantize_weight as dequantize_weight
from .optim.adam import adam_step as adam_step
from .optim.adam import plan_adam_step as plan_adam_step
from .optim.blocks import dequantize_blocks as dequantize_blocks
from .optim.blocks import quantize_blocks as quantize_blocks
from .optim.momentum import momentum_step as momentum_step
from .optim.momentum import plan_momentum_step as plan_momentum_step

DEVICE_TYPES = ("cpu",)
