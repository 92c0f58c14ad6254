"""The kernels as `torch.ops.qtensor`, which tracing and compiling can see. kernels/reference defines each result."""

from . import sibling_pass
from .attention import int8_attention
from .backward import dequantized_backward, differentiable_backward, int8_backward
from .blocks import check_block_format, dequantize_blocks, quantize_blocks
from .grouped_linear import int8_grouped_linear, int8_routed_linear
from .library import FLOAT_DTYPES, PLAIN_TYPES
from .linear import MAX_IN_FEATURES, check_rotation, dequantize_weight, int8_matmul, quantize_activations
from .planned_linear import int8_linear, int8_linears
