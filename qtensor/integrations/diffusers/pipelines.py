"""A pipeline's `from_pretrained`: which of its parts are quantized, and the sizes by which they are placed."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...formats.pretrained.reader import config_with_manifest
from ...formats.pretrained.schema import SETTINGS_KEY
from ...io.safetensors_reader import TensorFiles
from ...models.diffusion import component_class, is_float_component
from ...models.hf.loading import QUANT_METHOD, locate_tensor
from ..wrapping import wraps


@wraps("diffusers.quantizers.pipe_quant_config:PipelineQuantizationConfig.post_init")
def _accept_backend(validate: Callable, config: Any) -> None:
    """The backend's name must be in transformers' table too, and diffusers refuses one that is given no options."""
    if config.quant_backend == QUANT_METHOD:
        from diffusers.utils import is_transformers_available

        if is_transformers_available():
            importlib.import_module("transformers.modeling_utils")
        config.quant_kwargs = config.quant_kwargs or {"config": None}
    validate(config)


@wraps("diffusers.pipelines.pipeline_utils:load_sub_model")
def _load_component(load: Callable, *args: Any, **kwargs: Any) -> Any:
    """Given no `components_to_quantize`, diffusers would quantize every part."""
    config: Any = kwargs.get("quantization_config")
    if getattr(config, "quant_backend", None) == QUANT_METHOD and not config.components_to_quantize:
        kind = component_class(kwargs["library_name"], kwargs["class_name"])
        if is_float_component(kwargs["name"], kind):
            kwargs["quantization_config"] = None
    return load(*args, **kwargs)


@wraps("diffusers.pipelines.pipeline_loading_utils:_load_empty_model")
def _build_for_sizing(build: Callable, *args: Any, **kwargs: Any) -> nn.Module | None:
    """`device_map="balanced"` measures this model, and offloads it if it does not fit. Give it its packed weights."""
    model, folder = build(*args, **kwargs), Path(kwargs["cached_folder"], kwargs["name"])
    config = config_with_manifest(folder)
    if model is not None and config:
        specs = TensorFiles(folder, config[SETTINGS_KEY]["files"]).specs
        for key, _ in list(model.named_parameters()):
            if key in specs and specs[key].dtype == torch.uint8:
                packed = torch.empty(specs[key].shape, dtype=torch.uint8, device="meta")
                setattr(*locate_tensor(model, key), nn.Parameter(packed, requires_grad=False))
    return model
