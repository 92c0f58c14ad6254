"""The int8 linear layer on Ascend NPUs, through torch_npu. What its operators lack falls back to the reference."""

from .activations import quantize_activations as quantize_activations
from .backward import int8_backward as int8_backward
from .chips import check_machine as check_machine
from .grouped import int8_grouped_linear as int8_grouped_linear
from .grouped import int8_routed_linear as int8_routed_linear
from .linear import int8_linear as int8_linear
from .matmul import int8_matmul as int8_matmul

DEVICE_TYPES = ("npu",)
