"""Putting a model back as it was, after a load that failed or was interrupted."""

import copy
from typing import Any

from torch import Tensor, nn

from .._compat import non_persistent_buffers, own_buffers, own_parameters


class UndoLog:
    """Records which tensors and extra state a model's modules hold, and the values that `overwrite` replaces."""

    def __init__(self, model: nn.Module, state: dict[str, Any]) -> None:
        getters = own_parameters, own_buffers, non_persistent_buffers
        self._registries = [(get(module), get(module).copy()) for module in model.modules() for get in getters]
        keys = {module: f"{name}._extra_state".removeprefix(".") for name, module in model.named_modules()}
        self._extra_states = [(module, copy.deepcopy(state[key])) for module, key in keys.items() if key in state]
        self._values: list[tuple[Tensor, Tensor]] = []
        self._retyped: list[tuple[Tensor, Tensor, Tensor | None]] = []

    def overwrite(self, old: Tensor, new: Tensor) -> None:
        """Give `old` the values and the dtype of `new`."""
        if old.dtype == new.dtype:
            self._values.append((old, old.detach().to("cpu", copy=True)))
            old.copy_(new)
        else:
            self._retyped.append((old, old.data.cpu(), old.grad))
            old.data, old.grad = new.to(old.device), None

    def roll_back(self) -> None:
        for tensor, data, grad in self._retyped:
            tensor.data, tensor.grad = data.to(tensor.device), grad
        for tensor, values in reversed(self._values):
            tensor.copy_(values)
        for registry, entries in self._registries:
            registry.clear()
            registry.update(entries)
        for module, extra_state in self._extra_states:
            module.set_extra_state(extra_state)
