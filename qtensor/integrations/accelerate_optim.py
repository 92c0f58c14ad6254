"""Telling the optimizers when Accelerate accumulates gradients, and whether it scales them."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ..optim.base import unwrap_optimizer
from ..optim.training_loop import NO_SCALER, accumulation_checks, loop_checks, skip_watchers
from .wrapping import wraps

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


@wraps("accelerate.optimizer:AcceleratedOptimizer.__init__")  # the optimizer is not told that it is wrapped
def _record_wrapper(original: Callable[..., None], wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    _wrappers.add(wrapper)


def _wrappers_of(optimizer: Optimizer) -> list[Any]:
    return [wrapper for wrapper in _wrappers if unwrap_optimizer(wrapper) is optimizer]


def _has_scaler(optimizer: Optimizer) -> bool:
    return any(wrapper.scaler is not None for wrapper in _wrappers_of(optimizer))


def _refuse_scaler(optimizer: Optimizer) -> None:
    if _has_scaler(optimizer):
        raise ValueError(NO_SCALER)


def _is_accumulating(optimizer: Optimizer) -> bool:
    return any(not wrapper.gradient_state.sync_gradients for wrapper in _wrappers_of(optimizer))


loop_checks.append(_refuse_scaler)
accumulation_checks.append(_is_accumulating)
skip_watchers.append(_has_scaler)  # it holds the scheduler back then
