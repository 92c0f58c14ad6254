"""Refusing `step_in_backward` under `DistributedDataParallel`, which leaves no mark on the parameters it wraps."""

import weakref

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..optim.base import parameters_of
from ..optim.training_loop import loop_checks

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def _record_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)


def _refuse_ddp(optimizer: Optimizer) -> None:
    if any(set(wrapper.parameters()).intersection(parameters_of(optimizer)) for wrapper in _wrappers):
        raise RuntimeError(
            "step_in_backward cannot be used with DistributedDataParallel: it averages gradients in buckets, after "
            "each rank would have stepped with its own. Shard the model with fully_shard instead."
        )


nn.modules.module.register_module_module_registration_hook(_record_wrapper)
loop_checks.append(_refuse_ddp)
