"""Running a bf16 or fp16 model on a CPU that has no instructions for it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._compat import GROUPED_MM, private
from ..ops import PLAIN_TYPES

_MATMULS = (F.linear, torch.addmm, F.scaled_dot_product_attention)
_UPCAST_AT_ONCE = 2**24  # elements of a weight
_EXPERT_CHUNK = 2**20  # an expert has few tokens, so its copy must stay in the cache to pay

_scoped_library = private("torch.library:_scoped_library")


@contextlib.contextmanager
def fast_matmuls(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Run matmuls in fp32 on such a CPU, which is many times faster than PyTorch's fallback."""
    if device.type != "cpu" or dtype == torch.float32 or _has_native_matmul(dtype):
        yield
        return
    # A kernel runs below calibration's watch on the experts, which would keep each fp32 copy that a mode made.
    kernel = functools.partial(_grouped_mm, torch.library.get_kernel(GROUPED_MM, "CPU"))
    with _scoped_library("aten", "IMPL") as library, _UpcastMatmuls(dtype):
        library.impl(GROUPED_MM, kernel, "CPU", with_keyset=True)
        yield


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
            return _linear_in_chunks(*args, **kwargs)
        return func(*map(_upcast, args), **{key: _upcast(value) for key, value in kwargs.items()}).to(self.dtype)

    def _can_upcast(self, values: list) -> bool:
        tensors = [value for value in values if isinstance(value, Tensor)]
        return all(type(each) in PLAIN_TYPES and each.dtype in (self.dtype, torch.bool) for each in tensors)


def _linear_in_chunks(x: Tensor, weight: Tensor, bias: Tensor | None = None, size: int | None = None) -> Tensor:
    """An fp32 copy of a whole output head would take more memory than all else."""
    rows = max(1, (size or _UPCAST_AT_ONCE) // weight.shape[1])
    chunks = weight.split(rows)
    biases = [None] * len(chunks) if bias is None else bias.float().split(rows)
    x, pairs = x.float(), zip(chunks, biases, strict=True)
    return torch.cat([F.linear(x, chunk.float(), own).to(weight.dtype) for chunk, own in pairs], dim=-1)


def _grouped_mm(stock: Any, keys: Any, x: Tensor, stack: Tensor, offsets: Tensor | None = None, *others: Any) -> Tensor:
    if (x.ndim, stack.ndim) != (2, 3) or offsets is None or others or x.dtype == torch.float32:
        return stock.call_boxed(keys, x, stack, offsets, *others)
    output = x.new_zeros(len(x), stack.shape[2])
    for matrix, (start, stop) in zip(stack, itertools.pairwise([0, *offsets.tolist()]), strict=True):
        if start < stop:
            output[start:stop] = _linear_in_chunks(x[start:stop], matrix.T, size=_EXPERT_CHUNK)
    return output


def _upcast(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
