"""Encoding a quantized model's tensors as compressed-tensors."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...attention.scales import KEY_SCALE
from ...models.module_view import is_conv1d, output_head
from ...tensors.int8.weight import Int8Weight
from ..hf_checkpoint import FLOAT
from ..stored_layout import EXPERT_LAYER, stored_name
from .schema import ASYMMETRIC, DYNAMIC, EXPERTS_FOR_TRANSFORMERS, FORMAT, INPUTS, SYMMETRIC, WEIGHTS


def encode(stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors to store and each int8 layer's scheme, given folded tensors under a checkpoint's names."""
    if cached := next((key for key in stored if key.endswith(f".{KEY_SCALE}")), None):
        raise ValueError(
            f"compressed-tensors cannot carry {cached}: vLLM takes cache scales to be for FP8, not int8. "
            "Quantize without kv_cache, or use the ascend format."
        )
    weights = {key.removesuffix(".weight"): value for key, value in stored.items() if isinstance(value, Int8Weight)}
    static = ASYMMETRIC if any(weight.zero_point for weight in weights.values()) else SYMMETRIC
    tensors, schemes = dict(stored), {}
    for name, weight in weights.items():
        schemes[name] = static if weight.is_static else DYNAMIC
        codes, scale = weight.codes.T if weight.transposed else weight.codes, weight.scale[:, None]
        is_expert = EXPERT_LAYER.fullmatch(name)  # vLLM transposes the scales of GPT-OSS's experts, but not GPT-2's
        tensors |= {
            f"{name}.weight": codes,
            f"{name}.weight_scale": scale.T if weight.transposed and is_expert else scale,
        }
        if weight.input_scale is not None:
            tensors[f"{name}.input_scale"] = weight.input_scale
        if weight.zero_point is not None and static == ASYMMETRIC:
            tensors[f"{name}.input_zero_point"] = weight.zero_point.to(torch.int8)
    return tensors, schemes


def quantization_config(model: nn.Module, schemes: Mapping[str, str]) -> dict[str, Any]:
    """Describe a model, given the schemes of all its int8 layers.

    transformers matches its own modules' names, and vLLM the checkpoint's, so a renamed layer is listed under both.
    """
    targets: dict[str, list[str]] = defaultdict(list)
    experts = {match["owner"]: scheme for name, scheme in schemes.items() if (match := EXPERT_LAYER.fullmatch(name))}
    int8_experts, head, heads = {_experts_pattern(owner) for owner in experts}, output_head(model), []
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if isinstance(weight, Tensor) and weight.ndim == 2 and not isinstance(module, nn.Embedding):  # routers too
            stored = stored_name(model, name)
            scheme = schemes.get(stored, FLOAT)
            targets[scheme] += dict.fromkeys([name, stored])
            if module is head and scheme != FLOAT:  # vLLM's head is not a Linear, and may have another parent
                heads = [(scheme, rf"re:(.*\.)?{name.rpartition('.')[2]}$")]
        elif name.endswith(".experts") and _experts_pattern(name) not in int8_experts:
            targets[FLOAT].append(_experts_pattern(name))
    ignored = targets.pop(FLOAT, [])
    if len(targets) == 1:
        [(scheme, names)] = targets.items()
        targets[scheme] = [
            "Linear",
            *(name for name, module in model.named_modules() if is_conv1d(module) and name in names),
        ]
    for scheme, pattern in [*heads, *((scheme, _experts_pattern(owner)) for owner, scheme in experts.items())]:
        targets[scheme].append(pattern)
    groups = {
        f"group_{number}": {"targets": names, "weights": WEIGHTS["channel"], "input_activations": INPUTS[scheme]}
        for number, (scheme, names) in enumerate(targets.items())
    }
    has_experts = any(parameter.ndim == 3 and ".experts." in name for name, parameter in model.named_parameters())
    return {
        "quant_method": FORMAT,
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": ({"experts_for_transformers": EXPERTS_FOR_TRANSFORMERS} if has_experts else {}) | groups,
        "ignore": ignored,
        "kv_cache_scheme": None,
    }


def _experts_pattern(owner: str) -> str:
    """Match a block's experts by the block's number, since each engine has its own names for the modules around it."""
    numbered = re.fullmatch(r"(?:.*\.)?(\w+\.\d+)\..*", owner)
    return rf"re:(.*\.)?{re.escape(numbered[1]) if numbered else ''}\.(.*\.)?experts\."
