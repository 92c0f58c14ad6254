"""Defining ops, and checking their operands. Kernels work on raw pointers, so they check nothing themselves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FP32, INT32, INT8, UINT8 = (torch.float32,), (torch.int32,), (torch.int8,), (torch.uint8,)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# torch.library.custom_op would add about 15 µs a call, as long as a small layer takes.
_library = torch.library.Library("qtensor", "DEF")


def define(schema: str, fake: Callable[..., Any], *tags: torch.Tag) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns a function into an op with no differentiable output."""

    def register(implementation: Callable[..., Any]) -> Any:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        _library.impl(name, implementation, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"qtensor::{name}", fake, lib=_library)
        return getattr(torch.ops.qtensor, name).default

    return register


def expect(
    name: str, tensor: Tensor | None, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    if tensor is not None and (tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != device):
        raise ValueError(
            f"{name} is {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}, "
            f"but must be {' or '.join(map(str, dtypes))} of shape {list(shape)} on {device}."
        )


def check_has_storage(name: str, tensor: Tensor) -> None:
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"The storage of {name} of shape {list(tensor.shape)} has been freed. Reallocate it first.")


def check_power_of_two(name: str, value: int, largest: int) -> None:
    if type(value) is not int or not 1 <= value <= largest or value & (value - 1):
        raise ValueError(f"{name}={value!r} is not supported. Use a power of two from 1 to {largest}.")
