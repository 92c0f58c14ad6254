"""Stepping each parameter as soon as its gradient is complete, so that the gradients never exist all at once."""

import functools
import gc
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._compat import disable_dynamo, private, tree_map_only, version_of
from ..distributed.dtensor import local
from ..ops.validation import Footprint
from . import checks
from .base import Optimizer8bit, parameters_of, unwrap_optimizer
from .training_loop import NO_SCALER, accumulation_checks, loop_checks

current_backward_id = private("torch._C:_current_graph_task_id")
queue_after_backward = private("torch.autograd:Variable._execution_engine.queue_callback")

_steppers: "weakref.WeakSet[BackwardStepper]" = weakref.WeakSet()


def step_in_backward(optimizer: Optimizer) -> "BackwardStepper":
    """Step each parameter during the backward pass, when its gradient is complete, and free that gradient.

    Keep the training loop as it is, with `optimizer.step()` after each backward pass. The results have the same bits.
    But no gradient is left to read or change afterwards: `clip_grad_norm_` does nothing. `GradScaler`,
    `DistributedDataParallel`, `Trainer`'s clipping, and gradient accumulation other than Accelerate's, `Trainer`'s or
    FSDP2's raise an error.

    Args:
        optimizer: One of qtensor's optimizers, or Accelerate's or Lightning's wrapper of one.

    Returns:
        A handle, whose `remove()` undoes this.
    """
    inner = unwrap_optimizer(optimizer)
    if not isinstance(inner, Optimizer8bit):
        raise TypeError(
            f"step_in_backward cannot step a {type(inner).__name__} one parameter at a time. "
            "Use AdamW8bit, Adam8bit, SGD8bit, Lion8bit or Muon8bit."
        )
    if inner._backward_stepper is not None:
        raise ValueError("This optimizer steps in backward already. Call remove() on the earlier handle first.")
    return BackwardStepper(inner)


class BackwardStepper:
    """The hooks of `step_in_backward`. They end with `remove()`, or with the optimizer."""

    def __init__(self, optimizer: Optimizer8bit) -> None:
        params = parameters_of(optimizer)
        for index, param in enumerate(params):
            if param.requires_grad:
                checks.check_parameter(param, index)
        _check_not_taken(params)
        _check_loop(optimizer)
        self._optimizer = weakref.ref(optimizer)
        self._places: dict[Tensor, tuple[int, int]] = {}  # each parameter's group, and its position there
        self._arrived: set[Tensor] = set()  # since the last optimizer.step()
        self._waiting: dict[Tensor, int] = {}  # those of them that still have their gradient, with their indices
        self._options: list[dict[str, Any]] = []  # as the first of them found them

        # A parameter that shares memory may be read after its own gradient is complete, so optimizer.step() takes it.
        footprint = Footprint.of(map(local, params))
        overlaps = zip(params, footprint.count_overlaps(footprint.sorted()), strict=True)
        self._hooked = {param for param, count in overlaps if param.requires_grad and count <= 1}
        hook = functools.partial(_call_if_alive, weakref.WeakMethod(self._on_gradient))
        hooks = ExitStack()
        for param in self._hooked:
            hooks.enter_context(param.register_post_accumulate_grad_hook(hook))
        self._remove_hooks = weakref.finalize(self, hooks.close)
        optimizer._backward_stepper = self
        _steppers.add(self)

    def remove(self) -> None:
        """Go back to keeping gradients until `optimizer.step()`."""
        self._remove_hooks()
        optimizer = self._optimizer()
        if optimizer is not None and optimizer._backward_stepper is self:
            optimizer._backward_stepper = None

    def _is_active(self) -> bool:
        return self._remove_hooks.alive and self._optimizer() is not None

    @disable_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        optimizer = self._optimizer()
        if optimizer is None or param.grad is None:
            return
        index = self._index_of(param, optimizer)
        if index is None:
            return
        if param in self._arrived:
            param.grad = None
            raise RuntimeError(
                f"Parameter {index} got a second gradient before optimizer.step(), and step_in_backward has applied "
                "its first. That comes from gradient accumulation, a skipped optimizer.step(), or a module that runs "
                "twice under FSDP2 or reentrant checkpointing. Call optimizer.step() after every backward pass, "
                "checkpoint with use_reentrant=False, or remove() the handle."
            )
        if any(is_accumulating(optimizer) for is_accumulating in accumulation_checks):
            return
        if not self._arrived:
            _check_loop(optimizer)  # the model or the optimizer may have been wrapped meanwhile
            self._options = _options_of(optimizer)
        _wait_for_offload(param.grad)
        self._arrived.add(param)
        self._waiting[param] = index
        if len(self._waiting) >= optimizer._batch_size(param):
            self._step_waiting()
        elif len(self._waiting) == 1:
            _after_backward(self._step_waiting)

    def _step_waiting(self) -> None:
        optimizer = self._optimizer()
        if self._waiting and optimizer is not None:
            optimizer._step_subset(sorted(self._waiting.values()))
            for param in self._waiting:
                param.grad = None
            self._waiting.clear()

    def _index_of(self, param: Tensor, optimizer: Optimizer) -> int | None:
        """The parameter's index in the optimizer, whose groups may have been edited."""
        groups = optimizer.param_groups
        number, position = self._places.get(param, (0, 0))
        params = groups[number]["params"] if number < len(groups) else ()
        if param not in self._places or position >= len(params) or params[position] is not param:
            self._places = {
                each: (number, position)
                for number, group in enumerate(groups)
                for position, each in enumerate(group["params"])
            }
            if param not in self._places:
                return None
            number, position = self._places[param]
        return sum(len(group["params"]) for group in groups[:number]) + position

    def _end_iteration(self, optimizer: Optimizer8bit) -> None:
        """Raise if the loop did something after the backward pass that came too late. `optimizer.step()` calls this."""
        stepped = self._arrived - self._waiting.keys()
        self._arrived.clear()
        self._waiting.clear()
        if not stepped:
            return
        if hasattr(optimizer, "found_inf"):
            raise RuntimeError(
                f"step_in_backward has applied a GradScaler's scaled gradients: reload the weights. {NO_SCALER}"
            )
        if any(param.grad is not None for param in stepped):
            raise RuntimeError(
                "A parameter that step_in_backward has stepped has a gradient again, as after a wrapper's all-reduce. "
                "Changes to gradients come too late after the backward pass, so remove() the handle."
            )
        for before, now in zip(self._options, _options_of(optimizer), strict=False):
            if changed := [name for name in before if before[name] != now[name]]:
                raise RuntimeError(
                    f"{changed[0]} was changed after the backward pass, in which step_in_backward used its old value. "
                    "Set it before the backward pass, and step a scheduler after optimizer.step()."
                )


def _check_loop(optimizer: Optimizer) -> None:
    for check in loop_checks:
        check(optimizer)


def _after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the running backward pass, or now if there is none."""
    if current_backward_id() < 0:
        callback()
    else:
        queue_after_backward(callback)


def _call_if_alive(method: weakref.WeakMethod, *arguments: Any) -> None:
    if alive := method():
        alive(*arguments)


def _options_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Each group's options. A tensor on an accelerator is told by its version, since reading it would wait."""

    def describe(tensor: Tensor) -> Any:
        return tensor.item() if tensor.is_cpu else (id(tensor), version_of(tensor))

    options = [{name: group.get(name) for name in optimizer.defaults} for group in optimizer.param_groups]
    return tree_map_only(Tensor, describe, options)


def _check_not_taken(params: list[Tensor]) -> None:
    """The hook that ran first would free the gradient, and leave the other optimizer nothing to step."""

    def is_taken() -> bool:
        return any(stepper._is_active() and not stepper._hooked.isdisjoint(params) for stepper in list(_steppers))

    if is_taken():
        gc.collect()  # the other optimizer may be garbage
        if is_taken():
            raise ValueError(
                "Another optimizer steps some of these parameters in backward already, and frees their gradients. "
                "Call remove() on its handle first."
            )


def _wait_for_offload(grad: Tensor) -> None:
    """Some releases of FSDP2 run hooks while an offloaded gradient is still being copied to the CPU."""
    shard = local(grad)
    if shard.is_cpu and shard.is_pinned():
        torch.accelerator.current_stream().synchronize()
