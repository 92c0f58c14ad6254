"""Keeping an optimizer's state in the buffer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ...distributed.dtensor import local
from ...optim.adam import Adam8bit
from ...tensors.flat_view import FlatView
from ...tensors.quantized import QuantizedTensor
from .metadata import Dense, leaves, outline


def rewrap(optimizer: Optimizer, wrap_dense: Callable[[Tensor], Tensor]) -> None:
    """Give our own optimizers new objects on the same memory. These are no views, so they keep no old memory alive.

    Other optimizers keep their objects: they may hold references to them, and would dispatch each op in Python.
    """
    if isinstance(optimizer, Adam8bit):
        for state in optimizer.state.values():
            if isinstance(state, dict):
                state |= {key: _renew(value, wrap_dense) for key, value in state.items() if isinstance(value, Tensor)}


def _renew(value: Tensor, wrap_dense: Callable[[Tensor], Tensor]) -> Tensor:
    if isinstance(value, DTensor):
        return DTensor(_renew(local(value), wrap_dense), value._spec, requires_grad=False)
    if isinstance(value, QuantizedTensor):
        return value._map_inner(Tensor.detach)
    plain = value.dense() if isinstance(value, FlatView) else value.detach()
    return wrap_dense(plain) if plain.ndim else plain


def load_in_place(optimizer: Optimizer) -> list[RemovableHandle]:
    """Make `load_state_dict` fill the present state. The stock one adopts the tensors that it is given."""
    earlier: dict[Any, Any] = {}

    def remember(optimizer: Optimizer, _: dict[str, Any]) -> None:
        earlier.clear()
        earlier.update(optimizer.state)

    @torch.no_grad()
    def refill(optimizer: Optimizer) -> None:
        for param, state in optimizer.state.items():
            if isinstance(state, dict):
                for key, loaded in state.items():
                    if _same_form(own := earlier.get(param, {}).get(key), loaded):
                        for (_, ours), (_, theirs) in zip(leaves(own, ""), leaves(loaded, ""), strict=True):
                            ours.copy_(theirs)
                        state[key] = own
        earlier.clear()

    if isinstance(optimizer, Adam8bit):  # it does so by itself
        return []
    return [
        optimizer.register_load_state_dict_pre_hook(remember),
        optimizer.register_load_state_dict_post_hook(refill, prepend=True),
    ]


def _same_form(first: Any, second: Any) -> bool:
    def form(leaf: Tensor) -> Dense:
        return Dense(0, leaf.shape, (), leaf.dtype)

    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return first.device == second.device and outline(first, form) == outline(second, form)
