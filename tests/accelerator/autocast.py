"""Autocast for the mock device, with CUDA's rules for the ops that transformers models use."""

import functools

import torch
from torch.utils._pytree import tree_map_only

_KEY = "AutocastPrivateUse1"
_LOWER_PRECISION = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d")
_LOWER_PRECISION += ("scaled_dot_product_attention",)
_FP32 = ("layer_norm", "group_norm", "softmax.int", "log_softmax.int", "pow.Tensor_Scalar", "rsqrt", "nll_loss")


def register():
    """The rules last as long as the returned libraries."""
    others, listed = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    for overload in _LOWER_PRECISION + _FP32:
        name, _, variant = overload.partition(".")
        op = getattr(getattr(torch.ops.aten, name), variant or "default")
        listed.impl(op, functools.partial(_cast_and_call, op, overload in _FP32), _KEY)
    return others, listed


def _cast_and_call(op, needs_fp32, *args, **kwargs):
    dtype = torch.float32 if needs_fp32 else torch.get_autocast_dtype("mock")

    def cast(tensor):
        is_eligible = tensor.device.type == "mock" and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible else tensor

    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)
