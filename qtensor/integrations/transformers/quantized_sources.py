"""Giving transformers' loader floats in place of a folder's FP8 or MXFP4 codes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...formats.float_codes import CodedWeight, CodeScheme, quantization_settings
from ...formats.foreign_codes import check_float_specs, weight_file_specs
from ...io.safetensors_reader import TensorSpec
from ...models.hf.model import drop_quantization_config


def take_scheme(config: Any) -> CodeScheme | None:
    """Remove from a config the scheme that transformers would load by, and return it. Raise if it is not known."""
    settings = quantization_settings(config.to_dict())
    if not settings:
        return None
    scheme = CodeScheme.parse(settings, Path(config.name_or_path))
    drop_quantization_config(config)
    return scheme


class QuantizedSource:
    """The files that `from_pretrained` is about to load into a model. The constructor checks their headers."""

    def __init__(self, model: Any, files: Sequence[str], scheme: CodeScheme) -> None:
        if not files:
            raise ValueError(f"A state_dict= of {scheme.method} weights cannot be dequantized. Give their folder.")
        specs, folder = weight_file_specs(files), Path(files[0]).parent
        self._dtype = model.config.dtype
        self._weights, self._replaced = scheme.find(specs, folder)
        floats = {key: TensorSpec(self._dtype, weight.float_shape) for key, weight in self._weights.items()}
        check_float_specs(model, self._others(specs) | floats, folder)

    def as_floats(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return the lazy tensors that the loader would have opened in a float folder."""
        floats = {key: _FloatSlice(weight, state, self._dtype) for key, weight in self._weights.items()}
        return self._others(state) | floats

    def _others(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in tensors.items() if key not in self._replaced}


@dataclass
class _FloatSlice:
    """Like safetensors' slice, it is read when it is indexed."""

    weight: CodedWeight
    stored: Mapping[str, Any]
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:
        return self.weight.dequantize(lambda key: self.stored[key][...], self.dtype)[index]
