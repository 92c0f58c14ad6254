"""Stepping each parameter as soon as its gradient is complete, so that the gradients never exist all at once."""

import functools
import gc
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._compat import disable_dynamo, private, tree_map_only, version_of
from ..distributed.dtensor import local, shard_like, wrap_like
from ..ops.validation import Footprint
from . import checks
from .applied_gradient import NO_GRADIENT, SECOND_GRADIENT, AppliedGradient, applied_gradient_of
from .base import Optimizer8bit, parameters_of, unwrap_optimizer
from .clipping import GradientClipper, GradScaling
from .state import State
from .training_loop import accumulation_checks, current_backward_id, loop_checks, norm_limits

queue_after_backward = private("torch.autograd:Variable._execution_engine.queue_callback")

steppers: "weakref.WeakSet[BackwardStepper]" = weakref.WeakSet()


def step_in_backward(
    optimizer: Optimizer | Iterable[Optimizer], max_grad_norm: float | None = None
) -> "BackwardStepper":
    """Step each parameter during the backward pass, when its gradient is complete, and free that gradient.

    Keep the training loop as it is, with `optimizer.step()` after each backward pass. The results have the same bits,
    except that a gradient that is not finite is skipped. Code that reads or changes a gradient afterwards, such as
    `clip_grad_norm_`, raises an error. So do `GradScaler`, `DistributedDataParallel`, and gradient accumulation other
    than Accelerate's, `Trainer`'s or FSDP2's.

    Args:
        optimizer: One of qtensor's optimizers, Accelerate's or Lightning's wrapper of one, or several, whose gradients
            then have one norm.
        max_grad_norm: Clips the gradients to this total norm, which it has to estimate. The result is never twice as
            large. A running `Trainer`'s own `max_grad_norm` applies too.

    Returns:
        A handle, with the last step's `grad_norm`, and `remove()` to undo this.
    """
    optimizers = [*map(unwrap_optimizer, optimizer if isinstance(optimizer, Iterable) else [optimizer])]
    if not optimizers:
        raise ValueError("step_in_backward got no optimizer. Pass one, or a list of them.")
    for each in optimizers:
        if not isinstance(each, Optimizer8bit):
            raise TypeError(
                f"step_in_backward cannot step a {type(each).__name__} one parameter at a time. "
                "Use AdamW8bit, Adam8bit, SGD8bit, Lion8bit or Muon8bit."
            )
        if each._backward_stepper is not None:
            raise ValueError("This optimizer steps in backward already. Call remove() on the earlier handle first.")
    if max_grad_norm is not None and not (isinstance(max_grad_norm, Real) and max_grad_norm > 0):
        raise ValueError(f"Invalid max_grad_norm: {max_grad_norm!r}. Use a positive number, or None not to clip.")
    return BackwardStepper(optimizers, math.inf if max_grad_norm is None else float(max_grad_norm))


class _Place(NamedTuple):
    """Where a parameter is: the positions of its optimizer, of its group there, and in that group."""

    optimizer: int
    group: int
    position: int


class BackwardStepper:
    """The hooks of `step_in_backward`. They end with `remove()`, or with the optimizers."""

    def __init__(self, optimizers: list[Optimizer8bit], max_grad_norm: float) -> None:
        params = [param for optimizer in optimizers for param in parameters_of(optimizer)]
        for optimizer in optimizers:
            for index, param in enumerate(parameters_of(optimizer)):
                if param.requires_grad:
                    checks.check_parameter(param, index)
        _check_not_taken(optimizers)
        _check_loop(optimizers)
        self._references = [weakref.ref(optimizer) for optimizer in optimizers]
        self._max_grad_norm = max_grad_norm
        self._grad_norm: Tensor | None = None
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._places: dict[Tensor, _Place] = {}
        self._clipper: GradientClipper | None = None  # from a step's first gradient to its last
        # These are by the optimizer's position, and last until its step().
        self._options: dict[int, list[dict[str, Any]]] = {}  # as the first gradient found them
        self._arrived: dict[int, set[Tensor]] = defaultdict(set)
        self._waiting: dict[int, dict[Tensor, GradScaling]] = defaultdict(dict)  # for a batch to fill up

        # A parameter that shares memory may be read after its own gradient is complete, so optimizer.step() takes it.
        footprint = Footprint.of(map(local, params))
        overlaps = zip(params, footprint.count_overlaps(footprint.sorted()), strict=True)
        self._hooked = {id(param): param for param, count in overlaps if param.requires_grad and count <= 1}
        before, after = weakref.WeakMethod(self._before_gradient), weakref.WeakMethod(self._on_gradient)
        hooks = ExitStack()
        for key, param in self._hooked.items():
            hooks.enter_context(param.register_hook(functools.partial(_call_if_alive, before, key)))
            hooks.enter_context(param.register_post_accumulate_grad_hook(functools.partial(_call_if_alive, after)))
            hooks.callback(_clear_if_applied, param)
        self._remove_hooks = weakref.finalize(self, hooks.close)
        steppers.add(self)
        for optimizer in optimizers:
            optimizer._backward_stepper = self
            if optimizer.state and self._limit() is not None:  # a checkpoint is loaded into the keys that exist
                optimizer._initialize_state()

    @property
    def grad_norm(self) -> Tensor | None:
        """The total norm of the last step's gradients before clipping, on their device, or None before any step."""
        return self._grad_norm if self._clipper is None else self._clipper.norm()

    def remove(self) -> None:
        """Go back to keeping gradients until `optimizer.step()`."""
        self._finish_clipping()
        self._remove_hooks()
        for optimizer in self._optimizers().values():
            if optimizer._backward_stepper is self:
                optimizer._backward_stepper = None

    def _optimizers(self) -> dict[int, Optimizer8bit]:
        """Those that are still alive, by position."""
        return {number: each for number, reference in enumerate(self._references) if (each := reference()) is not None}

    def _is_active(self) -> bool:
        return self._remove_hooks.alive and bool(self._optimizers())

    def _has_applied_gradients(self) -> bool:
        return any(self._arrived.values())

    def _limit(self) -> float | None:
        limits = [limit_of(optimizer) for limit_of in norm_limits for optimizer in self._optimizers().values()]
        limit = min([self._max_grad_norm, *limits])
        return limit if limit < math.inf else None

    def _states(self) -> dict[Tensor, State]:
        """The state of each parameter that trains, without adding an empty one to its optimizer."""
        return {
            param: optimizer.state.get(param, {})
            for optimizer in self._optimizers().values()
            for param in parameters_of(optimizer)
            if param.requires_grad or param.grad is not None
        }

    @disable_dynamo
    def _before_gradient(self, key: int, _: Tensor) -> None:
        _clear_if_applied(self._hooked[key])  # or autograd would add to it

    @disable_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        with self._lock:
            place = self._place_of(param)
            if place is None or param.grad is None:
                return
            if param in self._arrived[place.optimizer]:
                self._release_held(dropped=param)
                self._waiting[place.optimizer].pop(param, None)
                self._free_gradient(param)
                raise RuntimeError(SECOND_GRADIENT)
            optimizer = self._optimizers()[place.optimizer]
            if any(is_accumulating(optimizer) for is_accumulating in accumulation_checks):
                return
            _wait_for_offload(param.grad)
            self._apply(param, place.optimizer)
            if applied_gradient_of(param) is None and current_backward_id() >= 0:
                queue_after_backward(self._step_all_waiting)

    @torch.no_grad()
    def _apply(self, param: Tensor, number: int) -> None:
        """Measure a gradient, and step its parameter as soon as it has a batch."""
        assert param.grad is not None
        optimizers = self._optimizers()
        if self._clipper is None:
            _check_loop(optimizers.values())  # the model or the optimizer may have been wrapped meanwhile
            self._clipper = GradientClipper(self._states(), self._limit())
        if not self._arrived[number]:
            self._options[number] = _options_of(optimizers[number])
        checks.check_gradient(param.grad, self._index_of(param))
        if getattr(param.grad, "placements", None) != getattr(param, "placements", None):  # so that it is sent once
            param.grad = wrap_like(shard_like(param.grad, param), param)
        self._arrived[number].add(param)
        for due, scaling in self._clipper.add(param).items():
            self._enqueue(due, scaling)

    def _enqueue(self, param: Tensor, scaling: GradScaling) -> None:
        place = self._place_of(param)
        if place is None or param.grad is None:  # a held gradient may be left from a backward pass that failed
            return
        self._waiting[place.optimizer][param] = scaling
        if len(self._waiting[place.optimizer]) >= self._optimizers()[place.optimizer]._batch_size(param):
            self._step_waiting(place.optimizer)

    def _release_held(self, dropped: Tensor | None = None) -> None:
        for param, scaling in self._clipper.release().items() if self._clipper else ():
            if param is not dropped:
                self._enqueue(param, scaling)

    def _step_all_waiting(self) -> None:
        self._release_held()
        for number in self._optimizers():
            self._step_waiting(number)

    def _step_waiting(self, number: int) -> None:
        if waiting := self._waiting.pop(number, None):
            scalings = {self._index_of(param): scaling for param, scaling in waiting.items()}
            self._optimizers()[number]._step_subset(sorted(scalings), scalings)
            for param in waiting:
                self._free_gradient(param)

    def _free_gradient(self, param: Tensor) -> None:
        assert param.grad is not None
        shard = local(param.grad)
        is_hooked = id(param) in self._hooked  # nothing would clear another's before the next backward pass
        param.grad = wrap_like(AppliedGradient(shard.shape, shard.dtype, shard.device), param) if is_hooked else None

    def _apply_remaining(self) -> None:
        """Apply the gradients that the backward pass has left, which completes the norm."""
        for number, optimizer in self._optimizers().items():
            for param in parameters_of(optimizer):
                applied = applied_gradient_of(param)
                if applied is not None and applied.is_zeroed:
                    param.grad = torch.zeros_like(param, dtype=applied.dtype)
                if param.grad is not None and param not in self._arrived[number] and applied_gradient_of(param) is None:
                    self._apply(param, number)
        self._step_all_waiting()
        self._finish_clipping()

    def _finish_clipping(self) -> None:
        clipper, self._clipper = self._clipper, None
        if clipper is None:
            return
        self._grad_norm = clipper.norm()
        for optimizer in self._optimizers().values():
            optimizer._run_write_hooks()
        clipper.save_shares(self._states())

    def _end_iteration(self, optimizer: Optimizer8bit) -> None:
        """Finish the step, and raise if the loop did something after the backward pass that came too late."""
        number = next(number for number, each in self._optimizers().items() if each is optimizer)
        self._apply_remaining()
        options = self._options.pop(number, [])
        grads = [applied_gradient_of(param) for param in self._arrived.pop(number, ()) if id(param) in self._hooked]
        for grad in grads:
            if grad is not None:
                grad.is_step_over = True
        if any(grad is None for grad in grads):
            raise RuntimeError(f"A gradient was replaced or dropped after the backward pass. {NO_GRADIENT}")
        for before, now in zip(options, _options_of(optimizer), strict=False):
            if changed := [name for name in before if before[name] != now[name]]:
                raise RuntimeError(
                    f"{changed[0]} was changed after the backward pass, in which step_in_backward used its old value. "
                    "Set it before the backward pass, and step a scheduler after optimizer.step()."
                )

    def _place_of(self, param: Tensor) -> _Place | None:
        """Where the parameter is now. The groups may have been edited, or their optimizer may be gone."""
        optimizers = self._optimizers()
        try:
            number, group, position = self._places[param]
            if optimizers[number].param_groups[group]["params"][position] is param:
                return self._places[param]
        except LookupError:
            pass
        self._places = {
            each: _Place(number, group_number, position)
            for number, optimizer in optimizers.items()
            for group_number, group in enumerate(optimizer.param_groups)
            for position, each in enumerate(group["params"])
        }
        return self._places.get(param)

    def _index_of(self, param: Tensor) -> int:
        """The parameter's index in its optimizer."""
        place = self._place_of(param)
        assert place is not None
        earlier_groups = self._optimizers()[place.optimizer].param_groups[: place.group]
        return sum(len(group["params"]) for group in earlier_groups) + place.position


def _check_loop(optimizers: Iterable[Optimizer]) -> None:
    for optimizer in optimizers:
        for check in loop_checks:
            check(optimizer)


def _call_if_alive(method: weakref.WeakMethod, *arguments: Any) -> None:
    if alive := method():
        alive(*arguments)


def _clear_if_applied(param: Tensor) -> None:
    if applied_gradient_of(param) is not None:
        param.grad = None


def _options_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Each group's options. A tensor on an accelerator is told by its version, since reading it would wait."""

    def describe(tensor: Tensor) -> Any:
        return tensor.item() if tensor.is_cpu else (id(tensor), version_of(tensor))

    options = [{name: group.get(name) for name in optimizer.defaults} for group in optimizer.param_groups]
    return tree_map_only(Tensor, describe, options)


def _check_not_taken(optimizers: list[Optimizer8bit]) -> None:
    """The hook that ran first would free the gradient, and leave the other optimizer nothing to step."""
    keys = [key for optimizer in optimizers for key in set(map(id, parameters_of(optimizer)))]
    if len(set(keys)) < len(keys):
        raise ValueError("A parameter is in two of these optimizers, and its gradient serves one. Give it to one only.")

    def is_taken() -> bool:
        return any(stepper._is_active() and not stepper._hooked.keys().isdisjoint(keys) for stepper in list(steppers))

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
