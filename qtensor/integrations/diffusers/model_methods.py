"""Registering with diffusers, and the methods of its models that have to know of int8 weights.

They serve any int8 model. diffusers asks a quantizer only if `from_pretrained` attached one.
"""

import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from ...formats.pretrained.schema import SETTINGS_KEY
from ...formats.pretrained.writer import PretrainedWriter, weight_names
from ...models.hf.loading import QUANT_METHOD
from ...models.hf.model import has_adapters
from ...quantization.selection import has_int8
from ..pretrained import dequantize_model, give_way_to_floats, write_int8
from ..wrapping import wraps


@wrapt.when_imported("diffusers.quantizers.auto")
def _register(auto: ModuleType) -> None:
    quantizer = importlib.import_module(f"{__package__}.quantizer")
    auto.AUTO_QUANTIZER_MAPPING[QUANT_METHOD] = quantizer.DiffusionQuantizer
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[QUANT_METHOD] = quantizer.QTensorConfig


@wraps("diffusers.models.modeling_utils:ModelMixin.save_pretrained")
def _save_pretrained(save: Callable, model: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(save).bind(model, *args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    folder = Path(given["save_directory"])
    if not has_int8(model):
        _forget_quantization(model)
        if given["is_main_process"]:
            give_way_to_floats(folder, given["variant"])
        return save(model, *args, **kwargs)
    if not given["safe_serialization"] or given.get("use_flashpack"):
        option = "use_flashpack=True" if given["safe_serialization"] else "safe_serialization=False"
        raise ValueError(f"int8 weights are saved only as safetensors. Leave out {option}.")
    if has_adapters(model):
        raise ValueError(
            f"This {type(model).__name__} holds an adapter, whose layers from_pretrained would not rebuild. Call "
            "fuse_lora() and then unload the adapter, or save the adapter alone with save_lora_adapter."
        )
    writer = PretrainedWriter(model)  # on every rank, so that all raise
    if given["is_main_process"]:
        from accelerate.utils import convert_file_size_to_int  # type: ignore[import-untyped]

        part_size = convert_file_size_to_int(given["max_shard_size"])
        hub = call.kwargs if given["push_to_hub"] else None
        write_int8(writer, folder, weight_names(model, given["variant"]), part_size, hub)


@wraps("diffusers.models.modeling_utils:ModelMixin.dequantize")
def _dequantize(dequantize: Callable, model: Any) -> Any:
    if not has_int8(model):
        return dequantize(model)
    dequantize_model(model)
    _forget_quantization(model)
    return model


@wraps("diffusers.models.modeling_utils:ModelMixin.to")
@wraps("diffusers.models.modeling_utils:ModelMixin.half")
@wraps("diffusers.models.modeling_utils:ModelMixin.float")
@wraps("diffusers.loaders.peft:_maybe_fuse_qkv_projections_for_lokr")
def _as_unquantized(call: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    """diffusers refuses to cast a quantized model, or to fuse its projections for an adapter. Int8 weights do both."""
    if vars(model).get("quantization_method") != QUANT_METHOD or not model.is_quantized:
        return call(model, *args, **kwargs)
    model.is_quantized = False
    try:
        return call(model, *args, **kwargs)
    finally:
        model.is_quantized = True


@wraps("diffusers.hooks.tensor_parallel:_check_tp_supported")
def _check_tensor_parallelism(check: Callable, *args: Any, model: Any = None, **kwargs: Any) -> None:
    if model is not None and has_int8(model):
        raise ValueError(
            f"This {type(model).__name__} has int8 weights, which diffusers' tensor parallelism cannot shard. "
            "Shard the float model, or keep this one whole."
        )
    check(*args, model=model, **kwargs)


def _forget_quantization(model: Any) -> None:
    """Remove what says that a float model is int8. One that was built from an int8 model's config says so too."""
    if vars(model).get("quantization_method") == QUANT_METHOD:
        del model.hf_quantizer, model.quantization_method
        model.is_quantized = False
    config = getattr(model, "config", {})
    if dict(config.get(SETTINGS_KEY) or {}).get("quant_method") == QUANT_METHOD:
        model._internal_dict = type(config)({key: value for key, value in config.items() if key != SETTINGS_KEY})
