"""Int8 weights in transformers, whoever put them there: the experts' op, the footprint, and the configs."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...formats.pretrained.reader import config_with_manifest
from ...formats.pretrained.schema import SETTINGS_KEY
from ...formats.pretrained.writer import write_config
from ...io.folders import CONFIG, read_json
from ...quantization.config import Int8Config
from ...quantization.measured import Int8MeasuredConfig
from ...quantization.selection import is_int8
from ...tensors.int8.expert_ops import grouped_mm
from ...tensors.int8.weight import Int8Weight
from ..torchao import needs_whole_model
from ..wrapping import wraps

_USE_QTENSOR_CONFIG = "Give from_pretrained quantization_config=qtensor.QTensorConfig(config) instead of TorchAoConfig."

# transformers calls this op where PyTorch's is missing, and under torch.compile unless the dtype is bf16.
Int8Weight.implements("transformers::grouped_mm_fallback")(grouped_mm)


@wraps("transformers.modeling_utils:PreTrainedModel.get_memory_footprint")
def _get_memory_footprint(count_bytes: Callable, model: Any, *args: Any, **kwargs: Any) -> int:
    """The original counts each parameter at the size of the dtype that it reports."""
    weights = (each for each in model.parameters() if isinstance(each, Int8Weight))
    return count_bytes(model, *args, **kwargs) - sum(each.numel() * each.itemsize - each.nbytes for each in weights)


@wraps("transformers.configuration_utils:PreTrainedConfig.to_json_file")
def _keep_manifest(write: Callable, config: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> None:
    """A config that is saved over that of our folder must not take with it what describes the weights there."""
    path = Path(json_file_path)
    stored = config_with_manifest(path.parent) if path.name == CONFIG else None
    write(config, json_file_path, *args, **kwargs)
    if stored:
        defaults = {key: stored[key] for key in ("architectures", "dtype") if key in stored}
        write_config(path.parent, defaults | read_json(path.parent, CONFIG), stored[SETTINGS_KEY])


@wraps("transformers.quantizers.quantizer_torchao:TorchAoHfQuantizer.validate_environment")
def _validate_torchao_config(validate: Callable, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
    config = quantizer.quantization_config.quant_type
    if isinstance(config, Int8MeasuredConfig) or (isinstance(config, Int8Config) and needs_whole_model(config)):
        raise ValueError(f"This {type(config).__name__} needs to see the whole model. {_USE_QTENSOR_CONFIG}")
    if any(isinstance(each, Int8Config) for each in (config, *getattr(config, "fqn_to_config", {}).values())):
        warnings.warn(
            "With TorchAoConfig, qtensor's configs leave experts float, ignore quantize_head, and give a model that "
            f"save_pretrained cannot write. {_USE_QTENSOR_CONFIG}",
            stacklevel=1,
        )
    return validate(quantizer, *args, **kwargs)


@wraps("transformers.quantizers.quantizer_torchao:TorchAoHfQuantizer.get_state_dict_and_metadata")
def _get_torchao_state(get_state: Callable, quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if any(map(is_int8, model.parameters())):
        raise ValueError(f"torchao's format cannot hold an Int8Weight. {_USE_QTENSOR_CONFIG} Or use qtensor.save.")
    return get_state(quantizer, model, *args, **kwargs)
