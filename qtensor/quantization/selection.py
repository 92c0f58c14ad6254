"""Selecting the layers to quantize, with a reason for each one that is skipped."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._compat import is_fsdp1, own_parameters
from ..distributed.dtensor import local
from ..models.diffusion import check_not_copied, float32_modules, outer_modules
from ..models.engine_layers import ALWAYS_FLOAT
from ..models.experts import StackedExperts, StackedWeight, find_stacked_experts
from ..models.module_view import adapter_modules, is_conv1d, is_linear, is_peft
from ..models.offloading import stored_value
from ..models.routing import expert_lists, router_modules
from ..ops import FLOAT_DTYPES, MAX_IN_FEATURES
from ..tensors.base import TensorSubclass
from ..tensors.int8.weight import Int8Weight
from .heads import head_modules
from .towers import tower_modules

FilterFn = Callable[[nn.Module, str], bool]

ADAPTER = "part of a PEFT adapter"
ROUTER = "a router or gate, whose rounding would change the choice of experts"
FLOAT32 = "the model keeps it in fp32"
OUTER = "outside the blocks of a diffusion model (quantize_head=True includes it)"
TOWER = "part of a vision or audio tower (quantize_vision=True includes it)"


class LinearLayer(NamedTuple):
    """One weight, and every module that refers to it. There are several if it is tied.

    The weight is a linear layer's matrix, or a 3-D stack of experts. A stack goes by its parameter's name.
    """

    names: list[str]  # of the linear layers that use it
    modules: list[nn.Module]  # those linear layers
    owners: list[tuple[nn.Module, str]]  # each module and attribute, embeddings included
    experts: StackedExperts | None = None  # the module that runs a stack
    path: str = "weight"  # the weight's name within that module
    is_listed: bool = False  # it is part of an expert that is a module of its own

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def label(self) -> str:
        """The name for error messages. A model that is one bare layer has an empty `name`."""
        return self.name or "The layer"

    @property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def keys(self) -> list[str]:
        """The parameter's name for each of `names`."""
        return self.names if self.experts else [f"{name}.weight".removeprefix(".") for name in self.names]

    @property
    def weight(self) -> Tensor:
        return getattr(self.modules[0], self.attribute)

    def values(self) -> Tensor:
        """The weight, read from where it is kept if Accelerate has offloaded it."""
        return stored_value(self.modules[0], self.attribute)

    @property
    def stack(self) -> StackedWeight | None:
        return self.experts.weights[self.path] if self.experts else None

    @property
    def transposed(self) -> bool:
        return self.stack.transposed if self.stack else is_conv1d(self.modules[0])

    @property
    def in_features(self) -> int:
        return self.weight.shape[-2 if self.transposed else -1]


class LayerSelection(NamedTuple):
    layers: list[LinearLayer]
    skipped: dict[str, str]  # the reason, by name


def select(
    model: nn.Module,
    skip: Sequence[str],
    quantize_head: bool,
    filter_fn: FilterFn | None,
    *,
    quantize_vision: bool = False,
    exportable: bool = False,
    everything: bool = False,
    again: Collection[nn.Module] = (),
) -> LayerSelection:
    """Split a model's linear layers and stacked experts into those to quantize and those to skip.

    Tied layers go together. Layers that are int8 already are skipped, unless they are in `again`. With `everything`,
    those that have a role are selected too. No weight is read, so the model may be on the meta device.
    """
    check_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    stacks, skipped = stacked_layers(model)
    names = [*modules, *skipped, *(name for layer in stacks for name in layer.names)]
    unmatched = [glob for glob in skip if not any(fnmatchcase(name, glob) for name in names)]
    if unmatched:
        example = next((name for name, module in modules.items() if is_linear(module)), "")
        glob, wider = unmatched[0], f"*{unmatched[0].strip('*')}*"
        remedy = "leave it out for this model" if glob == wider else f"try {wider!r}"
        raise ValueError(
            f"skip={glob!r} matches no module of this {type(model).__name__}. A pattern must match a whole name such "
            f"as {example!r}: {remedy}."
        )
    heads = head_modules(model)
    outer = set() if quantize_head else outer_modules(model)
    roles = {} if everything else module_roles(model, stacks)
    towers = set() if quantize_vision else tower_modules(model)
    listed = {module for container in expert_lists(model) for module in container.modules()}

    def reason(name: str, layer: LinearLayer) -> str | None:
        module_name = name.rpartition(".")[0] if layer.experts else name
        module = modules[module_name]
        if is_int8(layer.weight) and module not in again:
            return "already quantized"
        for glob in skip:
            if fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*"):
                return f"matches skip={glob!r}"
        if filter_fn is not None and (why := _filtered(filter_fn, module, module_name)):
            return why
        if module in again:
            return None
        if module in roles:
            return roles[module]
        if exportable and ALWAYS_FLOAT.search(f"{name}.weight"):
            return "serving engines keep it in float"
        if module in towers:
            return TOWER
        if module in outer:
            return OUTER
        others = [] if layer.experts else [owner for owner, _ in layer.owners if not is_linear(owner)]
        if not quantize_head and (module in heads or any(isinstance(other, nn.Embedding) for other in others)):
            return "the output head (quantize_head=True includes it)"
        if layer.experts:
            is_shared = len(layer.owners) > 1
            return "its weight is shared" if is_shared else _unsupported_weight(layer.weight, layer.in_features)
        if any(not isinstance(other, nn.Embedding) for other in others) or len({*map(is_conv1d, layer.modules)}) > 1:
            return "its weight is shared with a layer of another kind"
        if name.endswith("out_proj") and isinstance(modules[name.rpartition(".")[0]], nn.MultiheadAttention):
            return "nn.MultiheadAttention reads its weight without calling it"
        return unsupported_reason(module)

    layers = []
    order = {module: index for index, module in enumerate(model.modules())}
    for layer in sorted(_group_by_weight(modules) + stacks, key=lambda layer: order[layer.modules[0]]):
        reasons = {name: reason(name, layer) for name in layer.names}
        tied = next((name for name, why in reasons.items() if why), None)
        if tied is not None:
            skipped |= {name: why or f"tied to {tied}, which is skipped" for name, why in reasons.items()}
        else:
            layers.append(layer._replace(is_listed=not layer.experts and layer.modules[0] in listed))
    return LayerSelection(layers, skipped)


def is_int8(weight: Tensor) -> bool:
    return isinstance(local(weight), Int8Weight)


def has_int8(model: nn.Module) -> bool:
    return any(map(is_int8, model.parameters()))


def module_roles(model: nn.Module, layers: Iterable[LinearLayer]) -> dict[nn.Module, str]:
    """Adapters, routers and what is kept in fp32, each with the reason that it stays float. `layers` has the stacks."""
    stacks = [layer.experts for layer in layers if layer.experts]
    roles = dict.fromkeys(float32_modules(model), FLOAT32) | dict.fromkeys(router_modules(model, stacks), ROUTER)
    return roles | dict.fromkeys(adapter_modules(model), ADAPTER)


def unsupported_reason(module: nn.Module) -> str | None:
    """The reason that a linear layer cannot be quantized, or None if it can."""
    if is_peft(module):
        return "a PEFT wrapper, whose base layer holds the weight"
    if parametrize.is_parametrized(module, "weight") or not isinstance(module.weight, nn.Parameter):
        return "its weight is computed, by a parametrization or a hook"
    if isinstance(module.weight, nn.UninitializedParameter):
        return "a lazy layer that has not run yet"
    weight = module.weight
    if weight.ndim != 2 or not weight.numel():
        return f"its weight has shape {list(weight.shape)}"
    return _unsupported_weight(weight, weight.shape[0 if is_conv1d(module) else 1])


def _unsupported_weight(weight: Tensor, in_features: int) -> str | None:
    if isinstance(local(weight), TensorSubclass) or hasattr(local(weight), "__tensor_flatten__"):
        return f"its weight is a {type(local(weight)).__name__}"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}, not fp32, bf16 or fp16"
    if in_features > MAX_IN_FEATURES:
        return f"over {MAX_IN_FEATURES:,} input features would overflow int32"
    return None


def _filtered(filter_fn: FilterFn, module: nn.Module, name: str) -> str | None:
    try:
        return None if filter_fn(module, name) else "left out by filter_fn"
    except AttributeError as error:  # it was written for linear layers, and reads `in_features` or the like
        if is_linear(module) or f"'{type(module).__name__}'" not in str(error):
            raise
        return f"filter_fn does not take a module of experts: {error}"


def _owners(modules: Iterable[nn.Module]) -> dict[int, list[tuple[nn.Module, str]]]:
    owners = defaultdict(list)
    for module in dict.fromkeys(modules):
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners[id(parameter)].append((module, attribute))
    return owners


def stacked_layers(model: nn.Module) -> LayerSelection:
    """The stacks of experts, and the reason for each other 3-D parameter that might have been one."""
    layers = []
    skipped: dict[str, str] = {}
    owners = _owners(model.modules())
    prefixes = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        prefixes[module].append(f"{name}." if name else "")
    for (module, attribute), found in find_stacked_experts(model).items():
        names = [prefix + attribute for prefix in prefixes[module]]
        if isinstance(found, str):
            skipped |= dict.fromkeys(names, found)
        else:
            layers.append(LinearLayer(names, [module], owners[id(getattr(module, attribute))], *found))
    return LayerSelection(layers, skipped)


def _group_by_weight(modules: dict[str, nn.Module]) -> list[LinearLayer]:
    owners = _owners(modules.values())
    layers: dict[int, LinearLayer] = {}
    for name, module in modules.items():
        if is_linear(module) and not is_peft(module):  # some of PEFT's wrappers derive from nn.Linear
            key = id(own_parameters(module).get("weight", module))
            layer = layers.setdefault(key, LinearLayer([], [], owners[key]))
            layer.names.append(name)
            if module not in layer.modules:
                layer.modules.append(module)
    return list(layers.values())


def check_model(model: nn.Module) -> None:
    from torch.distributed.fsdp import FSDPModule  # slow to import

    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ValueError(
            "This model is already under fully_shard, which keeps its own references to the float weights. "
            "Quantize it first, and then call fully_shard."
        )
    check_not_copied(model)
    if any(map(is_fsdp1, model.parameters())):
        raise ValueError(
            "This model is under FullyShardedDataParallel (FSDP1), which flattens its weights. "
            "Quantize the plain model, and then shard it with fully_shard."
        )
