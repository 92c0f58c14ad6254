"""The arithmetic of a static layer on Ascend: `y = (x_q · W_qᵀ + quant_bias) × deq_scale`."""

import torch
from torch import Tensor

from ...io.safetensors_reader import are_scales, dtype_name
from ...kernels.blocks import row_chunks

_INT32_MAX = 2**31 - 1


def served_input_scale(name: str, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The engine casts it to the model's dtype and inverts it there, so all else must follow from the rounded one."""
    rounded = scale.to(dtype)
    if not are_scales(torch.cat([rounded, 1 / rounded])):
        raise ValueError(
            f"{name} has the input scale {scale.item():.3g}, which {dtype_name(dtype)} cannot hold and invert. "
            "Serve it in bfloat16, or skip the layer."
        )
    return rounded.float()


def encode_deq_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A bf16 model has it in fp32, and an fp16 one has the same bits in an int64."""
    return scale if dtype == torch.bfloat16 else scale.view(torch.int32).long()


def decode_deq_scale(stored: Tensor) -> Tensor:
    """`npu_trans_quant_param` sets flags above the low 32 bits, which this drops."""
    return stored.int().view(torch.float32) if stored.dtype == torch.int64 else stored


def offset_sums(codes: Tensor, zero_point: Tensor) -> Tensor:
    """What the input's zero point adds to each output's integer sum."""
    sums = torch.cat([codes[rows].sum(dim=1, dtype=torch.int32) for rows in row_chunks(*codes.shape)])
    return sums.double() * zero_point.double()


def quant_bias(name: str, bias_steps: Tensor, offsets: Tensor) -> Tensor:
    """From the bias in steps of `deq_scale`."""
    steps = (bias_steps - offsets).round()
    if not (steps.abs() <= _INT32_MAX).all():
        raise ValueError(f"The bias of {name} does not fit int32 at the layer's scales. Skip the layer.")
    return steps.int()
