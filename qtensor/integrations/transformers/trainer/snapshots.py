"""Snapshots of a trainer's model and optimizer."""

import concurrent.futures
from pathlib import Path

from torch import UntypedStorage
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from ....checkpoint.async_save.checkpointer import AsyncCheckpointer
from ....checkpoint.buffer.flat_buffer import fuse_
from ....optim.base import unwrap_optimizer
from . import adapters
from .loading import with_outside_parameters
from .model_folder import ModelFolder
from .support import check_optimizer

# What a callback may get between a save and the next step of the optimizer, other than on_save and on_log.
_DURING_COPY = (
    *("on_epoch_end", "on_evaluate", "on_prediction_step", "on_epoch_begin"),
    *("on_step_begin", "on_substep_end", "on_pre_optimizer_step"),
)


class TrainerSnapshots:
    """A checkpointer for the model and the optimizer that a trainer has now. The constructor is a collective."""

    def __init__(self, trainer: Trainer) -> None:
        self._model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        self._owners = _owners(trainer)
        self.model_folder = ModelFolder(self._model)
        wrappers = (each for each in trainer.model_wrapped.modules() if isinstance(each, DistributedDataParallel))
        parts = next(wrappers, trainer.model)
        optimizers = []
        if not trainer.args.save_only_model:
            check_optimizer(trainer.optimizer)
            parts = with_outside_parameters(parts, trainer.optimizer)
            optimizers = [trainer.optimizer]
        is_fused = _is_on_accelerator(trainer) and _may_copy_later(trainer)  # a CPU's copy blocks either way
        is_adapted = adapters.is_adapted(self._model)
        self._buffer = fuse_(parts, *optimizers, include_model=is_fused, trainable_only=is_adapted)
        self._choose_frozen()
        self._checkpointer = AsyncCheckpointer(self._buffer)

    def serves(self, trainer: Trainer) -> bool:
        """Whether the trainer still has that model and optimizer. A retry with a smaller batch may replace them."""
        return all(now is then for now, then in zip(_owners(trainer), self._owners, strict=True))

    def save(self, folder: Path, *, with_model_files: bool, are_shared: bool) -> concurrent.futures.Future[Path]:
        self._choose_frozen()
        model_files = self.model_folder.describe(are_shared=are_shared) if with_model_files else None
        return self._checkpointer._save(folder, None, model_files)

    def close(self) -> None:
        self._checkpointer.close()

    def _choose_frozen(self) -> None:
        sources = self.model_folder.sources()
        if adapters.is_adapted(self._model):
            self._buffer._state.always_save(adapters.frozen_names(self._model, sources))


def _is_on_accelerator(trainer: Trainer) -> bool:
    return any(not param.is_cpu for param in trainer.model.parameters())


def _may_copy_later(trainer: Trainer) -> bool:
    """Whether the weights may move to the buffer, and be copied from it while the next step runs."""
    callbacks = trainer.callback_handler.callbacks
    methods = (getattr(callback, event, None) for callback in callbacks for event in _DURING_COPY)
    return (
        hasattr(UntypedStorage, "_swap_data_ptr_")  # by which earlier views follow them, since torch 2.12
        and not trainer.args.save_only_model  # the optimizer would not wait for the copy
        and not hasattr(unwrap_optimizer(trainer.optimizer), "train")  # a schedule-free one swaps them
        and not any(map(is_users_method, filter(None, methods)))  # which may write them
    )


def is_users_method(method: object) -> bool:
    """Whether a callback's method comes from outside transformers, whose own never touch the weights."""
    return not getattr(method, "__module__", "").startswith("transformers.")


def _owners(trainer: Trainer) -> tuple[object, ...]:
    return trainer.model, trainer.optimizer, trainer.args.save_only_model
