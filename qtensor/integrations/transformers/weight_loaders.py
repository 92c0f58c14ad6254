"""How weights become int8 during `from_pretrained`: quantized as they are read, or unpacked from a saved model."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.accelerate import get_device

from ...formats.pretrained.reader import PretrainedReader
from ...io.resident_memory import MappedPages, return_freed_memory
from ...models.hf.loading import locate_tensor, planned_dtypes, tied_parameters, ties_applied
from ...models.module_view import attention_layers
from ...models.offloading import is_offloaded, replace_weight, restore_ties, unshare_offloaded
from ...quantization.api import match_layers, quantize_
from ...quantization.attention_scales import SCALE_NAMES
from ...quantization.calibration.apply import apply
from ...quantization.calibration.pipeline import calibrate
from ...quantization.measured import Int8MeasuredConfig
from ...tensors.int8.packed import is_packed, unpack_weight
from ...tensors.int8.weight import Int8Weight
from .quantized_sources import QuantizedSource


class TensorStep(ConversionOps):
    """A step of transformers' loader that maps each tensor by `function(name, tensor)`. None means that it is done."""

    def __init__(self, function: Callable[[str, Any], Any]) -> None:
        self.function = function

    def convert(self, input_dict: dict[str, Any], missing_keys: Any = None, **kwargs: Any) -> dict[str, Any]:
        results = {name: self.function(name, value) for name, value in input_dict.items()}
        for name in [name for name, result in results.items() if result is None]:
            del results[name]
            missing_keys.discard(name)
        return results

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorStep":
        return self  # the loader copies a converter for each key, and the function refers to the model


class WeightLoader:
    """The state of one `from_pretrained`. This base loads floats, and quantizes nothing."""

    device_map: dict[str, Any] | None = None
    source: QuantizedSource | None = None

    def will_be_int8(self, key: str) -> bool:
        return False

    def converters(self, transforms: list[Any]) -> list[Any]:
        """Adapt the model's own renamings and converters."""
        return transforms

    def quantize(self, key: str, value: Any) -> Any:
        return value

    def finish(self, model: Any) -> None:
        """Do what is left once the model is loaded, tied and dispatched."""

    def _is_on_disk(self, key: str) -> bool:
        return self.device_map is not None and get_device(self.device_map, key) == "disk"


class CalibratingLoader(WeightLoader):
    """Loads the float model, since calibration has to run it, and then frees each weight as it is quantized."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def finish(self, model: Any) -> None:
        """Quantize the layers that the checkpoint has. Those that it lacks stay float, so that they can be trained."""

        def is_from_checkpoint(module: nn.Module, _: str) -> bool:
            matrices = (name for name, each in module.named_parameters(recurse=False) if each.ndim > 1)
            return all(_is_from_checkpoint(module, name) for name in matrices)

        quantize_(model, self._config, is_from_checkpoint, rollback=False)


class QuantizingLoader(WeightLoader):
    """Quantizes each weight when transformers has read it, renamed it and merged its experts."""

    def __init__(self, model: Any, config: Any, files: list[str]) -> None:
        with ties_applied(model):
            self._measured = config if isinstance(config, Int8MeasuredConfig) else calibrate(model, config)
            layers = match_layers(model, self._measured, None, set()).layers
        # Tied weights wait for the end, since transformers unties those that the checkpoint stores with other values.
        self._by_key = {key: layer for layer in layers if len(layer.owners) == 1 for key in layer.keys}
        self._shapes = {key: layer.weight.shape for key, layer in self._by_key.items()}
        self._pages = MappedPages(files)

    def will_be_int8(self, key: str) -> bool:
        return key in self._by_key

    def converters(self, transforms: list[Any]) -> list[Any]:
        """Release the experts' pages as soon as they are stacked, before the stacks are joined."""

        def release(_: str, value: Any) -> Any:
            self._pages.release()
            return_freed_memory()
            return value

        for transform in transforms:
            if isinstance(transform, WeightConverter) and len(transform.operations) > 1:
                transform.operations = [transform.operations[0], TensorStep(release), *transform.operations[1:]]
        return transforms

    def quantize(self, key: str, value: Any) -> Any:
        tensor = value[0] if isinstance(value, list) else value
        if key in self._by_key and tensor.shape != self._shapes[key]:
            del self._by_key[key]  # transformers checks the shape only of what is not to be quantized
        if key not in self._by_key or self._is_on_disk(key):  # it can write only floats there
            return value
        layer = self._by_key[key]
        self._pages.release()  # it may have been cast, or moved to its device
        weight = self._measured._layers[layer.name].quantize(layer.name, tensor, layer.transposed)
        self._pages.release()
        return weight

    def finish(self, model: Any) -> None:
        """Quantize what is tied, on disk, or split from a tensor that stays float, if the checkpoint has it."""
        unshare_offloaded(model)
        restore_ties(model)
        floats = match_layers(model, self._measured, None, set()).layers
        layers = [layer for layer in floats if _is_from_checkpoint(*layer.owners[0])]
        apply(layers, self._measured._layers, rollback=False)
        self._pages.release()
        for name, attention in self._measured._attention.items():
            attention._apply_to(model.get_submodule(name))


class UnpackingLoader(WeightLoader):
    """Loads a folder in qtensor's format. The files are verified before anything is loaded.

    If it holds a float model, that is then quantized with `config`, if there is one.
    """

    def __init__(self, model: Any, files: list[str], config: Any) -> None:
        self._model, self._config = model, config
        self._dtypes = planned_dtypes(model)
        self._stored: dict[str, Tensor] = {}  # on the meta device
        if files:
            reader = PretrainedReader(Path(files[0]).parent, [Path(file).name for file in files])
            self._stored = {key: tensor.to("meta") for key, tensor in reader.stored_tensors()}
            if config is not None and reader.is_quantized:
                warnings.warn(
                    f"{reader.folder} is int8 already, and is loaded as it was saved. Leave out quantization_config=, "
                    "or give it the float model.",
                    stacklevel=1,
                )
                self._config = None
            elif config is None and reader.version == 1 and not reader.is_quantized:
                warnings.warn(
                    f"The config says that {reader.folder} is quantized, but it has no int8 weights, so the "
                    "model stays float. To quantize it as it loads, pass quantization_config=qtensor.QTensorConfig().",
                    stacklevel=1,
                )
        self._int8: set[str] = set()  # by the model's names
        self._on_disk: dict[str, Int8Weight] = {}

    def will_be_int8(self, key: str) -> bool:
        return key in self._int8

    def converters(self, transforms: list[Any]) -> list[Any]:
        """Put a converter in front of the model's own, which are for tensors in the original checkpoint's layout."""
        model = self._model
        own = model.state_dict()
        own |= {f"{layer}.{scale}": True for layer in attention_layers(model) for scale in SCALE_NAMES}
        others = [each for each in transforms if not isinstance(each, WeightRenaming)]
        # Renamings serve another class than the one that saved, such as a vision-language model's decoder.
        renamings = [] if self._stored.keys() <= own.keys() else [each for each in transforms if each not in others]
        claimed = []
        for stored, tensor in self._stored.items():
            key = rename_source_key(stored, renamings, [], model.base_model_prefix, own)[0]
            if key not in own:
                continue
            module, name = locate_tensor(model, key)
            if not hasattr(module, name):  # a scale of the int8 cache
                module.register_buffer(name, tensor)
            if isinstance(tensor, Int8Weight) and tensor.shape == own[key].shape:
                self._int8.add(key)
            renamed = rename_source_key(stored, renamings, [])[0]
            if isinstance(tensor, Int8Weight) or key != stored or rename_source_key(renamed, [], others)[1] is not None:
                claimed.append(re.escape(renamed))
        unpack = WeightConverter(f"^({'|'.join(claimed)})$", r"\1", [_Unpack(self._unpack)])
        return [*renamings, unpack, *others] if claimed else [*renamings, *others]

    def finish(self, model: Any) -> None:
        unshare_offloaded(model)
        weights = {locate_tensor(model, key): weight for key, weight in self._on_disk.items()}
        weights |= {target: weights[source] for target, source in tied_parameters(model) if source in weights}
        for (module, name), weight in weights.items():
            replace_weight(module, name, nn.Parameter(weight, requires_grad=False))
        if self._config is not None:
            CalibratingLoader(self._config).finish(model)

    def _unpack(self, key: str, value: list[Tensor]) -> Tensor | None:
        dtype = self._dtypes.get(key, torch.float32)  # the cache's scales are not in an empty model
        if not is_packed(value[0]):  # transformers 5.17 does not cast what it renames in a quantized folder
            return value[0].to(dtype)
        with torch.inference_mode(False):
            weight = unpack_weight(value[0], key)._map_inner(lambda inner: inner, dtype)
            if not (key in self._int8 and self._is_on_disk(key)):
                return nn.Parameter(weight, requires_grad=False)
        self._on_disk[key] = weight  # a view of the checkpoint's file
        return None


def _is_from_checkpoint(module: nn.Module, name: str) -> bool:
    return is_offloaded(module, name) or getattr(getattr(module, name), "_is_hf_initialized", False)


class _Unpack(TensorStep):
    """A converter's first step gets its tensor under the pattern that matched, and not under the tensor's name."""

    def convert(self, input_dict: dict[str, Any], missing_keys: Any = None, **kwargs: Any) -> dict[str, Any]:
        return super().convert({kwargs["full_layer_name"]: next(iter(input_dict.values()))}, missing_keys)
