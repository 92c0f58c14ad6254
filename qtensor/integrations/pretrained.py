"""What transformers and diffusers need alike for a model with int8 weights: saving it, sizing it and undoing it."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.pretrained.reader import config_with_manifest
from ..formats.pretrained.schema import BUFFERS_STEM, SETTINGS_KEY, WeightNames
from ..formats.pretrained.writer import PretrainedWriter, write_config
from ..io.atomic import update_folder
from ..io.folders import CONFIG, read_json
from ..models.offloading import replace_weight, stored_value, unshare_offloaded
from ..quantization.layer_scales import float_parameter
from ..quantization.selection import is_int8
from ..tensors.int8.weight import Int8Weight
from .wrapping import wraps


def write_int8(
    writer: PretrainedWriter, folder: Path, names: WeightNames, part_size: int, hub: Mapping[str, Any] | None
) -> None:
    """Replace the model in a folder, which keeps its other files. `hub` has the options of `push_to_hub=True`."""
    if not re.fullmatch(r"[\w.-]*", names.variant or ""):
        raise ValueError(f"variant={names.variant!r} cannot be part of a file's name. Use letters and digits.")
    for path in sorted(folder.glob(f"{names.stem}[.-]*safetensors")):
        _check_same_variant(path, names.variant)
    # generation_config.json gets no checksum: people tune it in place, and the weights do not depend on it.
    written = update_folder(
        folder,
        lambda staged: writer.write(staged, part_size, [CONFIG], variant=names.variant),
        (*names.patterns, f"{BUFFERS_STEM}.safetensors"),
    )
    if hub is not None:
        _push(folder, written, hub)


def give_way_to_floats(folder: Path, variant: str | None) -> None:
    """Remove a folder's manifest, which would be kept though float weights replace those that it lists."""
    config = config_with_manifest(folder)
    if config:
        for name in config[SETTINGS_KEY]["files"]:
            _check_same_variant(folder / name, variant)
        (folder / CONFIG).unlink()


def _check_same_variant(weights: Path, variant: str | None) -> None:
    if WeightNames.of_file(weights.name).variant != (variant or None):
        raise ValueError(
            f"{weights} is another variant than variant={variant!r}, and the folder's one {CONFIG} cannot describe "
            "both once either is int8. Give this model a folder of its own."
        )


def _push(folder: Path, names: list[str], options: Mapping[str, Any]) -> None:
    import huggingface_hub

    hub = huggingface_hub.HfApi(token=options.get("token"))
    repository = hub.create_repo(options.get("repo_id", folder.name), private=options.get("private"), exist_ok=True)
    commit = {name: options[name] for name in ("commit_message", "create_pr") if name in options}
    hub.upload_folder(repo_id=repository.repo_id, folder_path=folder, allow_patterns=names, **commit)


@wraps("transformers.configuration_utils:PreTrainedConfig.to_json_file")
@wraps("diffusers.configuration_utils:ConfigMixin.to_json_file")
def _keep_manifest(write: Callable, config: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> None:
    """A config that is saved over that of our folder must not take with it what describes the weights there."""
    path = Path(json_file_path)
    stored = config_with_manifest(path.parent) if path.name == CONFIG else None
    write(config, json_file_path, *args, **kwargs)
    if stored:
        defaults = {key: stored[key] for key in ("architectures", "dtype") if key in stored}
        write_config(path.parent, defaults | read_json(path.parent, CONFIG), stored[SETTINGS_KEY])


@wraps("transformers.modeling_utils:PreTrainedModel.get_memory_footprint")
@wraps("diffusers.models.modeling_utils:ModelMixin.get_memory_footprint")
def _get_memory_footprint(count_bytes: Callable, model: Any, *args: Any, **kwargs: Any) -> int:
    """The original counts each parameter at the size of the dtype that it reports."""
    weights = (each for each in model.parameters() if isinstance(each, Int8Weight))
    return count_bytes(model, *args, **kwargs) - sum(each.numel() * each.itemsize - each.nbytes for each in weights)


def dequantize_model(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Give every int8 layer a float weight that can be trained."""
    floats: dict[Tensor, nn.Parameter] = {}  # by the codes, so that ties are kept
    unshare_offloaded(model)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if is_int8(parameter):
                weight = stored_value(module, name)
                codes = getattr(weight, "codes", weight)
                if codes not in floats:
                    floats[codes] = nn.Parameter(float_parameter(weight.to(dtype)))
                replace_weight(module, name, floats[codes])
