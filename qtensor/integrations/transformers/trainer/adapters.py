"""A PEFT model's checkpoint: its adapters' files, and the frozen parameters that it needs beside those that train."""

import copy
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from ....checkpoint.buffer.model_parts import canonical_name
from ....io.folders import read_json
from ....models.hf.model import GENERATION_CONFIG, is_pretrained

STEM = "adapter_model"

_CONFIG = "adapter_config.json"
# The settings that change what an adapter's tensors compute. Its layers and their shapes show in the tensors.
_MEANINGFUL = re.compile(r"^(peft_type|r|use_\w+|fan_in_fan_out)$|alpha|scal|seed|prng")


def is_adapted(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def file_tensors(model: Any, state: dict[str, Tensor]) -> dict[tuple[str, str], Tensor]:
    """Pick what `save_pretrained` would, by a file's stem and the name in that file."""
    import peft

    prefix = "" if isinstance(model, peft.PeftModel | peft.PeftMixedModel) else "base_model.model."
    return {
        ((folder / STEM).as_posix(), prefix + key): tensor
        for name, folder in _folders(model).items()
        for key, tensor in peft.get_peft_model_state_dict(model, dict(state), name).items()
    }


def write_configs(model: Any, checkpoint: Path) -> None:
    """Write what PEFT's `save_pretrained` does, or transformers' after its own `add_adapter`."""
    if is_pretrained(model):
        for name, folder in _folders(model).items():
            model.peft_config[name].save_pretrained(checkpoint / folder)
        if model.can_generate():
            model.generation_config.to_json_file(checkpoint / GENERATION_CONFIG)
        return
    base = type(model.get_base_model() if hasattr(model, "get_base_model") else model)
    auto_mapping = {"base_model_class": base.__name__, "parent_library": base.__module__}
    for name, folder in _folders(model).items():
        config = copy.copy(model.peft_config[name])
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or getattr(model, "name_or_path", None) or None
        config.save_pretrained(checkpoint / folder, auto_mapping_dict=None if config.task_type else auto_mapping)


def check_configs(model: Any, checkpoint: Path) -> None:
    """Raise if the model's adapters would compute something else from the saved tensors."""
    for name, folder in _folders(model).items():
        if not (checkpoint / folder / _CONFIG).exists():
            continue
        saved = read_json(checkpoint / folder, _CONFIG)
        own = model.peft_config[name].to_dict()
        for key in filter(_MEANINGFUL.search, sorted(saved.keys() & own.keys())):
            if json.loads(json.dumps(own[key], default=list)) != saved[key]:
                raise ValueError(
                    f"{checkpoint} does not fit this trainer: its adapter {name!r} has {key}={saved[key]!r}, and the "
                    f"model's has {own[key]!r}. Build the adapter as the saved run did."
                )


def frozen_names(model: Any, in_files: Collection[str]) -> set[str]:
    """Name the frozen parameters that are no part of the base, such as another adapter or resized embeddings."""
    return {
        canonical_name(model, key)
        for key, tensor in model.state_dict(keep_vars=True).items()
        if not tensor.requires_grad and (key in in_files or model.peft_config.keys() & key.split("."))
    }


def _folders(model: Any) -> dict[str, Path]:
    """Where each adapter's files go. After transformers' own `add_adapter`, the active one is at the top."""
    top = model.active_adapters()[0] if is_pretrained(model) and model._hf_peft_config_loaded else "default"
    return {name: Path("" if name == top else name) for name in model.peft_config}
