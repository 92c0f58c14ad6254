"""PyTorch's global hooks that keep int8 weights out of training. Each is installed when it could first matter."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._compat import own_parameters
from ..tensors.int8.weight import Int8Weight
from ..tensors.int8.writes import untrainable
from .selection import is_int8


def _refuse_unfrozen(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for number, group in enumerate(optimizer.param_groups):
        for index, param in enumerate(group["params"]):
            if is_int8(param) and (param.requires_grad or param.grad is not None):
                place = f"Parameter {index} of group {number}, of shape {list(param.shape)},"
                raise untrainable(group["param_names"][index] if "param_names" in group else place)


def _freeze_loaded(module: nn.Module, name: str, param: nn.Parameter) -> None:
    """`load_state_dict(assign=True)`, which runs without gradients, passes on the float weight's `requires_grad`."""
    if not torch.is_grad_enabled() and is_int8(param):
        old = own_parameters(module).get(name)
        if old is not None and not is_int8(old):
            param.requires_grad_(False)


_install_optimizer_hook = functools.cache(lambda: register_optimizer_step_pre_hook(_refuse_unfrozen))
_install_parameter_hook = functools.cache(lambda: register_module_parameter_registration_hook(_freeze_loaded))


def _on_creation() -> None:
    _install_optimizer_hook()
    if torch.distributed.is_initialized():  # a DTensor is unfrozen without its shard being told
        _install_parameter_hook()


Int8Weight._creation_hooks.append(_on_creation)
Int8Weight._unfreezing_hooks.append(_install_parameter_hook)
