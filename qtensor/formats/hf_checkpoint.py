"""A Hugging Face folder of float weights, and the base class of the int8 formats that serving engines read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..io.folders import CONFIG
from ..io.safetensors_reader import TensorFiles, are_scales, dtype_name
from ..models.config_view import DecoderSpec, is_known_decoder
from ..models.families import family_or_default
from ..ops import FLOAT_DTYPES, MAX_IN_FEATURES
from ..tensors.int8.weight import Int8Weight

SERVED_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
FLOAT = "float"  # the scheme of a layer that is not quantized


class HFCheckpoint:
    """A Hugging Face checkpoint. The constructor validates its JSON and headers; values are validated when read.

    An int8 format sets the class attributes, and overrides the methods from `read_layer` to `_find_dtype`.
    """

    format = "float"
    _stems: tuple[str, ...] = ("model",)
    _layer_tensors: tuple[str, ...] = ()  # an int8 layer's tensors other than its weight and bias
    _extra_suffixes: tuple[str, ...] = ("rotary_emb.inv_freq",)  # of stored tensors that are in no state dict
    _schemes_with_fused_bias: tuple[str, ...] = ()  # their layers need not store the bias as a tensor of its own

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder, self.config = folder, config
        self.family = family_or_default(config.get("model_type"))
        self.files = TensorFiles.find(folder, self._stems)
        self.schemes = self._find_schemes()  # of the int8 layers, by name
        for name in self.schemes:
            spec = self.files.spec(key := f"{name}.weight")
            if spec.dtype != torch.int8 or len(spec.shape) != 2 or not 0 < spec.shape[1] <= MAX_IN_FEATURES:
                raise self.files.error(key, f"is {spec}, and must be an int8 matrix up to {MAX_IN_FEATURES} wide")
        if is_known_decoder(config):
            self._check_shapes(DecoderSpec(config, folder / CONFIG))
        self.dtype = self._find_dtype()  # the dtype to serve in

    def state_dict(self) -> dict[str, Tensor]:
        """Read all tensors under the model's names, with an `Int8Weight` for each int8 layer."""
        dtype, state = self.dtype, {}
        for key in self.other_keys():
            tensor = self.files.read(key)
            state[key] = cast(key, tensor, dtype) if tensor.is_floating_point() else tensor
        for name in self.schemes:
            weight, bias = self.read_layer(name, self.files.read(f"{name}.weight"))
            state[f"{name}.weight"] = weight
            if bias is not None:
                state[f"{name}.bias"] = cast(f"{name}.bias", bias, dtype)
        embedding, head = (state.get(f"{name}.weight") for name in (self.family.embedding, self.family.head))
        is_tied = self.config.get("tie_word_embeddings")
        if is_tied and type(embedding) is Tensor and type(head) is Tensor and torch.equal(embedding, head):
            del state[f"{self.family.head}.weight"]  # some writers store a tied weight twice
        return state | self.cache_scales()

    def other_keys(self) -> list[str]:
        """The keys of the model's tensors outside the int8 layers."""
        own = ("weight", "bias", *self._layer_tensors)
        in_layers = {f"{name}.{tensor}" for name in self.schemes for tensor in own}
        return [key for key in self.files.specs if key not in in_layers and not key.endswith(self._extra_suffixes)]

    def read_layer(self, name: str, codes: Tensor) -> tuple[Int8Weight, Tensor | None]:
        """Return an int8 layer's weight and bias."""
        raise NotImplementedError

    def engine_tensors(self, name: str, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the engine's parameters for an int8 layer, other than its weight and bias."""
        raise NotImplementedError

    def engine_attention(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the state dict of the engine's attention module."""
        return {f"_{name}_scale": torch.tensor(1.0) for name in ("q", "k", "v", "prob")}

    def cache_scales(self) -> dict[str, Tensor]:
        """Return the scales of the int8 KV cache, by buffer name."""
        return {}

    def check_shardable(self, dtype: torch.dtype) -> None:
        """Raise if this checkpoint cannot be sharded for serving in `dtype`."""

    def _find_schemes(self) -> dict[str, str]:
        return {}

    def _find_dtype(self) -> torch.dtype:
        if stated := SERVED_DTYPES.get(str(self.config.get("dtype") or self.config.get("torch_dtype"))):
            return stated
        stored = (self.files.specs[key].dtype for key in self.other_keys() if key.endswith(".weight"))
        return next((dtype for dtype in stored if dtype in FLOAT_DTYPES), torch.float32)

    def _out_features(self, name: str) -> int:
        return self.files.specs[f"{name}.weight"].shape[0]

    def _read_vector(self, key: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        self.files.expect(key, dtypes, *shapes)
        return self.files.read(key).flatten()

    def _read_scales(self, key: str, *shapes: Sequence[int]) -> Tensor:
        return self._checked_scales(key, self._read_vector(key, FLOAT_DTYPES, *shapes).float())

    def _checked_scales(self, key: str, scales: Tensor) -> Tensor:
        if not are_scales(scales):
            raise self.files.error(key, "has a scale that is zero, negative, inf or NaN")
        return scales

    def _read_zero_point(self, key: str) -> Tensor:
        value = self._read_vector(key, (torch.int8, torch.int32, *FLOAT_DTYPES), (1,), ())
        if value.item() not in range(-128, 128):
            raise self.files.error(key, f"is {value.item()}, and must be an integer from -128 to 127")
        return value.to(torch.int8)

    def _check_symmetric(self, key: str) -> None:
        if key in self.files.specs and self.files.view(key).any():
            raise ValueError(f"{key} in {self.folder} is not zero. Quantize the model with symmetric weights.")

    def _check_shapes(self, decoder: DecoderSpec) -> None:
        for name, shape, _, has_bias in decoder.layers():
            self.files.expect(f"{name}.weight", (torch.int8,) if name in self.schemes else FLOAT_DTYPES, shape)
            is_required = self.schemes.get(name) not in self._schemes_with_fused_bias
            if has_bias and (is_required or f"{name}.bias" in self.files.specs):
                self.files.expect(f"{name}.bias", FLOAT_DTYPES, shape[:1])


def cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a tensor, and raise if the result is not finite."""
    if tensor.dtype == dtype:
        return tensor
    result = tensor.to(dtype)
    if result.numel() and not all(bound.isfinite() for bound in result.aminmax()):
        raise ValueError(f"{name} has values that are inf or NaN in {dtype_name(dtype)}. Fix them, or use bfloat16.")
    return result
