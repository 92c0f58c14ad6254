"""Running a bf16 or fp16 model on a CPU that has no instructions for it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops import PLAIN_TYPES

_MATMULS = (F.linear, torch.addmm, F.scaled_dot_product_attention)
_UPCAST_AT_ONCE = 2**24  # elements of a weight


def fast_matmuls(dtype: torch.dtype, device: torch.device) -> contextlib.AbstractContextManager:
    """Return a context that runs matmuls in fp32 on such a CPU, which is many times faster than PyTorch's fallback."""
    if device.type != "cpu" or dtype == torch.float32 or _has_native_matmul(dtype):
        return contextlib.nullcontext()
    return _UpcastMatmuls(dtype)


def _has_native_matmul(dtype: torch.dtype) -> bool:
    """Whether oneDNN has bf16 or fp16 matmuls for this CPU. If PyTorch cannot tell, fp32 is the safe choice."""
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return hasattr(torch.ops.mkldnn, name) and getattr(torch.ops.mkldnn, name)()


class _UpcastMatmuls(TorchFunctionMode):
    """Upcasts matmul operands to fp32, and rounds the result back to the model's dtype. Int8 layers are left alone."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func not in _MATMULS or "out" in kwargs or not self._can_upcast([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        if func is F.linear and len(args) > 1 and args[1].ndim == 2 and args[1].numel() > _UPCAST_AT_ONCE:
            return self._linear_in_chunks(*args, **kwargs)
        return func(*map(_upcast, args), **{key: _upcast(value) for key, value in kwargs.items()}).to(self.dtype)

    def _linear_in_chunks(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """An fp32 copy of a whole output head would take more memory than all else."""
        rows = max(1, _UPCAST_AT_ONCE // weight.shape[1])
        chunks = weight.split(rows)
        biases = [None] * len(chunks) if bias is None else bias.float().split(rows)
        x, pairs = x.float(), zip(chunks, biases, strict=True)
        return torch.cat([F.linear(x, chunk.float(), own).to(self.dtype) for chunk, own in pairs], dim=-1)

    def _can_upcast(self, values: list) -> bool:
        tensors = [value for value in values if isinstance(value, Tensor)]
        return all(type(each) in PLAIN_TYPES and each.dtype in (self.dtype, torch.bool) for each in tensors)


def _upcast(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
