"""Refusing `step_in_backward` under `DistributedDataParallel`, which leaves no mark on the parameters it wraps."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..optim.base import parameters_of
from ..optim.training_loop import loop_checks
from .wrapping import wraps

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


@wraps("torch.nn.parallel:DistributedDataParallel.__init__")
@wraps("torch.nn.parallel:DistributedDataParallel.__setstate__")  # under deepcopy and unpickling
def _record_wrapper(original: Callable[..., None], wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    _wrappers.add(wrapper)


def _record_running_wrapper(original: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        _wrappers.add(wrapper)
    return original(wrapper, *args, **kwargs)


def _refuse_ddp(optimizer: Optimizer) -> None:
    if any(set(wrapper.parameters()).intersection(parameters_of(optimizer)) for wrapper in _wrappers):
        raise RuntimeError(
            "step_in_backward cannot be used with DistributedDataParallel: it averages gradients in buckets, after "
            "each rank would have stepped with its own. Shard the model with fully_shard instead."
        )


loop_checks.append(_refuse_ddp)
if dist.is_initialized():  # only then can a wrapper be older than this import
    wraps("torch.nn.parallel:DistributedDataParallel.forward")(_record_running_wrapper)
