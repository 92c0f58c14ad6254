"""Selecting the layers to quantize, with a reason for each one that is skipped."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._compat import is_fsdp1, own_parameters
from ..distributed.dtensor import local
from ..integrations.peft import adapter_modules, is_peft
from ..models.module_view import is_conv1d, is_linear
from ..ops import FLOAT_DTYPES, MAX_IN_FEATURES
from ..tensors.base import TensorSubclass
from ..tensors.int8.weight import Int8Weight
from .heads import head_modules

FilterFn = Callable[[nn.Module, str], bool]


class LinearLayer(NamedTuple):
    """One weight, and every module that refers to it. There are several if it is tied."""

    names: list[str]  # of the linear layers that use it
    modules: list[nn.Module]  # those linear layers
    owners: list[tuple[nn.Module, str]]  # each module and attribute, embeddings included

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def label(self) -> str:
        """The name for error messages. A model that is one bare layer has an empty `name`."""
        return self.name or "The layer"

    @property
    def weight(self) -> Tensor:
        return self.modules[0].weight  # type: ignore[return-value]

    @property
    def transposed(self) -> bool:
        return is_conv1d(self.modules[0])

    @property
    def in_features(self) -> int:
        return self.weight.shape[0 if self.transposed else 1]


class LayerSelection(NamedTuple):
    layers: list[LinearLayer]
    skipped: dict[str, str]  # the reason, by name


def select(
    model: nn.Module,
    skip: Sequence[str],
    quantize_head: bool,
    filter_fn: FilterFn | None,
    *,
    quantize_adapters: bool = False,
    again: Collection[nn.Module] = (),
) -> LayerSelection:
    """Split a model's linear layers into those to quantize and those to skip. Tied layers go together.

    Layers that are int8 already are skipped, unless they are in `again`.
    """
    _check_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    if unmatched := [glob for glob in skip if not any(fnmatchcase(name, glob) for name in modules)]:
        example = next((name for name, module in modules.items() if is_linear(module)), "")
        raise ValueError(
            f"skip={unmatched[0]!r} matches no module. A pattern must match a whole name such as {example!r}: "
            f"try '*{unmatched[0].strip('*')}*'."
        )
    heads, adapters = head_modules(model), set(() if quantize_adapters else adapter_modules(model))

    def reason(name: str, layer: LinearLayer) -> str | None:
        module = modules[name]
        if is_int8(layer.weight) and module not in again:
            return "already quantized"
        if glob := next((glob for glob in skip if fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")), None):
            return f"matches skip={glob!r}"
        if filter_fn is not None and not filter_fn(module, name):
            return "left out by filter_fn"
        if module in again:
            return None
        if module in adapters:
            return "part of a PEFT adapter"
        others = [owner for owner, _ in layer.owners if not is_linear(owner)]
        if not quantize_head and (module in heads or any(isinstance(other, nn.Embedding) for other in others)):
            return "the output head (quantize_head=True includes it)"
        if any(not isinstance(other, nn.Embedding) for other in others) or len({*map(is_conv1d, layer.modules)}) > 1:
            return "its weight is shared with a layer of another kind"
        if name.endswith("out_proj") and isinstance(modules[name.rpartition(".")[0]], nn.MultiheadAttention):
            return "nn.MultiheadAttention reads its weight without calling it"
        return unsupported_reason(module)

    layers, skipped = LayerSelection([], {})
    for layer in _group_by_weight(modules):
        reasons = {name: reason(name, layer) for name in layer.names}
        if tied := next((name for name, why in reasons.items() if why), None):
            skipped |= {name: why or f"tied to {tied}, which is skipped" for name, why in reasons.items()}
        else:
            layers.append(layer)
    return LayerSelection(layers, skipped)


def is_int8(weight: Tensor) -> bool:
    return isinstance(local(weight), Int8Weight)


def layers_to_recalibrate(model: nn.Module, is_requested: bool) -> set[nn.Module]:
    """All int8 layers on request. Otherwise the static ones if any has changed, since that moves the others' inputs."""
    _check_model(model)
    layers = (module for module in model.modules() if is_linear(module))
    weights: dict[nn.Module, Any] = {layer: local(own_parameters(layer).get("weight")) for layer in layers}
    int8 = {layer: weight for layer, weight in weights.items() if isinstance(weight, Int8Weight)}
    if is_requested:
        return set(int8)
    is_stale = any(weight._is_stale for weight in int8.values())
    return {layer for layer, weight in int8.items() if is_stale and weight.is_static}


def unsupported_reason(module: nn.Module) -> str | None:
    """The reason that a linear layer cannot be quantized, or None if it can."""
    if is_peft(module):
        return "a PEFT wrapper, whose base layer holds the weight"
    if parametrize.is_parametrized(module, "weight") or not isinstance(module.weight, nn.Parameter):
        return "its weight is computed, by a parametrization or a hook"
    if isinstance(module.weight, nn.UninitializedParameter):
        return "a lazy layer that has not run yet"
    weight = module.weight
    if isinstance(local(weight), TensorSubclass) or hasattr(local(weight), "__tensor_flatten__"):
        return f"its weight is a {type(local(weight)).__name__}"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}, not fp32, bf16 or fp16"
    if weight.ndim != 2 or not weight.numel():
        return f"its weight has shape {list(weight.shape)}"
    if weight.shape[0 if is_conv1d(module) else 1] > MAX_IN_FEATURES:
        return f"over {MAX_IN_FEATURES:,} input features would overflow int32"
    return None


def _group_by_weight(modules: dict[str, nn.Module]) -> list[LinearLayer]:
    owners = defaultdict(list)
    for module in dict.fromkeys(modules.values()):
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners[id(parameter)].append((module, attribute))
    layers: dict[int, LinearLayer] = {}
    for name, module in modules.items():
        if is_linear(module) and not is_peft(module):  # some of PEFT's wrappers derive from nn.Linear
            key = id(own_parameters(module).get("weight", module))
            layer = layers.setdefault(key, LinearLayer([], [], owners[key]))
            layer.names.append(name)
            if module not in layer.modules:
                layer.modules.append(module)
    return list(layers.values())


def _check_model(model: nn.Module) -> None:
    from torch.distributed.fsdp import FSDPModule  # slow to import

    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ValueError(
            "This model is already under fully_shard, which keeps its own references to the float weights. "
            "Quantize it first, and then call fully_shard."
        )
    if any(map(is_fsdp1, model.parameters())):
        raise ValueError(
            "This model is under FullyShardedDataParallel (FSDP1), which flattens its weights. "
            "Quantize the plain model, and then shard it with fully_shard."
        )
