"""Running a bf16 or fp16 model on a CPU that has no instructions for it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops import PLAIN_TYPES

_PRODUCTS = (F.linear, torch.addmm, F.scaled_dot_product_attention)


def fast_products(dtype: torch.dtype, device: torch.device) -> contextlib.AbstractContextManager:
    """PyTorch's fallback for such a CPU is many times slower than widening each product's factors to fp32."""
    if device.type != "cpu" or dtype == torch.float32 or _is_native(dtype):
        return contextlib.nullcontext()
    return _WidenedProducts(dtype)


def _is_native(dtype: torch.dtype) -> bool:
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return hasattr(torch.ops.mkldnn, name) and getattr(torch.ops.mkldnn, name)()


class _WidenedProducts(TorchFunctionMode):
    """The result is rounded back, so the model still computes in its own dtype. Int8 layers are left alone."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or "out" in kwargs or not self._takes([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        return func(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()}).to(self.dtype)

    def _takes(self, values: list) -> bool:
        tensors = [value for value in values if isinstance(value, Tensor)]
        return all(type(each) in PLAIN_TYPES and each.dtype in (self.dtype, torch.bool) for each in tensors)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
