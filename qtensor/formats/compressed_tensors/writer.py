"""Encoding a quantized model's state dict as compressed-tensors."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...attention.scales import KEY_SCALE
from ...tensors.int8.weight import Int8Weight
from .schema import ASYMMETRIC, DYNAMIC, FORMAT, INPUTS, SYMMETRIC, WEIGHTS


def encode(state: dict[str, Tensor], head: str, linears: list[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors to store and the `quantization_config`, given a folded state dict and the layers' names."""
    if cached := next((key for key in state if key.endswith(f".{KEY_SCALE}")), None):
        raise ValueError(
            f"compressed-tensors cannot carry {cached}: vLLM takes cache scales to be for FP8, not int8. "
            "Quantize without kv_cache, or use the ascend format."
        )
    weights = {name: weight for name in linears if isinstance(weight := state.get(f"{name}.weight"), Int8Weight)}
    static = ASYMMETRIC if any(weight.zero_point for weight in weights.values()) else SYMMETRIC
    tensors, targets = dict(state), defaultdict(list)
    for name, weight in weights.items():
        targets[static if weight.is_static else DYNAMIC].append(name)
        tensors |= {f"{name}.weight": weight.codes, f"{name}.weight_scale": weight.scale[:, None]}
        if weight.input_scale is not None:
            tensors[f"{name}.input_scale"] = weight.input_scale
        if weight.zero_point is not None and static == ASYMMETRIC:
            tensors[f"{name}.input_zero_point"] = weight.zero_point.to(torch.int8)
    groups = {
        f"group_{number}": {
            "targets": ["Linear"] if len(targets) == 1 and head not in names else names,  # vLLM's head is not a Linear
            "weights": WEIGHTS["channel"],
            "input_activations": INPUTS[scheme],
        }
        for number, (scheme, names) in enumerate(targets.items())
    }
    return tensors, {
        "quant_method": FORMAT,
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [name for name in linears if name not in weights],
        "kv_cache_scheme": None,
    }
