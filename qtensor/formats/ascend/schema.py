"""The Ascend format's file names and labels, and how it encodes a static layer.

A static layer computes `y = (x_q · W_qᵀ + quant_bias) × deq_scale`.
"""

import re
from pathlib import Path

import torch
from torch import Tensor

from ...io.safetensors_reader import are_scales, dtype_name
from ...kernels.blocks import row_chunks
from ...quantization.attention_scales import KEY_SCALE, VALUE_SCALE
from ..engines.config_view import HEAD

FORMAT, STEM, DESCRIPTION = "ascend", "quant_model_weights", "quant_model_description.json"
VERSION = "1.0.0"
UNQUANTIZED, STATIC, DYNAMIC, SPARSE, COMPRESSED, CACHE = "FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8S", "W8A8SC", "C8"
CACHE_STEMS = {KEY_SCALE: "k_proj.kv_cache", VALUE_SCALE: "v_proj.kv_cache"}  # what the format calls each buffer
TIED_HEAD = {f"{HEAD}.weight": UNQUANTIZED}  # the engine looks the head up even if it is not stored
ALWAYS_FLOAT = re.compile(r"\.kv_b_proj\.weight$")  # the engine multiplies queries and outputs by slices of it


def description_name(folder: Path) -> str | None:
    """The name of a folder's description file, if it has one. Older writers append the quantization type."""
    names = [path.name for path in folder.glob("quant_model_description*.json")]
    return min(names, key=len, default=None)


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"Ascend serves int8 models in bfloat16 or float16, not {dtype_name(dtype)}. Choose one.")


def served_input_scale(name: str, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Round an input scale to `dtype`, in which the engine inverts it. Other tensors must derive from the result."""
    rounded = scale.to(dtype)
    if not are_scales(torch.cat([rounded, 1 / rounded])):
        raise ValueError(
            f"{name} has the input scale {scale.item():.3g}, which {dtype_name(dtype)} cannot hold and invert. "
            "Serve it in bfloat16, or skip the layer."
        )
    return rounded.float()


def encode_deq_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Encode `deq_scale`: as fp32 for a bf16 model, and as the same bits in an int64 for an fp16 one."""
    return scale if dtype == torch.bfloat16 else scale.view(torch.int32).long()


def decode_deq_scale(stored: Tensor) -> Tensor:
    """Decode `deq_scale` to fp32, dropping the flags that `npu_trans_quant_param` sets above the low 32 bits."""
    return stored.int().view(torch.float32) if stored.dtype == torch.int64 else stored


def offset_sums(codes: Tensor, zero_point: Tensor) -> Tensor:
    """The term that the input's zero point adds to each output's int32 accumulator."""
    sums = torch.cat([codes[rows].sum(dim=1, dtype=torch.int32) for rows in row_chunks(*codes.shape)])
    return sums.double() * zero_point.double()


def quant_bias(name: str, bias_steps: Tensor, offsets: Tensor) -> Tensor:
    """Compute `quant_bias` from the bias in units of `deq_scale`, and the `offset_sums`."""
    steps = (bias_steps - offsets).round()
    if not (steps.abs() <= torch.iinfo(torch.int32).max).all():
        raise ValueError(f"The bias of {name} does not fit int32 at the layer's scales. Skip the layer.")
    return steps.int()
