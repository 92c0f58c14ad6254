"""The `HfQuantizer`. Importing this imports transformers, and registers it there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from ...formats.float_codes import CodeScheme
from ...formats.foreign_codes import check_weight_files
from ...formats.pretrained.schema import SETTINGS_KEY, own_settings
from ...models.hf.loading import QUANT_METHOD
from ...models.hf.model import drop_weights_name
from ...models.packed_state import add_unpack_hooks
from ...quantization.config import Int8DynamicConfig
from ...quantization.measured import Int8MeasuredConfig
from ...quantization.selection import is_int8
from ..pretrained import dequantize_model
from ..wrapping import wraps
from .config import QTensorConfig
from .quantized_sources import QuantizedSource, take_scheme
from .weight_loaders import CalibratingLoader, QuantizingLoader, TensorStep, UnpackingLoader, WeightLoader


class QTensorQuantizer(HfQuantizer):
    """Connects `from_pretrained` to int8 weights. Pickles of whole models name this class."""

    quantization_config: QTensorConfig
    _loader = WeightLoader()  # an instance has its own only while it loads
    _device_map: Any = None
    _requested: Any = None  # the config that `from_pretrained` was given for a folder in our format
    _scheme: CodeScheme | None = None  # of a folder of FP8 or MXFP4 weights

    is_trainable = is_compileable = True
    is_qat_trainable = True  # or Trainer would refuse to train a float head, and even to evaluate

    def __init__(self, quantization_config: QTensorConfig | None, **kwargs: Any) -> None:
        if not isinstance(quantization_config, QTensorConfig | None):
            name = type(quantization_config).__name__
            raise TypeError(f"from_pretrained takes no bare {name}. Pass qtensor.QTensorConfig({name}(...)).")
        super().__init__(quantization_config or QTensorConfig(), **kwargs)

    # from_pretrained calls these, in this order.

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Note the device map. This is called again once "auto" has been resolved."""
        self._device_map = device_map if isinstance(device_map, dict) else None
        if "_loader" in vars(self):
            self._loader.device_map = self._device_map

    def update_attn_implementation(self, config: Any) -> Any:
        """Remove the entry that makes transformers refuse the folder. No other hook sees the config early enough."""
        if self.pre_quantized:
            drop_weights_name(config)
        return config

    update_tp_plan = update_attn_implementation  # the hook at that place in transformers 5.17

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "transformers would shard this model's weights as it reads them, and int8 weights need whole ones. "
                "Load it without tp_plan or distributed_config, and then call parallelize_module or fully_shard."
            )
        config, files = self.quantization_config.config or Int8DynamicConfig(), checkpoint_files or []
        source = QuantizedSource(model, files, self._scheme) if self._scheme else None
        if not (self.pre_quantized or source):
            check_weight_files(model, files)
        with torch.device("cpu"):  # the model is being built under the meta device
            if self.pre_quantized:
                self._loader = UnpackingLoader(model, files, self._requested)
                self._requested = None
            elif isinstance(config, Int8MeasuredConfig) or not config._runs_model:
                self._loader = QuantizingLoader(model, config, files)
            else:
                self._loader = CalibratingLoader(config)
        self._loader.device_map, self._loader.source = self._device_map, source
        self._scheme = None
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        return self._loader.converters(weight_conversions)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """The bytes per element, with the fp32 scale of each row and column, by which a device map is planned."""
        is_int8 = self._loader.will_be_int8(param_name)
        return 1 + 4 / param.shape[-1] + 4 / param.shape[-2] if is_int8 else param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._loader.will_be_int8(param_name)

    def get_quantize_ops(self) -> TensorStep:
        return TensorStep(self._loader.quantize)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        _check_shapes(model, self._shapes)
        self._loader.finish(model)
        del self._loader, self._shapes
        for parameter in filter(is_int8, model.parameters()):
            parameter.requires_grad_(False)
        model.is_quantized = any(map(is_int8, model.parameters()))  # `save` writes float models too
        add_unpack_hooks(model)
        model._weight_conversions = []  # save_pretrained would revert them, and ours have no inverse
        # A loaded model keeps no batches or scales alive, and can be pickled.
        self.quantization_config = QTensorConfig()
        for module in model.modules():
            if isinstance(getattr(getattr(module, "config", None), "quantization_config", None), QTensorConfig):
                module.config.quantization_config = self.quantization_config
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_model(model, dtype)
        return model


@wraps("transformers.modeling_utils:get_hf_quantizer")
def _get_hf_quantizer(original: Callable[..., Any], config: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers drops or refuses the given config if the folder has one: ours, which also holds floats, or FP8."""
    if not isinstance(given, QTensorConfig):
        return original(config, given, *args, **kwargs)
    if isinstance(getattr(config, SETTINGS_KEY, None), QTensorConfig) or own_settings(vars(config)):
        quantizer, *others = original(config, None, *args, **kwargs)
        quantizer._requested = given.config or Int8DynamicConfig()
    else:
        scheme = take_scheme(config)
        quantizer, *others = original(config, given, *args, **kwargs)
        quantizer._scheme = scheme
    return quantizer, *others


@wraps("transformers.modeling_utils:convert_and_load_state_dict_in_model")
def _load_state_dict(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A quantizer's own steps get a tensor only after it is cast, and apart from its scales."""
    quantizer = getattr(kwargs.get("load_config"), "hf_quantizer", None)
    if isinstance(quantizer, QTensorQuantizer) and quantizer._loader.source:
        kwargs["state_dict"] = quantizer._loader.source.as_floats(kwargs["state_dict"])
        if kwargs["disk_offload_index"]:  # it would have offloaded weights read from the folder, where they are codes
            kwargs["disk_offload_index"] = {}
    return original(*args, **kwargs)


def _check_shapes(model: nn.Module, expected: dict[str, torch.Size]) -> None:
    """transformers 5.17 takes a tensor of any shape once there is a quantizer."""
    for name, parameter in model.named_parameters():
        if parameter.shape != expected.get(name, parameter.shape):
            raise RuntimeError(
                f"{name} is {list(parameter.shape)} in the folder, but {list(expected[name])} by the config. "
                "Correct the config, or upgrade transformers: this one cannot apply ignore_mismatched_sizes here."
            )


register_quantization_config(QUANT_METHOD)(QTensorConfig)
register_quantizer(QUANT_METHOD)(QTensorQuantizer)
torch.serialization.add_safe_globals(
    [QTensorQuantizer, (QTensorQuantizer, "qtensor.formats.pretrained.quantizer.QTensorQuantizer")]
)
