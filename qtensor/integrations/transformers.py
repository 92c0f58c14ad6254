"""What makes a folder of weights a transformers model. transformers is imported only when it is needed."""

import copy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..io.folders import CONFIG, read_json

GENERATION_CONFIG = "generation_config.json"


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("This needs transformers. Install it, or qtensor's extra 'hf'.") from error
    return transformers


def unwrapped(model: nn.Module) -> nn.Module:
    """Without torch.compile and data parallelism, which change every name."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (inner := model._modules.get("_orig_mod")) is not None:
            model = inner
        else:
            return model


def is_pretrained(model: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def write_configs(model: Any, folder: Path, **changes: Any) -> None:
    """config.json comes last, since loaders know a folder by it."""
    if model.can_generate():  # its save_pretrained refuses settings that many published models have
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.update({"architectures": [type(model).__name__], "dtype": model.dtype} | changes)
    config.to_json_file(folder / CONFIG)


def empty_model(folder: Path, dtype: torch.dtype | None) -> Any:
    """The folder's model with its weights on the meta device. No code from the folder is run."""
    transformers = import_transformers()
    names = read_json(folder, CONFIG).get("architectures")
    kind: Any = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise ValueError(
            f"{folder / CONFIG} names the architectures {names!r}, which transformers does not have. "
            "Build the model yourself, and pass it to qtensor.load."
        )
    try:
        config = kind.config_class.from_pretrained(folder, attn_implementation=None)  # or the file could name a hub's
        vars(config).pop("quantization_config", None)
        with torch.device("meta"):
            model = kind._from_config(config, dtype=dtype or config.dtype)
    except Exception as error:  # each model checks its config in its own way
        raise ValueError(f"{folder / CONFIG} does not describe a {kind.__name__}: {error}") from error
    _compute_buffers(model)
    if model.can_generate() and (folder / GENERATION_CONFIG).exists():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(folder, GENERATION_CONFIG))
    return model.eval()


def _compute_buffers(model: Any) -> None:
    """Those that no state dict holds, such as the rotary embedding's frequencies."""
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
