"""What serving engines ask of an int8 model, beyond what a format can hold."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ...quantization.algorithms.folding import with_inner
from ...quantization.attention_scales import SMALLEST_SCALE
from ...tensors.int8.weight import Int8Weight
from ..hf_checkpoint import FLOAT
from ..stored_layout import EXPERT_LAYER

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "qkv": ("query", "key", "value"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_INTO = {part: fused for fused, parts in _FUSED.items() for part in parts}
_CROSS_QUERY = ".encoder_attn.q_proj"  # it reads the decoder, where its keys and values read the encoder
_BERT_LAYER = re.compile(r"(\w+\.)?(?P<block>encoder\.layer\.\d+\.)(?P<layer>.+)")
_WHISPER_MLP = re.compile(r"model\.(?P<block>(en|de)coder\.layers\.\d+\.)(?P<layer>fc[12])")
_LARGEST_BIAS_STEPS = 2**30  # Ascend adds the bias to the int32 accumulator


def engine_patterns(name: str) -> list[str]:
    """Match a layer of BERT or Whisper, whose names in vLLM and SGLang are neither transformers' nor the checkpoint's.

    An engine that fails to match a float layer builds it in int8, and silently truncates its weight.
    """
    if bert := _BERT_LAYER.fullmatch(name):
        layer = bert["layer"].replace("attention.self.", "attention.output.")
        fused = ["attention.output.qkv_proj"] if layer.endswith(".query") else []
        return [rf"re:(.*\.)?{re.escape(bert['block'] + each)}$" for each in (layer, *fused)]
    if whisper := _WHISPER_MLP.fullmatch(name):
        return [rf"re:(.*\.)?{re.escape(whisper['block'])}mlp\.{whisper['layer']}$"]
    return []


def check_fused_layers(schemes: Mapping[str, str], stored_as: Mapping[str, str]) -> None:
    """Raise unless the weights that engines run as one layer quantize their input alike.

    Args:
        schemes: Each weight's scheme.
        stored_as: The checkpoint's name for each weight that it may join with others.
    """
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key, scheme in schemes.items():
        name = key.removesuffix(".weight")
        parent, _, layer = name.rpartition(".")
        if key in stored_as:
            modules[stored_as[key].removesuffix(".weight")].setdefault(scheme, name)
        if expert := EXPERT_LAYER.fullmatch(name):
            modules[expert["owner"]].setdefault(scheme, name)
        elif parent.endswith(".experts") and not layer.endswith("bias"):
            modules[parent].setdefault(scheme, name)
        elif name != key and layer in _FUSED_INTO and not name.endswith(_CROSS_QUERY):
            modules[f"{parent}.{_FUSED_INTO[layer]}"].setdefault(scheme, name)
    for module, layers in modules.items():
        check_same_scheme(module, layers)


def check_same_scheme(module: str, layers: Mapping[str, str]) -> None:
    """Raise if the parts of a fused layer differ in their scheme. `layers` names one part of each scheme."""
    if len(layers) > 1:
        found = "; ".join(f"{name} is {scheme}" for scheme, name in layers.items())
        raise ValueError(
            f"Engines run {module} as one layer, but its parts differ: {found}. "
            "Quantize all of them together, or list all of them in skip=."
        )


def without_tiny_scales(weight: Int8Weight, bias: Tensor | None) -> Int8Weight:
    """Raise the scales of nearly zero rows, which would underflow in fp16 or make the int32 bias overflow."""
    floor = torch.full_like(weight.scale, SMALLEST_SCALE)
    if bias is not None and weight.input_scale is not None:
        floor = floor.maximum(bias.float().abs() / (weight.input_scale * _LARGEST_BIAS_STEPS))
    tiny = weight.scale < floor
    if not tiny.any():
        return weight
    codes = weight.codes.clone()
    codes[tiny] = (codes[tiny] * (weight.scale / floor)[tiny][:, None]).round().to(torch.int8)
    return with_inner(weight, codes=codes, scale=weight.scale.maximum(floor))


def input_scheme(weight: Tensor) -> str:
    """Describe how a weight quantizes its input. Static experts have no one description."""
    if not isinstance(weight, Int8Weight):
        return FLOAT
    if weight.input_scale is None or weight.zero_point is None:
        return "dynamic"
    return f"static with scale {weight.input_scale.item():.9g} and zero point {weight.zero_point.item()}"
