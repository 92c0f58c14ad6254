"""Copying a module and watching it run, which is how its structure is learned without knowing its family."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat import own_buffers, own_modules, own_parameters

_HUB_KERNELS = "_kernel_funcs"  # where the `kernels` package keeps a module's replaced functions


def copy_module(module: nn.Module, replace: Callable[[Tensor], Tensor]) -> nn.Module:
    """Copy a module in eval mode, with `replace(tensor)` for each parameter and buffer.

    The copy runs its class's own code: it has no hooks, no hub kernels and no sharding.
    """
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    copy.training = False
    for name, value in vars(module).items():
        # Accelerate, expert parallelism and hub kernels replace `forward` in the instance.
        if name in vars(copy) or name == "forward":
            continue
        if name == _HUB_KERNELS:
            value = {key: type(function)() for key, function in value.items()}
        elif isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, copy)
        vars(copy)[name] = value
    for name, tensor in own_parameters(module).items():
        own_parameters(copy)[name] = None if tensor is None else nn.Parameter(replace(tensor), requires_grad=False)
        if isinstance(tensor, DTensor) and tensor.ndim == 3 and vars(copy).get("num_experts") == len(tensor.to_local()):
            vars(copy)["num_experts"] = len(tensor)  # expert parallelism counts only this rank's
    for name, tensor in own_buffers(module).items():
        own_buffers(copy)[name] = None if tensor is None else replace(tensor).clone()  # a run may write to it
    for name, child in own_modules(module).items():
        own_modules(copy)[name] = None if child is None else copy_module(child, replace)
    return copy


@contextlib.contextmanager
def evaluating(module: nn.Module, *, grad: bool = False) -> Iterator[None]:
    """Make calls of a module run eagerly and in eval mode, and then restore each submodule's mode."""
    modes = [(each, each.training) for _, each in module.named_modules(remove_duplicate=False)]
    if any(training for _, training in modes):
        module.eval()
    try:
        with torch.set_grad_enabled(grad), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for each, training in modes:  # parents first
            if each.training != training:
                each.train(training)  # and not the flag alone: transformers chooses its hub kernels here


@contextlib.contextmanager
def watch_calls(modules: Iterable[tuple[nn.Module, Any]], callback: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    """For each `(module, key)`, call `callback(key, args, kwargs)` before the module runs."""

    def hook(key: Any, _: nn.Module, args: Any, kwargs: Any) -> None:
        callback(key, args, kwargs)

    with contextlib.ExitStack() as hooks:
        for module, key in modules:
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(hook, key), with_kwargs=True))
        yield


@contextlib.contextmanager
def intercept_calls(modules: Iterable[nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Run `handler(module, forward, args, kwargs)` in place of each module's `forward`, which no hook can skip."""

    def intercept(module: nn.Module) -> None:
        forward = module.forward
        if "forward" in vars(module):
            undo.callback(setattr, module, "forward", forward)
        else:
            undo.callback(delattr, module, "forward")
        module.forward = functools.wraps(forward)(lambda *args, **kwargs: handler(module, forward, args, kwargs))

    with contextlib.ExitStack() as undo:
        for module in dict.fromkeys(modules):
            intercept(module)
        yield


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in a call's arguments or result. Unlike a pytree's leaves, these include those of any mapping."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def floats_in(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
