"""The names in a file, and the marker that says how a layer is quantized."""

import json

import torch
from torch import Tensor

FORMAT = "comfy"
VERSION = 1
VERSION_KEY = "qtensor_comfy_version"  # in the header of the files that qtensor writes
HEADER_MARKERS = "_quantization_metadata"
INT8 = "int8_tensorwise"
DEFAULT_GROUP_SIZE = 256

# What follows a layer's name.
WEIGHT, SCALE, MARKER = "weight", "weight_scale", "comfy_quant"
SMOOTHING, INPUT_SCALE = "pre_quant_scale", "input_scale"


def marker_tensor(group: int) -> Tensor:
    rotation = {"convrot": True, "convrot_groupsize": group} if group > 1 else {}
    return torch.tensor(list(json.dumps({"format": INT8} | rotation).encode()), dtype=torch.uint8, device="cpu")


def key_in(layer: str, name: str) -> str:
    return f"{layer}.{name}" if layer else name
