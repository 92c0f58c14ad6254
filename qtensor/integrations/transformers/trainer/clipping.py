"""Handing `Trainer`'s clipping and gradient norm to `step_in_backward`. This file does not import transformers."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ....optim.applied_gradient import applied_gradient_of
from ....optim.base import unwrap_optimizer
from ....optim.clipping import squared_norm
from ....optim.training_loop import norm_limits
from ...wrapping import wraps

_running: list[Any] = []


@wraps("transformers.trainer:Trainer.train")  # a callback would need the trainer, which step_in_backward is not given
def _record_trainer(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    _running.append(trainer)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        _running.remove(trainer)


@wraps("transformers.trainer:Trainer._clip_grad_norm")
@wraps("transformers.trainer:Trainer._get_grad_norm")
def _norm_of_applied_gradients(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    stepper = getattr(unwrap_optimizer(trainer.optimizer), "_backward_stepper", None)
    if stepper is None or not stepper._has_applied_gradients():
        return original(trainer, *args, **kwargs)
    stepper._apply_remaining()
    norm = stepper.grad_norm
    for param in trainer.model.parameters():  # Trainer also counts the gradients that its optimizer does not take
        if param.grad is not None and applied_gradient_of(param) is None:
            norm = (norm.square() + squared_norm(param).to(norm.device)).sqrt()
    return norm


def _max_grad_norm(optimizer: Optimizer) -> float:
    limits = (trainer.args.max_grad_norm for trainer in _running if unwrap_optimizer(trainer.optimizer) is optimizer)
    return min((limit for limit in limits if limit and limit > 0), default=math.inf)


norm_limits.append(_max_grad_norm)
