"""Reading an Ascend checkpoint, for loading and for sharding."""

import warnings
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor, nn

from ...io.folders import CONFIG, DAMAGE_HINT, read_json
from ...io.safetensors_reader import TensorSpec
from ...ops import FLOAT_DTYPES
from ...tensors.int8.weight import Int8Weight
from ..engines.config_view import DecoderSpec
from ..engines.modules import heads
from ..hf_checkpoint import HFCheckpoint
from . import schema
from .schema import CACHE, CACHE_STEMS, DESCRIPTION, DYNAMIC, SPARSE, STATIC, UNQUANTIZED


class AscendCheckpoint(HFCheckpoint):
    """An Ascend checkpoint. Its schemes are the labels in its description file."""

    format = schema.FORMAT
    _stems = (schema.STEM, "quant_model_weight*", "model")
    _layer_tensors = ("weight_scale", "weight_offset", "input_scale", "input_offset", "deq_scale", "quant_bias")
    _cache_suffixes = (".kv_cache_scale", ".kv_cache_offset")
    _schemes_with_fused_bias = (STATIC, SPARSE)

    def __init__(self, folder: Path) -> None:
        self._description_path = folder / (schema.description_name(folder) or DESCRIPTION)
        self.description = read_json(folder, self._description_path.name)
        super().__init__(folder)

    def read(self, model: nn.Module, names: Collection[str] | None = None) -> dict[str, Tensor]:
        state = super().read(model, names)
        for key in [key for key in state if key.endswith("norm.bias") and not _has_bias(model, key)]:
            if state.pop(key).any():
                raise ValueError(
                    f"{key} in {self.folder} shifts a norm's output, which transformers' models cannot do. "
                    "Quantize the model again with smoothing that only scales."
                )
        return state

    def extras(self, model: nn.Module) -> dict[str, TensorSpec]:
        """Writers give every norm a bias if one has any, so one of zeros is no part of the model."""
        found = super().extras(model).items()
        return {key: spec for key, spec in found if not key.endswith("norm.bias") or self.files.view(key).any()}

    def read_layer(self, name: str, codes: Tensor) -> tuple[Int8Weight, Tensor | None]:
        rows, has_bias = self._out_features(name), f"{name}.bias" in self.files.specs
        if self.schemes[name] == DYNAMIC:
            bias = self._read_vector(f"{name}.bias", FLOAT_DTYPES, (rows,)) if has_bias else None
            return Int8Weight.from_codes(codes, self._read_weight_scale(name), dtype=self.dtype), bias
        input_scale, zero_point, deq_scale, quant_bias = self._read_static(name)
        weight = Int8Weight.from_codes(
            codes, deq_scale / input_scale, input_scale=input_scale, zero_point=zero_point, dtype=self.dtype
        )
        # The engine adds only quant_bias, so the bias is recovered from it. Writers round it in fp32.
        steps = quant_bias + schema.offset_sums(codes, zero_point)
        has_bias |= bool((steps.abs() > 1 + quant_bias.abs() * 2.0**-20).any())
        return weight, (steps * deq_scale).float() if has_bias else None

    def engine_tensors(self, name: str, dtype: torch.dtype) -> dict[str, Tensor]:
        if self.schemes[name] == DYNAMIC:
            column = self._read_weight_scale(name)[:, None]
            return {"weight_scale": column, "weight_offset": torch.zeros_like(column)}
        stored_scale, zero_point, deq_scale, quant_bias = self._read_static(name)
        input_scale = schema.served_input_scale(name, stored_scale, dtype)
        column = (deq_scale / stored_scale)[:, None]
        ratio = input_scale / stored_scale
        if dtype != self.dtype and ratio != 1:
            offsets = schema.offset_sums(self.files.view(f"{name}.weight"), zero_point)
            deq_scale, quant_bias = deq_scale * ratio, schema.quant_bias(name, (quant_bias + offsets) / ratio, offsets)
        tensors = {
            "input_scale": input_scale.to(dtype),
            "input_offset": zero_point,
            "deq_scale": schema.encode_deq_scale(deq_scale, dtype),
            "quant_bias": quant_bias,
        }
        if self.schemes[name] == STATIC:
            tensors |= {"weight_scale": column.to(dtype), "weight_offset": torch.zeros_like(column, dtype=dtype)}
        return tensors

    def attention_scales(self) -> dict[str, Tensor]:
        if self.description.get("kv_cache_type", self.description.get("kv_quant_type")) != CACHE:
            return {}
        if any(self.files.view(key).any() for key in self.files.specs if key.endswith(".kv_cache_offset")):
            warnings.warn(f"The cache scales of {self.folder} are not used, since they have offsets.", stacklevel=2)
            return {}
        decoder, found = DecoderSpec(self.config, self.folder / CONFIG), {}
        _, kv = heads(decoder.settings)
        shape, channels = (kv.units, kv.width), kv.length
        for stored, attention in decoder.attention_names().items():
            for buffer, stem in CACHE_STEMS.items():
                key = f"{stored}.{stem}_scale"
                found[f"{attention}.{buffer}"] = self._read_scales(key, (channels,), (channels, 1), shape).view(shape)
        return found

    def check_shardable(self, dtype: torch.dtype) -> None:
        schema.check_dtype(dtype)
        if SPARSE in self.schemes.values() and dtype != torch.float16:
            raise ValueError(f"{self.folder} is {SPARSE}, for the 310P, which has no bfloat16. Use float16.")
        cached = [key for key in self.files.specs if key.endswith(".kv_cache_scale")]
        if cached:
            raise ValueError(
                f"Shards cannot carry {cached[0]}: vllm-ascend's sharded_state loader takes a single value for it. "
                f"Serve {self.folder} unsharded, or quantize without kv_cache=True."
            )

    def _read_static(self, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Read a static layer's input scale, zero point, `deq_scale` and `quant_bias`."""
        self._check_symmetric(f"{name}.weight_offset")
        shapes = (self._out_features(name),), (self._out_features(name), 1)
        key = f"{name}.deq_scale"
        deq_scale = self._read_vector(key, (torch.float32, torch.int64), *shapes)
        return (
            self._read_scales(f"{name}.input_scale", (1,), ()),
            self._read_zero_point(f"{name}.input_offset"),
            self._checked_scales(key, schema.decode_deq_scale(deq_scale)),
            self._read_vector(f"{name}.quant_bias", (torch.int32,), *shapes),
        )

    def _read_weight_scale(self, name: str) -> Tensor:
        self._check_symmetric(f"{name}.weight_offset")
        return self._read_scales(f"{name}.weight_scale", (self._out_features(name), 1), (self._out_features(name),))

    def _find_dtype(self) -> torch.dtype:
        stated = super()._find_dtype()
        if SPARSE in self.schemes.values():  # it is for the 310P, which has no bf16
            return torch.float16
        if stated != torch.float32:
            return stated
        encodings = {spec.dtype for key, spec in self.files.specs.items() if key.endswith(".deq_scale")}
        return torch.float16 if torch.int64 in encodings else torch.bfloat16

    def _find_schemes(self) -> dict[str, str]:
        schemes = {}
        for key in (key for key in self.files.specs if key.endswith(".weight")):
            if key not in self.description:
                raise ValueError(f"{self._description_path} does not list {key}. {DAMAGE_HINT}")
            label = self.description[key]
            if label in (STATIC, DYNAMIC, SPARSE):
                schemes[key.removesuffix(".weight")] = label
            elif label != UNQUANTIZED:
                raise ValueError(
                    f"{self._description_path} labels {key} {label}, which is not supported. "
                    f"Use a checkpoint of {STATIC}, {DYNAMIC} or {SPARSE} layers."
                )
        return schemes


def _has_bias(model: nn.Module, key: str) -> bool:
    """Whether the model has this bias, as a LayerNorm does and an RMSNorm does not."""
    try:
        model.get_parameter(key)
    except AttributeError:
        return False
    return True
