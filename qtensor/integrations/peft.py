"""Int8 bases under PEFT: merges are declared as such, and what is copied to be trained or saved becomes floats."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt
from torch import nn

from ..tensors.int8.merging import merging
from ..tensors.int8.weight import Int8Weight
from .wrapping import wrap, wraps


def _merge(merge: Callable, /, *args: Any, **kwargs: Any) -> Any:
    with merging():
        return merge(*args, **kwargs)


def _wrap_merges(layer_class: Any) -> None:
    for name in vars(layer_class).keys() & {"merge", "unmerge"}:
        wrap(layer_class, name, _merge)
    for subclass in layer_class.__subclasses__():
        _wrap_merges(subclass)


@wrapt.when_imported("peft.tuners.tuners_utils")
def _declare_merges(module: ModuleType) -> None:
    """Each tuner layer has a `merge` and an `unmerge` of its own, which callers such as diffusers use directly."""
    base = getattr(module, "BaseTunerLayer", None)
    if base is None:
        return
    own = vars(base).get("__init_subclass__")

    def init_subclass(layer_class: type, **options: Any) -> None:
        original = own.__get__(None, layer_class) if own else super(base, layer_class).__init_subclass__
        original(**options)
        _wrap_merges(layer_class)

    base.__init_subclass__ = classmethod(init_subclass)  # for the classes that are yet to be defined
    _wrap_merges(base)


@wraps("peft.utils.other:ModulesToSaveWrapper.update")
def _copy_module_to_save(update: Callable, wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    update(wrapper, adapter_name, *args, **kwargs)
    _dequantize_parameters(wrapper.modules_to_save[adapter_name])


@wraps("peft.tuners.ln_tuning.layer:LNTuningLayer.update_layer")
def _copy_layer_to_tune(update: Callable, tuner: Any, layer: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    update(tuner, layer, adapter_name, *args, **kwargs)
    _dequantize_parameters(tuner.ln_tuning_layers[adapter_name])


def _dequantize_parameters(copy: nn.Module) -> None:
    floats = {
        id(weight): nn.Parameter(weight.detach().dequantize(), weight.requires_grad)
        for weight in copy.parameters()
        if isinstance(weight, Int8Weight)
    }
    for name, weight in list(copy.named_parameters(remove_duplicate=False)):
        if id(weight) in floats:
            owner, _, attribute = name.rpartition(".")
            setattr(copy.get_submodule(owner), attribute, floats[id(weight)])


@wraps("peft.utils.save_and_load:_gather_state_dict_for_save")  # the last step of get_peft_model_state_dict
def _gather_adapter(gather: Callable, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """An adapter that targets the embedding or the head is saved with them. As floats, they load on any base."""
    state = gather(*args, **kwargs)
    return state | {key: value.dequantize() for key, value in state.items() if isinstance(value, Int8Weight)}
