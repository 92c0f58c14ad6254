"""Layers that Accelerate has offloaded: their weights are on the meta device, and a hook loads them for each call."""

from collections import ChainMap
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .._compat import accelerate_hook


def offloading_hook(module: nn.Module) -> Any:
    """The hook that loads this module's weights, or None."""
    hook = accelerate_hook(module)
    return next((each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)), None)


def check_resident(model: nn.Module, modules: Iterable[nn.Module]) -> None:
    """Raise if any of these modules of the model is offloaded."""
    hooked = {inner for module in model.modules() if offloading_hook(module) for inner in module.modules()}
    offloaded = {each for each in hooked.intersection(modules) if any(p.is_meta for p in each.parameters(False))}
    if names := [name or "the model" for name, module in model.named_modules() if module in offloaded]:
        raise ValueError(
            f"Accelerate has offloaded {len(names)} of this model's layers, starting with {names[0]}, so their weights "
            "are not here to quantize. Load the model on the CPU, quantize it, and then offload or dispatch it."
        )


def replace_offloaded_weight(module: nn.Module, weight: Tensor) -> None:
    """Make an offloaded module load this weight from now on."""
    hook = offloading_hook(module)
    hook.weights_map = ChainMap({"weight": weight}, hook.weights_map)
    hook.tied_params_names.discard("weight")
    module.weight = nn.Parameter(weight.to("meta"), requires_grad=False)
