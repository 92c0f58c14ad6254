"""The int8 linear layer on Ascend NPUs, through torch_npu. Whatever its operators cannot do goes to the reference."""

from .activations import quantize_activations
from .chips import check_machine
from .linear import int8_linear
from .matmul import int8_matmul
from .prepared import forget

__all__ = ["check_machine", "forget", "int8_linear", "int8_matmul", "quantize_activations"]

DEVICE_TYPES = ("npu",)
