"""Snapshots of a trainer's model and optimizer."""

import concurrent.futures
from pathlib import Path

from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from ....checkpoint.async_save.checkpointer import AsyncCheckpointer
from ....checkpoint.buffer.flat_buffer import fuse_
from . import adapters
from .loading import with_outside_parameters
from .model_folder import ModelFolder
from .support import check_optimizer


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
        # The weights stay where they are, since callbacks may hold views of them, or write them at any time.
        self._buffer = fuse_(parts, *optimizers, include_model=False, trainable_only=adapters.is_adapted(self._model))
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


def _owners(trainer: Trainer) -> tuple[object, ...]:
    return trainer.model, trainer.optimizer, trainer.args.save_only_model
