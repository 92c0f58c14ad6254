"""`resume`: one call that finds a checkpoint, verifies it, and restores a training run from it."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ...distributed.ranks import on_every_rank
from ...kernels.commands import run_whole
from .. import lineage
from ..async_save.conflicts import some
from ..async_save.history import SNAPSHOT, checkpoint_to_resume
from ..async_save.layout import OPTIMIZER_KEY, is_stateful
from ..async_save.rank_files import rank_and_world_size
from ..buffer.model_parts import ModelParts
from ..buffer.storage import BufferStorage
from ..buffer.tensor_metadata import StateKey
from ..buffer.wrapped_optimizers import fusable_optimizer
from .extra import ExtraLoad
from .optimizers import OptimizerLoad
from .sections import find_sections
from .stored import StoredCheckpoint
from .weights import WeightLoad

_TRAINERS_FROZEN = "extra", "frozen"  # where the first releases' Trainer put the frozen parameters that PEFT saves

T = TypeVar("T")


def resume(
    folder: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    *optimizers: Optimizer,
    extra: dict[Any, Any] | None = None,
    check_base: bool = True,
) -> Path | None:
    """Restore a training run from its latest intact checkpoint, which `AsyncCheckpointer` or stock DCP wrote.

    In a distributed job every rank calls this, at any world size. It may come before or after `fuse_`.

    Args:
        folder: A checkpoint, or the folder that holds several. It need not exist.
        model: The model, or a list of this rank's parts of it. For `trainable_only`, its base must be loaded.
        *optimizers: All of its optimizers, in any order. With none, the weights alone are loaded.
        extra: A dict to fill with what was saved as `extra`. The `Stateful` objects in it, such as a scheduler or a
            data loader, load their state, and its tensors are filled in place.
        check_base: If False, accept frozen parameters that differ from those that `trainable_only` left out.

    Returns:
        The checkpoint's folder, or None if there is no checkpoint.

    Raises:
        ValueError: If no checkpoint is intact, or it does not fit: a tensor is missing, unexpected or of another
            shape, or the frozen base is another. Nothing has then been changed.
    """
    _check_arguments(model, optimizers, extra)  # a first launch has no checkpoint, and should fail all the same
    found = checkpoint_to_resume(folder, dist.group.WORLD)
    if found:
        overrides = _TRAINERS_FROZEN if found.name == SNAPSHOT else None
        restore(found, model, optimizers, extra=extra, check_base=check_base, overrides=overrides)
    return found


@torch.inference_mode(False)
@torch.no_grad()
def restore(
    folder: Path,
    model: nn.Module | Sequence[nn.Module],
    optimizers: Sequence[Optimizer] = (),
    *,
    weights: bool = True,
    extra: dict[Any, Any] | None = None,
    check_base: bool = True,
    overrides: StateKey | None = None,
) -> None:
    """Load a checkpoint that has been verified. This is a collective.

    Args:
        folder: The checkpoint.
        model: As in `resume`.
        optimizers: As in `resume`.
        weights: If False, the model only names the optimizers' parameters.
        extra: As in `resume`.
        check_base: As in `resume`.
        overrides: The path in the checkpoint of further tensors of the model, under their names.
    """
    parts, optimizers = _check_arguments(model, optimizers, extra)
    parts.tensors()  # which makes FSDP2 put its shards back
    stored = _all_succeed(lambda: StoredCheckpoint(folder))
    contents = stored.manifest.contents if stored.manifest else None
    names = {name for rank in _gather(lambda: list(parts.state_dict())) for name in rank}
    extra_keys = set(map(str, extra)) if isinstance(extra, dict) else set()
    extra_keys.update(contents.extra if contents and contents.extra else ())
    if optimizers:
        extra_keys -= set(OPTIMIZER_KEY.values())
    sections = _all_succeed(lambda: find_sections(stored, names, extra_keys))

    weight_load = _all_succeed(lambda: WeightLoad(stored, sections, parts, names, overrides)) if weights else None
    if weight_load and check_base:
        digests = _gather(weight_load.base_digests)
        _all_succeed(lambda: weight_load.check_base(digests, rank_and_world_size()[0]))
    optimizer_load = _all_succeed(lambda: OptimizerLoad(stored, sections, parts, names, optimizers))
    stepped = {name for rank in _gather(lambda: list(optimizer_load.stepped)) for name in rank}

    def check_unexpected() -> None:
        unexpected = set(optimizer_load.saved) - stepped
        if unexpected:
            remedy = "Pass all of the saved run's optimizers in one call, with the same parameters"
            raise stored.mismatch(
                f"it has optimizer state for {some(unexpected)}, which no optimizer here steps", remedy
            )

    _all_succeed(check_unexpected)
    extra_load = _all_succeed(lambda: None if extra is None else ExtraLoad(stored, sections, extra))

    def record() -> None:
        if stored.manifest and (optimizers or not sections.optimizers):  # the weights alone start another run
            lineage.continue_run(parts, optimizers, stored.manifest.ancestry)
        if weight_load and weight_load.is_partial:
            lineage.record_restored(parts, weight_load.names)

    def apply() -> None:
        with contextlib.ExitStack() as on_error:
            if extra_load:
                on_error.callback(extra_load.undo_objects)
            _all_succeed(extra_load.load_objects if extra_load else lambda: None)  # some ranks may have no extra
            on_error.pop_all()
        loads = [load.apply for load in (optimizer_load, weight_load, extra_load) if load]
        _all_succeed(lambda: [load() for load in (*loads, record)])

    run_whole([BufferStorage.wait_for_all_copies, apply])  # a signal's handler may save, so it waits for the end


def _check_arguments(model: Any, optimizers: Sequence[Optimizer], extra: Any) -> tuple[ModelParts, list[Optimizer]]:
    if not (extra is None or isinstance(extra, dict) or is_stateful(extra)):
        raise TypeError(f"extra is a {type(extra).__name__}, which cannot be filled. Pass a dict.")
    return ModelParts(model), [fusable_optimizer(optimizer) for optimizer in optimizers]


def _gather(function: Callable[[], T]) -> list[T]:
    return on_every_rank(function, None, "Resuming")


def _all_succeed(function: Callable[[], T]) -> T:
    """Return this rank's result, unless `function` fails on any rank."""
    results: list[T] = []
    _gather(lambda: results.append(function()))
    return results[0]
