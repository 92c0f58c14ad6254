"""Defining ops, and the constants that their checks share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import schema_of, tree_leaves

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FP32, INT32, INT8, UINT8 = (torch.float32,), (torch.int32,), (torch.int8,), (torch.uint8,)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HOST_OPERANDS = ("steps", "lr")  # scalars, which may stay on the CPU

# torch.library.custom_op would add about 15 µs a call, as long as a small layer takes.
_library = torch.library.Library("qtensor", "DEF")


def define(schema: str, fake: Callable[..., Any], *tags: torch.Tag) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns a function into an op with no differentiable output."""

    def register(implementation: Callable[..., Any]) -> Any:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        _library.impl(name, implementation, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        op = getattr(torch.ops.qtensor, name).default
        torch.library.register_fake(op, functools.partial(_checked_fake, op, fake), lib=_library)
        return op

    return register


def define_composite(schema: str, implementation: Callable[..., Any]) -> Any:
    """Make an op that Dynamo records whole, and that autograd and tensor subclasses see through."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, implementation, "CompositeImplicitAutograd")
    return getattr(torch.ops.qtensor, name).default


def _checked_fake(op: Any, fake: Callable[..., Any], *arguments: Any) -> Any:
    """Run a fake kernel. It also gets each call with one meta operand, which must not return uninitialized memory."""
    operands = zip(schema_of(op).arguments, arguments, strict=False)  # defaults are left out
    tensors = [(each.name, leaf) for each, value in operands for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    for name, tensor in tensors:
        device = tensors[0][1].device
        if tensor.device != device and not (tensor.is_cpu and name in _HOST_OPERANDS):
            raise ValueError(
                f"{name} is on {tensor.device}, but must be on {device}. Move it, or load its values first."
            )
    return fake(*arguments)


def check_power_of_two(name: str, value: int, largest: int) -> None:
    if type(value) is not int or not 1 <= value <= largest or value & (value - 1):
        raise ValueError(f"{name}={value!r} is not supported. Use a power of two from 1 to {largest}.")
