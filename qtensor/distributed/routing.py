"""The modules that can hold an Int8Weight, and their forward pass once it is sharded."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..tensors.int8.weight import Int8Weight
from .dtensor import local
from .linear import sharded_linear


def holds_sharded_int8(weight: Tensor | None) -> bool:
    return isinstance(weight, DTensor) and isinstance(local(weight), Int8Weight)


def _sharded_forward(module: Any, input: Tensor) -> Tensor:
    if isinstance(input, DTensor) and holds_sharded_int8(module.weight):
        return sharded_linear(input, module.weight, module.bias)
    return type(module).forward(module, input)


def _route_sharded_forward(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    """DTensor takes every product to be linear, and rounding is not: see `sharded_linear`."""
    is_stock = type(module).forward is nn.Linear.forward and "forward" not in vars(module)
    if is_stock and name == "weight" and holds_sharded_int8(parameter):
        module.forward = functools.partial(_sharded_forward, module)


# This sees a layer's int8 weight become a DTensor, whether it is sharded before or after it is quantized.
nn.modules.module.register_module_parameter_registration_hook(_route_sharded_forward)
