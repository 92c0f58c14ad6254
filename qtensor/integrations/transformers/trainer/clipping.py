"""Refusing `step_in_backward` under a `Trainer` that clips gradients. This file does not import transformers."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ....optim.base import unwrap_optimizer
from ....optim.training_loop import loop_checks
from ...wrapping import wraps

_running: list[Any] = []


@wraps("transformers.trainer:Trainer.train")  # a callback would need the trainer, which step_in_backward is not given
def _record_trainer(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    _running.append(trainer)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        _running.remove(trainer)


def _refuse_clipping(optimizer: Optimizer) -> None:
    for trainer in _running:
        if unwrap_optimizer(trainer.optimizer) is optimizer and (trainer.args.max_grad_norm or 0) > 0:
            raise RuntimeError(
                f"step_in_backward cannot be used with Trainer's max_grad_norm={trainer.args.max_grad_norm}: clipping "
                "needs every gradient before any weight changes. Set max_grad_norm=0, or remove() the handle."
            )


loop_checks.append(_refuse_clipping)
