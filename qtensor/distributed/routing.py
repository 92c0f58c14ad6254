"""Routing the forward pass of an `nn.Linear` to `sharded_linear`, once its int8 weight is a DTensor.

DTensor offers its local tensors no way to take over an op, and a weight can reach a module by plain assignment. So a
parameter registration hook watches for that. It is installed only when an Int8Weight is made under a process group.
"""

import functools
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..tensors.int8.weight import Int8Weight
from .dtensor import local
from .linear import sharded_linear


def is_sharded_int8(weight: Tensor | None) -> bool:
    return isinstance(weight, DTensor) and isinstance(local(weight), Int8Weight)


def _sharded_forward(module: Any, input: Tensor) -> Tensor:
    if isinstance(input, DTensor) and is_sharded_int8(module.weight):
        return sharded_linear(input, module.weight, module.bias)
    return type(module).forward(module, input)


def _route(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    is_stock = type(module).forward is nn.Linear.forward and "forward" not in vars(module)
    if is_stock and name == "weight" and is_sharded_int8(parameter):
        module.forward = functools.partial(_sharded_forward, module)


def _install_hook_if_distributed() -> None:
    """Wrapping a weight in a DTensor, or that in a Parameter, makes a new Int8Weight, so this always runs in time."""
    if dist.is_initialized():
        Int8Weight._creation_hooks = []
        nn.modules.module.register_module_parameter_registration_hook(_route)


Int8Weight._creation_hooks.append(_install_hook_if_distributed)
