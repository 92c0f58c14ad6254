"""`save_pretrained` and `dequantize` for any model with int8 weights. Importing this wraps the two.

transformers asks a quantizer only if `from_pretrained` attached one, and then discards the `state_dict` argument.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.utils.hub import convert_file_size_to_int

from ...formats.pretrained.schema import SETTINGS_KEY, own_settings
from ...formats.pretrained.writer import PretrainedWriter, weight_names
from ...models.hf.model import weights_settings, without_quantization
from ...quantization.selection import has_int8
from ..pretrained import give_way_to_floats, write_int8
from ..wrapping import wraps
from .config import QTensorConfig
from .quantizer import QTensorQuantizer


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
    is_quantized = has_int8(model)
    if not getattr(model, "_hf_peft_config_loaded", False):  # or only the adapters are saved
        if is_quantized and isinstance(quantizer, QTensorQuantizer | None):
            return _save_int8(model, folder, is_main_process, *args, **kwargs)
        if model.should_save_on_this_rank(is_main_process):
            give_way_to_floats(folder, kwargs.get("variant"))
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
    if getattr(model, "hf_quantizer", None) is None and has_int8(model):
        model.hf_quantizer = QTensorQuantizer(None)
    return original(model, *args, **kwargs)


def _save_int8(
    model: Any,
    folder: Path,
    is_main_process: bool,
    state_dict: dict[str, Any] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    **options: Any,
) -> None:
    if options.get("distributed_checkpoint"):
        raise ValueError(
            "save_pretrained takes no distributed_checkpoint= for int8 weights, since config.json holds the checksums "
            "of one whole model. Leave it out, and give this model a folder of its own."
        )
    writer = PretrainedWriter(model, state_dict)  # on every rank, so that all raise
    model.config.update(weights_settings(model) | {SETTINGS_KEY: QTensorConfig()})  # it may be saved again, on its own
    if model.should_save_on_this_rank(is_main_process):
        part_size = convert_file_size_to_int(max_shard_size)
        write_int8(writer, folder, weight_names(model, variant), part_size, options if push_to_hub else None)
