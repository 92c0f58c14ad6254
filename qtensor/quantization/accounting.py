"""Accounting for every parameter of a quantized model."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from .selection import TOWER, LayerSelection, is_int8, module_roles
from .towers import tower_modules

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d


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
    """Count each parameter once. The selected layers count as int8, so the model may be on meta."""
    layers, skipped = selection
    quantized = {id(layer.weight) for layer in layers}
    by_name = dict(model.named_parameters(remove_duplicate=False))
    reasons = {}
    for name, reason in skipped.items():
        reasons[id(by_name.get(name, by_name.get(f"{name}.weight".removeprefix("."))))] = reason
    roles = module_roles(model, layers)
    if TOWER in skipped.values():
        roles |= dict.fromkeys(tower_modules(model), TOWER)
    int8 = 0
    floats = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            continue
        if id(parameter) in quantized or is_int8(parameter):
            int8 += parameter.numel()
        else:
            module = model.get_submodule(name.rpartition(".")[0])
            reason = reasons.get(id(parameter)) or roles.get(module) or _kind(module, name, parameter)
            floats[name] = FloatTensor(parameter.numel(), reason)
    return ParameterCount(int8, dict(sorted(floats.items(), key=lambda item: -item[1].numel)))


def _kind(module: nn.Module, name: str, parameter: Tensor) -> str:
    if parameter.ndim < 2 or name.endswith("bias"):
        return "a norm, a bias or another vector"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "an embedding, which is looked up and not multiplied"
    if isinstance(module, _CONVOLUTIONS):
        return "a convolution, which stays float"
    return f"a parameter of {type(module).__name__}, which is no linear layer"
