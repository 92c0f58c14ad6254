"""Which Ascend chip a tensor is on."""

import functools

import torch
import torch_npu


def check_machine() -> None:
    if not torch_npu.npu.is_available():
        raise RuntimeError("torch_npu finds no NPU")


@functools.cache
def is_310p(device: torch.device) -> bool:
    """Whether the chip is a 310P: no bf16, int32 output or prefetch, and another weight layout."""
    return "310P" in torch_npu.npu.get_device_name(device.index)


def check_dtype(dtype: torch.dtype, device: torch.device) -> None:
    if dtype == torch.bfloat16 and is_310p(device):
        raise ValueError("An int8 layer cannot run in bf16 on an Ascend 310P, which lacks it. Cast the model to fp16.")
