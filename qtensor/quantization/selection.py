"""Which layers of a model are quantized, and why the others are not."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._compat import is_fsdp1
from ..distributed.dtensor import local
from ..models.modules import is_conv1d, is_linear
from ..ops import FLOAT_DTYPES, MAX_IN_FEATURES
from ..tensors.base import TensorSubclass
from ..tensors.int8.weight import Int8Weight

Filter = Callable[[nn.Module, str], bool]


class Layer(NamedTuple):
    """One weight, and every place where the model holds it."""

    names: list[str]  # of the linear layers that use it
    modules: list[nn.Module]  # the same
    holders: list[tuple[nn.Module, str]]  # each module and attribute, embeddings included

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def weight(self) -> Tensor:
        return self.modules[0].weight  # type: ignore[return-value]

    @property
    def transposed(self) -> bool:
        return is_conv1d(self.modules[0])

    @property
    def in_features(self) -> int:
        return self.weight.shape[0 if self.transposed else 1]


class Selection(NamedTuple):
    layers: list[Layer]
    skipped: dict[str, str]  # the reason, by name


def select(model: nn.Module, skip: Sequence[str], quantize_head: bool, filter_fn: Filter | None) -> Selection:
    _check_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    if unmatched := [glob for glob in skip if not any(fnmatchcase(name, glob) for name in modules)]:
        example = next((name for name, module in modules.items() if is_linear(module)), "")
        raise ValueError(
            f"skip={unmatched[0]!r} matches no module. A pattern must match a whole name such as {example!r}: "
            f"try '*{unmatched[0].strip('*')}*'."
        )
    head = _output_embeddings(model)

    def reason(name: str, layer: Layer) -> str | None:
        module = modules[name]
        if isinstance(local(layer.weight), Int8Weight):
            return "already quantized"
        if glob := next((glob for glob in skip if any(fnmatchcase(part, glob) for part in _with_parents(name))), None):
            return f"matches skip={glob!r}"
        if filter_fn is not None and not filter_fn(module, name):
            return "left out by filter_fn"
        others = [holder for holder, _ in layer.holders if not is_linear(holder)]
        if not quantize_head and (module is head or any(isinstance(other, nn.Embedding) for other in others)):
            return "the output head (quantize_head=True includes it)"
        if any(not isinstance(other, nn.Embedding) for other in others) or len({*map(is_conv1d, layer.modules)}) > 1:
            return "its weight is shared with a layer of another kind"
        if name.endswith("out_proj") and isinstance(modules[name.rpartition(".")[0]], nn.MultiheadAttention):
            return "nn.MultiheadAttention reads its weight without calling it"
        return obstacle(module)

    selection = Selection([], {})
    for layer in _group_by_weight(modules):
        reasons = {name: reason(name, layer) for name in layer.names}
        if tied := next((name for name, why in reasons.items() if why), None):
            selection.skipped.update(
                {name: why or f"tied to {tied}, which is skipped" for name, why in reasons.items()}
            )
        else:
            selection.layers.append(layer)
    return selection


def obstacle(module: nn.Module) -> str | None:
    """Why a linear layer cannot be quantized, if it cannot."""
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


def _group_by_weight(modules: dict[str, nn.Module]) -> list[Layer]:
    holders = defaultdict(list)
    for module in dict.fromkeys(modules.values()):
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[id(parameter)].append((module, attribute))
    layers: dict[int, Layer] = {}
    for name, module in modules.items():
        if is_linear(module):
            key = id(module._parameters.get("weight", module))
            layer = layers.setdefault(key, Layer([], [], holders[key]))
            layer.names.append(name)
            if module not in layer.modules:
                layer.modules.append(module)
    return list(layers.values())


def _with_parents(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[:end]) for end in range(len(parts), 0, -1))


def _output_embeddings(model: nn.Module) -> nn.Module | None:
    """Wrappers such as DistributedDataParallel hide the method, so the first module that has it is asked."""
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    return next((getter() for getter in getters if callable(getter)), None)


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
