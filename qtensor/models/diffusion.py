"""The structure of a diffusers model or pipeline. Importing this does not import diffusers."""

import importlib
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from .module_view import is_block_list

_FOREIGN_SCALES = (".comfy_quant", ".weight_scale", ".weight_scale_inv", ".scale_weight")


def is_diffusers_model(model: object) -> bool:
    modeling = sys.modules.get("diffusers.models.modeling_utils")
    return modeling is not None and isinstance(model, modeling.ModelMixin)


def component_class(library: object, name: object) -> Any:
    """The model class that a pipeline's index names, or None. Only diffusers and transformers are imported for it."""
    module = importlib.import_module("transformers" if library == "transformers" else "diffusers")
    base = module.PreTrainedModel if library == "transformers" else module.ModelMixin
    owner: object = module
    if library != module.__name__:  # a pipeline's package may have models of its own
        owner = getattr(importlib.import_module("diffusers.pipelines"), str(library), None)
    kind = getattr(owner, str(name), None)
    return kind if isinstance(kind, type) and issubclass(kind, base) else None


def is_float_component(name: str, kind: type | None) -> bool:
    """Whether a pipeline's part stays float unless it is asked for by name.

    An autoencoder's error goes straight into the image, and its few linear layers would save next to nothing.
    """
    return name == "safety_checker" or hasattr(kind, "decode")


def stays_float32(model: Any, name: str) -> bool:
    """Whether diffusers loads the module or tensor of this name in fp32, whatever dtype it is asked for."""
    kept = model._keep_in_fp32_modules or []
    return not set(name.split(".")).isdisjoint([kept] if isinstance(kept, str) else kept)


def float32_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that the diffusers models in here keep in fp32."""
    owners = filter(is_diffusers_model, model.modules())
    return {module for owner in owners for name, module in owner.named_modules() if stays_float32(owner, name)}


def outer_modules(model: nn.Module) -> set[nn.Module]:
    """The modules of the diffusers models in here that are in no block: the embedders and the output's projection."""
    outer: set[nn.Module] = set()
    for owner in filter(is_diffusers_model, model.modules()):
        inner = {module for blocks in filter(is_block_list, owner.modules()) for module in blocks.modules()}
        if inner:
            outer |= set(owner.modules()) - inner
    return outer


def check_not_copied(model: nn.Module) -> None:
    """Raise if group offloading keeps the model's weights elsewhere, and would put them back over new ones."""
    registries = filter(None, (vars(module).get("_diffusers_hook") for module in model.modules()))
    for hook in filter(None, (registry.get_hook("group_offloading") for registry in registries)):
        if hook.config.stream is not None or hook.config.low_cpu_mem_usage or hook.config.offload_to_disk_path:
            raise ValueError(
                "This model is group-offloaded with use_stream, low_cpu_mem_usage or offload_to_disk_path, which keep "
                "copies of its present weights. Quantize it first, and then offload it."
            )


def check_no_scales(keys: Iterable[str], source: object) -> None:
    """Raise for weights that another tool has quantized. Taken for floats, they would lose their scales."""
    scale = next((key for key in keys if key.endswith(_FOREIGN_SCALES)), None)
    if scale:
        raise ValueError(
            f"{source} is quantized already, as {scale} shows. Give the float model, or load an int8 file of "
            "ComfyUI's with qtensor.load."
        )
