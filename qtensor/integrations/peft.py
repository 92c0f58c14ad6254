"""Int8 bases under PEFT: merges are declared as such, and what is copied to be trained or saved becomes floats."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt
from torch import nn

from .._compat import disable_dynamo
from ..models.hf.loading import locate_tensor
from ..quantization.selection import is_int8
from ..tensors.int8.merging import merging
from ..tensors.int8.weight import Int8Weight
from .wrapping import for_each_subclass, wrap, wraps


def _merge(merge: Callable, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(layer, nn.Module) or not any(map(is_int8, layer.parameters())):
        return merge(layer, *args, **kwargs)
    # A forward pass may unmerge. Compiled code would keep the merge's meaning of each op for later calls.
    return disable_dynamo(merging()(merge))(layer, *args, **kwargs)


def _wrap_merges(layer_class: type) -> None:
    for name in vars(layer_class).keys() & {"merge", "unmerge"}:
        wrap(layer_class, name, _merge)


@wrapt.when_imported("peft.tuners.tuners_utils")
def _declare_merges(module: ModuleType) -> None:
    """Each tuner layer has a `merge` and an `unmerge` of its own, which callers such as diffusers use directly."""
    if hasattr(module, "BaseTunerLayer"):
        for_each_subclass(module.BaseTunerLayer, _wrap_merges)


@wrapt.when_imported("peft.tuners.boft.layer")
def _declare_boft_forward(module: ModuleType) -> None:
    """Before PEFT 0.20 it computes `rotation @ weight.T`, which would quantize the rotation as the layer's input."""
    if tuple(map(int, sys.modules["peft"].__version__.split(".")[:2])) < (0, 20):
        wrap(module, "Linear.forward", _merge)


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
            setattr(*locate_tensor(copy, name), floats[id(weight)])


@wraps("peft.utils.save_and_load:get_peft_model_state_dict", in_place=True)
def _get_adapter_state(get_state: Callable, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """An adapter that targets the embedding or the head is saved with them. As floats, they load on any base."""
    state = get_state(*args, **kwargs)
    return state | {key: value.dequantize() for key, value in state.items() if isinstance(value, Int8Weight)}


@wraps("peft.utils.other:prepare_model_for_kbit_training", in_place=True)
def _prepare_for_training(prepare: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    """It turns activation checkpointing on only for a base that it knows to be quantized."""
    can_checkpoint = getattr(model, "supports_gradient_checkpointing", False)
    if not can_checkpoint or hasattr(model, "is_loaded_in_8bit") or not any(map(is_int8, model.parameters())):
        return prepare(model, *args, **kwargs)
    model.is_loaded_in_8bit = True  # only for this call, since the rest of PEFT takes it to mean bitsandbytes
    try:
        return prepare(model, *args, **kwargs)
    finally:
        del model.is_loaded_in_8bit
