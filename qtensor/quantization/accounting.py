"""Accounting for every parameter of a quantized model."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from ..models.adapters import adapter_modules
from ..models.routing import expert_lists, router_modules
from .selection import ADAPTER, ROUTER, TOWER, LayerSelection, is_int8
from .towers import tower_modules


class FloatTensor(NamedTuple):
    """A parameter that is not int8.

    Attributes:
        numel: Its number of elements.
        reason: Why it was not quantized.
    """

    numel: int
    reason: str


class ParameterCount(NamedTuple):
    int8: int = 0
    floats: Mapping[str, FloatTensor] = {}  # by name, the largest first

    @property
    def total(self) -> int:
        return self.int8 + sum(tensor.numel for tensor in self.floats.values())


def count_parameters(model: nn.Module, selection: LayerSelection) -> ParameterCount:
    """Count each parameter once. The selected layers count as int8, so the model may be a skeleton."""
    layers, skipped = selection
    quantized, reasons = {id(layer.weight) for layer in layers}, {}
    parameters = {
        name: each for name, each in model.named_parameters(remove_duplicate=False) if not nn.parameter.is_lazy(each)
    }
    for name, reason in skipped.items():
        reasons[id(parameters.get(name, parameters.get(f"{name}.weight".removeprefix("."))))] = reason
    routers = router_modules(model, [layer.experts for layer in layers if layer.experts], expert_lists(model))
    roles = dict.fromkeys(routers, ROUTER) | dict.fromkeys(adapter_modules(model), ADAPTER)
    towers = tower_modules(model) if TOWER in skipped.values() else set()
    int8, floats = 0, {}
    for name, parameter in ((name, each) for name, each in model.named_parameters() if name in parameters):
        if id(parameter) in quantized or is_int8(parameter):
            int8 += parameter.numel()
        else:
            module = model.get_submodule(name.rpartition(".")[0])
            role = TOWER if module in towers else roles.get(module)
            floats[name] = FloatTensor(
                parameter.numel(), reasons.get(id(parameter)) or role or _kind(module, name, parameter)
            )
    return ParameterCount(int8, dict(sorted(floats.items(), key=lambda item: -item[1].numel)))


def _kind(module: nn.Module, name: str, parameter: Tensor) -> str:
    if parameter.ndim < 2 or name.endswith("bias"):
        return "a norm, a bias or another vector"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "an embedding, which is looked up and not multiplied"
    return f"a parameter of {type(module).__name__}, which is no linear layer"
