"""The modules that PEFT adds to a model. They are known by their package, so PEFT is never imported."""

from collections.abc import Iterator

from torch import nn

_WRAPPED = ("base_model", "model", "base_layer")  # where PEFT's classes keep what they adapt


def is_peft(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)


def adapter_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules of every adapter, active or not, and those that a trainable copy replaces."""
    if hasattr(module, "ln_tuning_layers"):  # its base layer never runs
        yield from module.modules()
        return
    is_wrapper = is_peft(module)
    for name, child in module.named_children():
        yield from child.modules() if is_wrapper and name not in _WRAPPED else adapter_modules(child)
