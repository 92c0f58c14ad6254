"""ModelSlim's W8A8 layout, which vllm-ascend reads."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...io.folders import CONFIG, GET_IT_AGAIN, read_json
from ...io.safetensors_reader import dtype_name
from ...models.decoder import HEAD, Decoder
from ...ops import FLOAT_DTYPES
from ...tensors.int8.weight import Int8Weight
from ..hf_checkpoint import Checkpoint
from . import scales as scales

FORMAT, STEM, DESCRIPTION = "ascend", "quant_model_weights", "quant_model_description.json"
VERSION = "1.0.0"
UNQUANTIZED, STATIC, DYNAMIC, SPARSE, COMPRESSED, CACHE = "FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8S", "W8A8SC", "C8"

_CACHE_PROJECTIONS = {"key_scale": "k_proj", "value_scale": "v_proj"}


def description_name(folder: Path) -> str | None:
    """Older writers add the type to the name."""
    names = [path.name for path in folder.glob("quant_model_description*.json")]
    return min(names, key=len, default=None)


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"Ascend serves int8 models in bfloat16 or float16, not {dtype_name(dtype)}. Choose one.")


def encode(state: dict[str, Tensor], dtype: torch.dtype) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the description, for a folded state dict."""
    if isinstance(state.get(f"{HEAD}.weight"), Int8Weight):
        raise ValueError(f"vllm-ascend keeps {HEAD} in float. Quantize without quantize_head.")
    tensors: dict[str, Tensor] = {}
    labels = {f"{HEAD}.weight": UNQUANTIZED}  # the engine looks the head up even if it is tied
    for key, tensor in state.items():
        name, _, attribute = key.rpartition(".")
        if isinstance(tensor, Int8Weight) and tensor.is_static:
            label, own = STATIC, _encode_static(name, tensor, state.get(f"{name}.bias"), dtype)
        elif isinstance(tensor, Int8Weight):
            label, own = DYNAMIC, _encode_weight(tensor)
        elif attribute in _CACHE_PROJECTIONS:
            stem, flat = f"{_CACHE_PROJECTIONS[attribute]}.kv_cache", tensor.flatten().float()
            label, own = CACHE, {f"{stem}_scale": flat, f"{stem}_offset": torch.zeros_like(flat)}
        elif attribute == "query_scale":  # the engine keeps queries in float
            continue
        else:
            label, own = UNQUANTIZED, {attribute: tensor}
        tensors |= {f"{name}.{field}": value for field, value in own.items()}
        labels |= {f"{name}.{field}": label for field in own}
    header = {"version": VERSION, "model_quant_type": STATIC if STATIC in labels.values() else DYNAMIC}
    if CACHE in labels.values():
        header |= {"kv_cache_type": CACHE, "kv_quant_type": CACHE}
    return tensors, header | {"group_size": 0, "metadata": {}} | labels


def _encode_weight(weight: Int8Weight) -> dict[str, Tensor]:
    column = weight.scale[:, None]
    return {"weight": weight.codes, "weight_scale": column, "weight_offset": torch.zeros_like(column)}


def _encode_static(name: str, weight: Int8Weight, bias: Tensor | None, dtype: torch.dtype) -> dict[str, Tensor]:
    assert weight.input_scale is not None and weight.zero_point is not None
    input_scale = scales.served_input_scale(name, weight.input_scale, dtype)
    deq_scale = input_scale * weight.scale
    bias_steps = torch.zeros_like(deq_scale) if bias is None else bias.double() / deq_scale
    return _encode_weight(weight) | {
        "input_scale": input_scale,
        "input_offset": weight.zero_point.float(),
        "deq_scale": scales.encode_deq_scale(deq_scale, dtype),
        "quant_bias": scales.quant_bias(name, bias_steps, scales.offset_sums(weight.codes, weight.zero_point)),
    }


class AscendCheckpoint(Checkpoint):
    format = FORMAT
    _stems = (STEM, "quant_model_weight*", "model")
    _layer_tensors = ("weight_scale", "weight_offset", "input_scale", "input_offset", "deq_scale", "quant_bias")

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._description_path = folder / (description_name(folder) or DESCRIPTION)
        self.description = read_json(folder, self._description_path.name)
        super().__init__(folder, config)

    def state_dict(self) -> dict[str, Tensor]:
        state = super().state_dict()
        for key in [key for key in state if key.endswith("norm.bias")]:
            if state.pop(key).any():
                raise ValueError(
                    f"{key} in {self.folder} shifts a norm's output, which transformers' models cannot do. "
                    "Quantize the model again with smoothing that only scales."
                )
        return state

    def read_layer(self, name: str, codes: Tensor) -> tuple[Int8Weight, Tensor | None]:
        rows, has_bias = self._rows(name), f"{name}.bias" in self.files.specs
        if self.schemes[name] == DYNAMIC:
            bias = self._vector(f"{name}.bias", FLOAT_DTYPES, (rows,)) if has_bias else None
            return Int8Weight.from_codes(codes, self._weight_scale(name), dtype=self.dtype), bias
        input_scale, zero_point, deq_scale, quant_bias = self._static(name)
        weight = Int8Weight.from_codes(
            codes, deq_scale / input_scale, input_scale=input_scale, zero_point=zero_point, dtype=self.dtype
        )
        # The engine adds quant_bias alone, so the bias comes from that. Writers round it in fp32.
        steps = quant_bias + scales.offset_sums(codes, zero_point)
        has_bias |= bool((steps.abs() > 1 + quant_bias.abs() * 2.0**-20).any())
        return weight, (steps * deq_scale).float() if has_bias else None

    def engine_tensors(self, name: str, dtype: torch.dtype) -> dict[str, Tensor]:
        if self.schemes[name] == DYNAMIC:
            column = self._weight_scale(name)[:, None]
            return {"weight_scale": column, "weight_offset": torch.zeros_like(column)}
        stored_scale, zero_point, deq_scale, quant_bias = self._static(name)
        input_scale, column = scales.served_input_scale(name, stored_scale, dtype), (deq_scale / stored_scale)[:, None]
        if dtype != self.dtype and (ratio := input_scale / stored_scale) != 1:
            offsets = scales.offset_sums(self.files.view(f"{name}.weight"), zero_point)
            deq_scale, quant_bias = deq_scale * ratio, scales.quant_bias(name, (quant_bias + offsets) / ratio, offsets)
        tensors = {
            "input_scale": input_scale.to(dtype),
            "input_offset": zero_point,
            "deq_scale": scales.encode_deq_scale(deq_scale, dtype),
            "quant_bias": quant_bias,
        }
        if self.schemes[name] == STATIC:
            tensors |= {"weight_scale": column.to(dtype), "weight_offset": torch.zeros_like(column, dtype=dtype)}
        return tensors

    def cache_scales(self) -> dict[str, Tensor]:
        if self.description.get("kv_cache_type", self.description.get("kv_quant_type")) != CACHE:
            return {}
        if any(self.files.view(key).any() for key in self.files.specs if key.endswith(".kv_cache_offset")):
            warnings.warn(f"The cache scales of {self.folder} are not used, since they have offsets.", stacklevel=2)
            return {}
        decoder, found = Decoder(self.config, self.folder / CONFIG), {}
        shape, channels = (decoder.kv_heads, decoder.head_size), decoder.kv_heads * decoder.head_size
        for attention in decoder.attention_names():
            for buffer, projection in _CACHE_PROJECTIONS.items():
                key = f"{attention}.{projection}.kv_cache_scale"
                found[f"{attention}.{buffer}"] = self._scales(key, (channels,), (channels, 1), shape).view(shape)
        return found

    def check_shardable(self, dtype: torch.dtype) -> None:
        check_dtype(dtype)
        if SPARSE in self.schemes.values() and dtype != torch.float16:
            raise ValueError(f"{self.folder} is {SPARSE}, for the 310P, which has no bfloat16. Use float16.")
        if cached := next((key for key in self.files.specs if key.endswith(".kv_cache_scale")), None):
            raise ValueError(
                f"Shards cannot carry {cached}: vllm-ascend's sharded_state loader has room for one value in its "
                f"place. Serve {self.folder} unsharded, or quantize without kv_cache."
            )

    def _static(self, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        self._check_symmetric(f"{name}.weight_offset")
        shapes = (self._rows(name),), (self._rows(name), 1)
        deq_scale = self._vector(key := f"{name}.deq_scale", (torch.float32, torch.int64), *shapes)
        return (
            self._scales(f"{name}.input_scale", (1,), ()),
            self._zero_point(f"{name}.input_offset"),
            self._checked_scales(key, scales.decode_deq_scale(deq_scale)),
            self._vector(f"{name}.quant_bias", (torch.int32,), *shapes),
        )

    def _weight_scale(self, name: str) -> Tensor:
        self._check_symmetric(f"{name}.weight_offset")
        return self._scales(f"{name}.weight_scale", (self._rows(name), 1), (self._rows(name),))

    def _is_extra(self, key: str) -> bool:
        return super()._is_extra(key) or key.endswith((".kv_cache_scale", ".kv_cache_offset"))

    def _stores_bias(self, name: str) -> bool:
        return self.schemes.get(name, DYNAMIC) == DYNAMIC or f"{name}.bias" in self.files.specs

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
                raise ValueError(f"{self._description_path} does not list {key}. {GET_IT_AGAIN}")
            if (label := self.description[key]) in (STATIC, DYNAMIC, SPARSE):
                schemes[key.removesuffix(".weight")] = label
            elif label != UNQUANTIZED:
                raise ValueError(
                    f"{self._description_path} labels {key} {label}, which is not supported. "
                    f"Use a checkpoint of {STATIC}, {DYNAMIC} or {SPARSE} layers."
                )
        return schemes
