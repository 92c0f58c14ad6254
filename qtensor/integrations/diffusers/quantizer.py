"""The `DiffusersQuantizer`. Importing this imports diffusers."""

from pathlib import Path
from typing import Any

import torch
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor, nn

from ...formats.pretrained.reader import PretrainedReader
from ...formats.pretrained.schema import SETTINGS_KEY
from ...formats.weights import read_packed
from ...io.resident_memory import release_pages
from ...models.diffusion import check_no_scales, stays_float32
from ...models.hf.loading import locate_tensor
from ...models.packed_state import add_unpack_hooks
from ...quantization.api import match_layers, quantize_
from ...quantization.calibration.pipeline import calibrate
from ...quantization.config import Int8Config, Int8DynamicConfig
from ...quantization.measured import Int8MeasuredConfig
from ...quantization.selection import LinearLayer, has_int8
from ...tensors.int8.packed import check_packed, is_packed
from ...tensors.int8.weight import Int8Weight
from ..transformers.config import QTensorConfig


class DiffusionQuantizer(DiffusersQuantizer):
    """Connects `from_pretrained` and `from_single_file` to int8 weights. Pickles of whole models name this class."""

    is_serializable = is_trainable = is_compileable = True
    use_keep_in_fp32_modules = True
    supports_parallel_loading = False  # the kernels use every core already

    def __init__(self, quantization_config: QTensorConfig, **kwargs: Any) -> None:
        if not isinstance(quantization_config, QTensorConfig):
            name = type(quantization_config).__name__
            raise TypeError(f"from_pretrained takes no bare {name}. Pass qtensor.QTensorConfig({name}(...)).")
        super().__init__(quantization_config, **kwargs)
        self._config: Any = quantization_config.config or Int8DynamicConfig()  # None for a folder in our format
        self._int8: set[str] = set()
        self._layers: dict[str, LinearLayer] = {}  # those to quantize as they are read, by key

    # diffusers calls these, in this order.

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise NotImplementedError(
                "This device_map puts layers on 'disk', where diffusers would write int8 weights without their scales. "
                "Give the CPU more in max_memory, or leave out device_map and offload the loaded model."
            )

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        """Verify a folder in our format, before anything is loaded."""
        if self.pre_quantized:
            paths = [Path(file) for file in checkpoint_files]
            reader = PretrainedReader(paths[0].parent, [path.name for path in paths])
            self._int8 = {key for key, tensor in reader.stored_tensors() if isinstance(tensor, Int8Weight)}
            self._config = None
        return loaded_keys

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if self._config is None or _has_batches(self._config):
            return
        if not isinstance(self._config, Int8MeasuredConfig):
            self._config = calibrate(model, self._config)
        layers = match_layers(model, self._config, None, set()).layers
        self._layers = {key: layer for layer in layers for key in layer.keys}
        self._int8 = set(self._layers)

    def get_special_dtypes_update(self, model: Any, torch_dtype: torch.dtype | None) -> dict[str, torch.dtype]:
        """The dtypes by which a device map is planned."""
        return dict.fromkeys(self._int8, torch.int8)

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        check_no_scales(state_dict, "This checkpoint")
        packed = {key: value for key, value in state_dict.items() if is_packed(value)}
        if self._config is not None:  # a single file, which no manifest covers
            for key, value in packed.items():
                check_packed(value, key)
        if not packed:
            return state_dict
        with torch.inference_mode(False):
            return state_dict | {key: read_packed(value, key) for key, value in packed.items()}

    def check_if_quantized_param(self, model: Any, value: Tensor, key: str, *args: Any, **kwargs: Any) -> bool:
        """Claim FP8 tensors too, which diffusers leaves to any quantizer to cast."""
        is_ours = key in self._layers or isinstance(value, Int8Weight) or value.dtype == torch.float8_e4m3fn
        return is_ours and value.shape == getattr(*locate_tensor(model, key)).shape  # or diffusers names the shapes

    @torch.inference_mode(False)
    def create_quantized_param(
        self, model: Any, value: Tensor, key: str, device: Any, state_dict: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        module, name = locate_tensor(model, key)
        old, stored = getattr(module, name), state_dict[key]
        if not stored.is_floating_point():
            raise ValueError(f"{key} is {stored.dtype}, so it is quantized already. Give the float model.")
        value = value.to(device, torch.float32 if stays_float32(model, key) else kwargs.get("dtype") or old.dtype)
        if key in self._layers and not isinstance(value, Int8Weight):
            layer = self._layers[key]
            value = self._config._layers[layer.name].quantize(layer.name, value, layer.transposed)
            if stored.is_cpu:
                release_pages(stored.data_ptr(), stored.nbytes)
        if isinstance(old, nn.Parameter):
            value = nn.Parameter(value, old.requires_grad and not isinstance(value, Int8Weight))
        setattr(module, name, value)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if _has_batches(self._config):
            quantize_(model.eval(), self._config, rollback=False)
        model.is_quantized = has_int8(model)
        add_unpack_hooks(model)
        # A loaded model keeps no batches or scales alive, and can be pickled.
        self.quantization_config, self._config, self._int8, self._layers = QTensorConfig(), None, set(), {}
        model.register_to_config(**{SETTINGS_KEY: self.quantization_config})
        return model


def _has_batches(config: Any) -> bool:
    """Random tokens do not count, since no diffusers model runs on them."""
    return isinstance(config, Int8Config) and config._runs_model and not config._is_random


torch.serialization.add_safe_globals([DiffusionQuantizer])
