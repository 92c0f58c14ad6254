"""The linear layer on an Int8Weight, and the fast path from `F.linear` to its kernel."""

import functools
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _compat, ops
from ...ops.launch_cache import is_traced
from ...ops.planned_linear import plan_int8_linear
from . import backward, exporters
from .weight import Int8Weight

_type_of = functools.cache(attrgetter("type"))  # a device builds that string anew each time


def linear(x: Tensor, weight: Int8Weight, bias: Tensor | None) -> Tensor:
    """Multiply `x`, in float or already in int8, by a weight that is a base tensor."""
    exporters.check_not_onnx()
    outputs, inputs = weight.codes.shape
    if not x.ndim or x.shape[-1] != inputs:
        raise RuntimeError(f"An input of shape {list(x.shape)} does not fit an int8 layer of {inputs} input features.")
    if not inputs:  # an empty shard of a row-parallel layer
        zeros = x.new_zeros((*x.shape[:-1], outputs), dtype=x.dtype if x.is_floating_point() else weight.dtype)
        return zeros if bias is None else zeros + bias
    if x.dtype != torch.int8:
        if weight._format.is_cut:
            return linear(*weight._in_whole_blocks(x), bias)
        return ops.int8_linear(x, *weight._quantizer, weight.codes, weight.scale, bias)
    if weight.input_scale is None:
        raise ValueError("This layer computes a scale for each token, so it cannot take int8 input. Pass floats.")
    weight._check_unmixed()
    rows = x.reshape(-1, inputs)
    x_scale = weight.input_scale.expand(rows.shape[0])
    output = ops.int8_matmul(rows, x_scale, weight.zero_point, weight.codes, weight.scale, bias, weight.dtype)
    return output.view(*x.shape[:-1], outputs)


def _fast_linear(
    x: Any, weight: Any, bias: Tensor | None = None, *, transposed: bool = False, **out: Any
) -> Tensor | None:
    """Run the layer without dispatching `t` and `addmm`, which take longer than a token's arithmetic.

    Return None where autograd or dispatch must see the call.
    """
    if out or not isinstance(weight, Int8Weight):
        return None
    if backward.is_differentiated(x, bias):
        return backward.multiply(x, weight, transposed, bias) if weight.ndim == 2 else None
    format = weight._format
    if weight._view is not None or format.transposed != transposed or format.grouped:
        return None
    operands = weight.codes, weight.scale, weight.smoothing, weight.input_scale, weight.zero_point, bias
    bound = [tensor for tensor in operands if tensor is not None]
    settings = launch = None
    if not is_traced():
        # The cache sees whether autocast is on for x, but not its dtype.
        settings = (format, torch.get_autocast_dtype(_type_of(x.device))) if _compat.is_autocast_enabled() else format
        launch = weight._launches.get(None, settings, bound, (x,))
    if launch is not None and not torch.is_grad_enabled():
        return launch(x, *operands)
    with _compat.no_torch_function():  # or reading requires_grad would come back here
        if weight.requires_grad or (bias is not None and bias.shape != weight.scale.shape):
            return None
        return launch(x, *operands) if launch else _plan_and_run(x, weight, operands, settings, bound)


def _plan_and_run(x: Tensor, weight: Int8Weight, operands: tuple, settings: object, bound: list[Tensor]) -> Tensor:
    bias = operands[-1]
    autocasts = _compat.is_autocast_enabled() and x.is_floating_point() and torch.is_autocast_enabled(x.device.type)
    cast = torch.get_autocast_dtype(x.device.type) if autocasts else None
    exporters.check_not_onnx()
    if not torch.compiler.is_compiling() and _compat.is_jit_tracing():
        exporters.prepare_for_jit_trace(weight, needs_grad=False)
    needs_op = is_traced() or weight._format.is_cut
    launch = None if needs_op else plan_int8_linear(x, weight._quantizer, weight.codes, weight.scale, bias, cast)
    if launch is None:
        return linear(x if cast is None else x.to(cast), weight, bias)
    weight._launches.put(None, settings, bound, (x,), launch)
    return launch(x, *operands)


def _fast_addmm(bias: Tensor, x: Tensor, weight: Any = None, *scalars: Any, **options: Any) -> Tensor | None:
    if scalars or options or x.ndim != 2:
        return None
    return _fast_linear(x, weight, bias, transposed=True)  # GPT-2's Conv1D


def _fast_matmul(x: Tensor, weight: Any, **out: Any) -> Tensor | None:
    if out or not isinstance(weight, Int8Weight) or not backward.is_differentiated(x):
        return None
    return backward.multiply(x, weight, transposed=True)


def _fast_mm(x: Tensor, weight: Any, *out_dtype: Any, **out: Any) -> Tensor | None:
    return _fast_matmul(x, weight, **out) if not out_dtype and x.ndim == weight.ndim == 2 else None


Int8Weight._fast_paths |= {F.linear: _fast_linear, torch.addmm: _fast_addmm}
Int8Weight._fast_paths |= dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _fast_matmul)
Int8Weight._fast_paths |= dict.fromkeys((torch.mm, Tensor.mm), _fast_mm)
