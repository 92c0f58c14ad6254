"""`save_pretrained` and `dequantize` for any model with int8 weights. Importing this wraps the two.

transformers asks a quantizer only if `from_pretrained` attached one, and then discards the `state_dict` argument.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers.utils.hub import convert_file_size_to_int

from ...formats.pretrained.reader import config_with_manifest
from ...formats.pretrained.schema import BUFFERS_STEM, SETTINGS_KEY, STEM, own_settings
from ...formats.pretrained.writer import PretrainedWriter
from ...io.atomic import update_folder
from ...io.folders import CONFIG
from ...models.hf.model import weights_settings, without_quantization
from ...quantization.selection import is_int8
from ..wrapping import wraps
from .config import QTensorConfig
from .quantizer import QTensorQuantizer

_WEIGHT_FILES = (
    f"{STEM}.safetensors",
    f"{STEM}-?????-of-?????.safetensors",
    f"{STEM}.safetensors.index.json",
    f"{BUFFERS_STEM}.safetensors",
)


@wraps("transformers.modeling_utils:PreTrainedModel.save_pretrained")
def _save_pretrained(
    original: Callable[..., Any],
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *args: Any,
    **kwargs: Any,
) -> Any:
    folder, quantizer = Path(save_directory), getattr(model, "hf_quantizer", None)
    is_quantized = any(map(is_int8, model.parameters()))
    if not getattr(model, "_hf_peft_config_loaded", False):  # or only the adapters are saved
        if is_quantized and isinstance(quantizer, QTensorQuantizer | None):
            return _save_int8(model, folder, is_main_process, *args, **kwargs)
        if model.should_save_on_this_rank(is_main_process) and config_with_manifest(folder):
            (folder / CONFIG).unlink()  # its manifest would be kept, and these weights replace those that it lists
    settings = vars(model.config)
    if not is_quantized and (isinstance(settings.get(SETTINGS_KEY), QTensorConfig) or own_settings(settings)):
        without_quantization(model.config)
    if not isinstance(quantizer, QTensorQuantizer):
        return original(model, save_directory, is_main_process, *args, **kwargs)
    model.hf_quantizer = None  # what is saved is float, and `state_dict` must count
    try:
        return original(model, save_directory, is_main_process, *args, **kwargs)
    finally:
        model.hf_quantizer = quantizer


@wraps("transformers.modeling_utils:PreTrainedModel.dequantize")
def _dequantize(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(model, "hf_quantizer", None) is None and any(map(is_int8, model.parameters())):
        model.hf_quantizer = QTensorQuantizer(None)
    return original(model, *args, **kwargs)


def _save_int8(
    model: Any,
    folder: Path,
    is_main_process: bool,
    state_dict: dict[str, Any] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "50GB",
    **options: Any,
) -> None:
    for name in ("variant", "distributed_checkpoint"):
        if options.get(name):
            raise ValueError(
                f"save_pretrained takes no {name}= for int8 weights, since config.json holds the checksums of one "
                "whole model. Leave it out, and give this model a folder of its own."
            )
    writer = PretrainedWriter(model, state_dict)  # on every rank, so that all raise
    model.config.update(weights_settings(model) | {SETTINGS_KEY: QTensorConfig()})  # it may be saved again, on its own
    if not model.should_save_on_this_rank(is_main_process):
        return
    part_size = convert_file_size_to_int(max_shard_size)
    # generation_config.json gets no checksum: people tune it in place, and the weights do not depend on it.
    names = update_folder(folder, lambda staged: writer.write(staged, part_size, [CONFIG]), _WEIGHT_FILES)
    if push_to_hub:
        hub = huggingface_hub.HfApi(token=options.get("token"))
        repository = hub.create_repo(options.get("repo_id", folder.name), private=options.get("private"), exist_ok=True)
        commit = {name: options[name] for name in ("commit_message", "create_pr") if name in options}
        hub.upload_folder(repo_id=repository.repo_id, folder_path=folder, allow_patterns=names, **commit)
