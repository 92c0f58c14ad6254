"""Encoding a quantized model's state dict in the Ascend format."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...quantization.attention_scales import QUERY_SCALE
from ...tensors.int8.weight import Int8Weight
from . import schema
from .schema import CACHE, CACHE_STEMS, DYNAMIC, STATIC, UNQUANTIZED


def encode(state: Mapping[str, Tensor], dtype: torch.dtype) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors to store and their labels, given folded tensors under a checkpoint's names."""
    tensors: dict[str, Tensor] = {}
    labels: dict[str, str] = {}
    for key, tensor in state.items():
        name, _, attribute = key.rpartition(".")
        if isinstance(tensor, Int8Weight) and tensor.is_static:
            label, own = STATIC, _encode_static(name, tensor, state.get(f"{name}.bias"), dtype)
        elif isinstance(tensor, Int8Weight):
            label, own = DYNAMIC, _encode_weight(tensor)
        elif attribute in CACHE_STEMS:
            if f"{name}.kv_b_proj.weight" in state:
                raise ValueError(f"vllm-ascend caches {name}'s latents, not its keys. Quantize without kv_cache=True.")
            stem, flat = CACHE_STEMS[attribute], tensor.flatten().float()
            label, own = CACHE, {f"{stem}_scale": flat, f"{stem}_offset": torch.zeros_like(flat)}
        elif attribute == QUERY_SCALE:  # the engine keeps queries in float
            continue
        else:
            label, own = UNQUANTIZED, {attribute: tensor}
        tensors |= {f"{name}.{field}": value for field, value in own.items()}
        labels |= {f"{name}.{field}": label for field in own}
    return tensors, labels


def description(labels: Mapping[str, str], extras: Iterable[str]) -> dict[str, Any]:
    """Return the description file's content, given the labels of the model's tensors and the names of the others."""
    header = {"version": schema.VERSION, "model_quant_type": STATIC if STATIC in labels.values() else DYNAMIC}
    if CACHE in labels.values():
        header |= {"kv_cache_type": CACHE, "kv_quant_type": CACHE}
    floats = dict.fromkeys(extras, UNQUANTIZED)
    return header | {"group_size": 0, "metadata": {}} | schema.TIED_HEAD | dict(labels) | floats


def _encode_weight(weight: Int8Weight) -> dict[str, Tensor]:
    column = weight.scale[:, None]
    return {"weight": weight.codes, "weight_scale": column, "weight_offset": torch.zeros_like(column)}


def _encode_static(name: str, weight: Int8Weight, bias: Tensor | None, dtype: torch.dtype) -> dict[str, Tensor]:
    assert weight.input_scale is not None and weight.zero_point is not None
    input_scale = schema.served_input_scale(name, weight.input_scale, dtype)
    deq_scale = input_scale * weight.scale
    bias_steps = torch.zeros_like(deq_scale) if bias is None else bias.double() / deq_scale
    return _encode_weight(weight) | {
        "input_scale": input_scale,
        "input_offset": weight.zero_point.float(),
        "deq_scale": schema.encode_deq_scale(deq_scale, dtype),
        "quant_bias": schema.quant_bias(name, bias_steps, schema.offset_sums(weight.codes, weight.zero_point)),
    }
