"""Every kernel in plain PyTorch. These run on any device, and define the results that other backends must match."""

from .adam import adam_step as adam_step
from .attention import append_states as append_states
from .attention import int8_attention as int8_attention
from .backward import int8_backward as int8_backward
from .blocks import dequantize_blocks as dequantize_blocks
from .blocks import quantize_blocks as quantize_blocks
from .linear import int8_grouped_linear as int8_grouped_linear
from .linear import int8_linear as int8_linear
from .linear import int8_matmul as int8_matmul
from .linear import int8_routed_linear as int8_routed_linear
from .linear import quantize_activations as quantize_activations
from .momentum import momentum_step as momentum_step
from .weights import dequantize_weight as dequantize_weight
