"""What `resume` tells later saves: which run they continue, and which parameters came from a checkpoint.

A run is the list of its launches' ids. Each earlier one ends in `@N`, the sequence number of the checkpoint that the
next went on from. So a run owns only its ancestors, and not what another branch of it has saved.
"""

import uuid
import weakref
from collections.abc import Iterable, Sequence

from torch import nn
from torch.optim import Optimizer

from .buffer.model_parts import ModelParts

_runs: weakref.WeakKeyDictionary[Optimizer | nn.Module, list[str]] = weakref.WeakKeyDictionary()
_restored: weakref.WeakKeyDictionary[nn.Module, frozenset[str]] = weakref.WeakKeyDictionary()


def run_of(parts: ModelParts, optimizers: Sequence[Optimizer]) -> list[str]:
    """Return the run that these optimizers, or else this model, are in. The last id is this launch's."""
    return known_run(parts, optimizers) or continue_run(parts, optimizers, [])


def known_run(parts: ModelParts, optimizers: Sequence[Optimizer]) -> list[str] | None:
    return next((_runs[owner] for owner in optimizers or parts.modules() if owner in _runs), None)


def continue_run(parts: ModelParts, optimizers: Sequence[Optimizer], launches: Sequence[str]) -> list[str]:
    run = [*launches, uuid.uuid4().hex]
    for owner in optimizers or parts.roots:  # new optimizers on an old model are a new run
        _runs[owner] = run
    return run


def record_restored(parts: ModelParts, names: Iterable[str]) -> None:
    """Note the tensors that were loaded on top of a frozen base. The next launch cannot rebuild them, frozen or not."""
    for part in parts.roots:
        _restored[part] = frozenset(names)


def restored_names(parts: ModelParts) -> frozenset[str]:
    return frozenset().union(*(_restored[module] for module in parts.modules() if module in _restored))
