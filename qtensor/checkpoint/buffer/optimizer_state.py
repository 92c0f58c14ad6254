"""Creating an optimizer's state ahead of its first step, and keeping it in the flat buffer."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..._compat import dtensor_spec, private
from ...distributed.dtensor import local
from ...optim.base import Optimizer8bit
from ...tensors.flat_view import FlatView
from ...tensors.quantized import QuantizedTensor
from .tensor_metadata import DenseMetadata, metadata_of, plain_tensors

init_adam_state = private("torch.optim:Adam._init_group")


def needs_state(optimizer: Optimizer, param: Tensor) -> bool:
    """Whether state is missing and can be created now. Other optimizers' state may depend on the first gradient."""
    can_create = isinstance(optimizer, Optimizer8bit) or type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return can_create and param.requires_grad and not optimizer.state.get(param)


@torch.no_grad()
def create_state(optimizer: Any, params: Sequence[Tensor]) -> None:
    """Create state without a step, which would count towards the bias correction."""
    if isinstance(optimizer, Optimizer8bit):
        optimizer._initialize_state()
        return
    groups = {param: group for group in optimizer.param_groups for param in group["params"]}
    for param in params:
        grad = param.grad
        param.grad = torch.zeros_like(param, dtype=getattr(param, "grad_dtype", None))
        try:
            init_adam_state(optimizer, groups[param] | {"params": [param]}, [], [], [], [], [], [])
        finally:
            param.grad = grad


def rewrap_state(optimizers: Sequence[Optimizer], wrap_dense: Callable[[Tensor], Tensor]) -> None:
    """Replace the state tensors of qtensor's optimizers with detached aliases, which keep no old base tensor alive.

    Other optimizers keep their tensors: they may hold references to them, and would dispatch each op in Python.
    """
    ours = (optimizer for optimizer in optimizers if isinstance(optimizer, Optimizer8bit))
    for state in (state for optimizer in ours for state in optimizer.state.values() if isinstance(state, dict)):
        state |= {key: _rewrap(value, wrap_dense) for key, value in state.items() if isinstance(value, Tensor)}


def _rewrap(value: Tensor, wrap_dense: Callable[[Tensor], Tensor]) -> Tensor:
    if isinstance(value, DTensor):
        return DTensor(_rewrap(local(value), wrap_dense), dtensor_spec(value), requires_grad=False)
    if isinstance(value, QuantizedTensor):
        return value._map_inner(Tensor.detach)
    plain = value.dense() if isinstance(value, FlatView) else value.detach()
    return wrap_dense(plain) if plain.ndim else plain


def register_in_place_load(optimizer: Optimizer, hooks: ExitStack) -> None:
    """Make `load_state_dict` copy into the existing state until `hooks` is closed. PyTorch's replaces the tensors."""
    previous: dict[Any, Any] = {}

    def remember(optimizer: Optimizer, _: dict[str, Any]) -> None:
        previous.clear()
        previous.update(optimizer.state)

    @torch.no_grad()
    def copy_back(optimizer: Optimizer) -> None:
        for param, state in optimizer.state.items():
            if isinstance(state, dict):
                for key, loaded in state.items():
                    own = previous.get(param, {}).get(key)
                    if _same_metadata(own, loaded):
                        for (_, ours), (_, theirs) in zip(plain_tensors(own), plain_tensors(loaded), strict=True):
                            ours.copy_(theirs)
                        state[key] = own
        previous.clear()

    if not isinstance(optimizer, Optimizer8bit):  # which loads in place already
        hooks.enter_context(optimizer.register_load_state_dict_pre_hook(remember))
        hooks.enter_context(optimizer.register_load_state_dict_post_hook(copy_back, prepend=True))


def _same_metadata(first: Any, second: Any) -> bool:
    """Whether two values are tensors that differ at most in their data, addresses and strides."""

    def describe(plain: Tensor) -> DenseMetadata:
        return DenseMetadata(0, plain.shape, (), plain.dtype)

    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return first.device == second.device and metadata_of(first, describe) == metadata_of(second, describe)
