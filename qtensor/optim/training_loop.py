"""What `step_in_backward` can learn of the training loop. Wrappers mark no parameter, so they are searched for."""

import gc
import sys
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .base import unwrap

NO_SCALER = "A scaler must see every gradient before any weight changes. Train in bf16, which needs none."


def check_loop(optimizer: Optimizer) -> Any:
    """Refuse what needs whole gradients. Return Accelerate's `GradientState` if it drives this optimizer, or None."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    wrapper_class = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    ddp_class = DistributedDataParallel if dist.is_available() and dist.is_initialized() else None
    classes = tuple(filter(None, (trainer_class, wrapper_class, ddp_class)))
    found = [each for each in (gc.get_objects() if classes else ()) if issubclass(type(each), classes)]
    gradient_state = None
    for each in found:
        if isinstance(each, DistributedDataParallel):
            _check_ddp(each.parameters(), optimizer)
        elif unwrap(getattr(each, "optimizer", None)) is not optimizer:
            continue
        elif isinstance(each, Optimizer):
            check_no_scaler(each)
            gradient_state = getattr(each, "gradient_state", None)
        elif each.is_in_train and (each.args.max_grad_norm or 0) > 0:
            raise RuntimeError(
                f"step_in_backward cannot be used with Trainer's max_grad_norm={each.args.max_grad_norm}: clipping "
                "needs every gradient before any weight changes. Set max_grad_norm=0, or remove() the handle."
            )
    return gradient_state


def check_no_scaler(wrapper: Optimizer) -> None:
    if getattr(wrapper, "scaler", None) is not None:  # Accelerate's, in fp16
        raise ValueError(f"step_in_backward cannot be used with a GradScaler. {NO_SCALER}")


def _check_ddp(wrapped: Iterable[Tensor], optimizer: Optimizer) -> None:
    if not set(wrapped).isdisjoint(param for group in optimizer.param_groups for param in group["params"]):
        raise RuntimeError(
            "step_in_backward cannot be used with DistributedDataParallel: it averages gradients in buckets, after "
            "each rank would have stepped with its own. Shard the model with fully_shard instead."
        )
