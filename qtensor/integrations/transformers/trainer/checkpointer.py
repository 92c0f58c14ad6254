"""`set_trainer_checkpointer`, and the overrides of `Trainer`'s methods that it installs.

Trainer has no hook for saving or loading, so the trainer's class is replaced by one with this method order:
`_AroundSubclass`, the user's subclasses, `_BelowSubclass`, `Trainer`. A subclass's overrides still run, and their calls
of `super()` reach ours.
"""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from . import folders, loading
from .optimizer import check_trainer
from .run import CheckpointedRun
from .support import check_settings


def set_trainer_checkpointer(trainer: Trainer, *, defer_on_save: bool = False) -> None:
    """Make a Hugging Face `Trainer` write its checkpoints in the background, with an `AsyncCheckpointer`.

    `TrainingArguments` still says when to save and what to keep. `train(resume_from_checkpoint=...)` then reads these
    checkpoints as well as ordinary ones. In a distributed job, every rank makes this call.

    Args:
        trainer: A `transformers.Trainer`, or an instance of a subclass.
        defer_on_save: If True, callbacks get `on_save` once the folder is complete, by when the model may have trained
            on. If False, training waits for each save when a callback of your own has that method.
    """
    check_trainer(trainer)
    check_settings(trainer)
    for name in sorted(name for name in vars(_AroundSubclass) | vars(_BelowSubclass) if not name.startswith("__")):
        if not hasattr(Trainer, name):
            raise RuntimeError(f"This release of transformers has no Trainer.{name}. Install transformers 5.27.")
        if name in vars(trainer):
            raise ValueError(f"trainer.{name} has been replaced on the instance. Override it in a subclass instead.")
    if not isinstance(trainer, _AroundSubclass):
        original: type = type(trainer)
        trainer.__class__ = _with_overrides(original)
        trainer._qtensor_run = None
    trainer._qtensor_defer_on_save = defer_on_save


@functools.cache
def _with_overrides(cls: type) -> type:
    bases = (_AroundSubclass, _BelowSubclass) if cls is Trainer else (_AroundSubclass, cls, _BelowSubclass)
    return type(cls.__name__, bases, {"__module__": cls.__module__, "__doc__": cls.__doc__})


class _AroundSubclass(Trainer):
    """Runs the whole of a save, a subclass's additions included, in a staging folder."""

    _qtensor_run: CheckpointedRun | None  # only within `train`
    _qtensor_defer_on_save: bool

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._qtensor_run:  # a subclass's retry
            return super().train(*args, **kwargs)
        check_settings(self)
        run = self._qtensor_run = CheckpointedRun(self, self._qtensor_defer_on_save)
        try:
            result = super().train(*args, **kwargs)
            run.finish_save()
            return result
        finally:
            self._qtensor_run = None
            run.close()

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        save = functools.partial(super()._save_checkpoint, model, trial, *args, **kwargs)
        run = self._qtensor_run
        if not run:
            save()
        elif self.control.should_save:
            run.save(Path(self._get_output_dir(trial)), save)
        else:  # a direct call, as on SIGTERM: the caller expects a folder, and other ranks may not be with it
            run.wait()
            save()

    def _get_output_dir(self, trial: Any) -> str:
        staged = _staged(self)
        return str(staged.parent) if staged else super()._get_output_dir(trial)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._qtensor_run:  # before the best checkpoint is loaded, and the others are deleted
            self._qtensor_run.finish_save()
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        if run := self._qtensor_run:
            run.awaited["_load_best_model"] = folders.snapshot_parts(self.state.best_model_checkpoint).weights
        super()._load_best_model()
        if run:
            run.check_loaded()


class _BelowSubclass(Trainer):
    """Leaves the weights and the optimizer's state out of a staged save, and reads them from the snapshot."""

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = folders.last_complete(Path(self.args.output_dir))
        elif resume_from_checkpoint:
            resume_from_checkpoint = os.fspath(resume_from_checkpoint)
            folders.verify(Path(resume_from_checkpoint))
        if resume_from_checkpoint and self._qtensor_run:
            weights, optimizer = folders.snapshot_parts(resume_from_checkpoint)
            self._qtensor_run.awaited = {"_load_from_checkpoint": weights, "_load_optimizer_and_scheduler": optimizer}
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not _is_staged(self, output_dir):
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save or getattr(self, "is_distributed_loading_by_transformers", False):
            self._save(output_dir)

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        if not _is_staged(self, output_dir):
            super()._save(output_dir, state_dict)
        elif self.args.should_save:
            model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            config = None if hasattr(model, "peft_config") else getattr(model, "config", None)
            processor = self.processing_class
            for part in (config, getattr(self.data_collator, "tokenizer", None) if processor is None else processor):
                if part is not None and hasattr(part, "save_pretrained"):
                    part.save_pretrained(output_dir)
            torch.save(self.args, Path(output_dir, TRAINING_ARGS_NAME))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not _is_staged(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if snapshot := folders.snapshot_parts(resume_from_checkpoint).weights:
            _load_weights(self, snapshot, self.model if model is None else model)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        snapshot = folders.snapshot_parts(checkpoint).optimizer if checkpoint else None
        if not snapshot:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        run = self._qtensor_run
        if not run:
            raise RuntimeError(f"{checkpoint} has no {OPTIMIZER_NAME}. Load it with train(resume_from_checkpoint=...).")
        run.fuse()  # this creates the optimizer's state, which is then filled in place
        loading.load_optimizer(snapshot, self.model, self.optimizer)
        self.lr_scheduler.load_state_dict(torch.load(snapshot.parent / SCHEDULER_NAME, weights_only=True))
        run.awaited.pop("_load_optimizer_and_scheduler", None)

    def _load_best_model(self) -> None:
        if snapshot := folders.snapshot_parts(self.state.best_model_checkpoint).weights:
            folders.verify(snapshot.parent)
            _load_weights(self, snapshot, self.model)
        else:
            super()._load_best_model()


def _load_weights(trainer: Trainer, snapshot: Path, model: Any) -> None:
    names = loading.load_model(snapshot, model)
    if run := trainer._qtensor_run:
        run.loaded_names = names
        run.awaited.pop("_load_from_checkpoint", None)
        run.awaited.pop("_load_best_model", None)


def _staged(trainer: Trainer) -> Path | None:
    return trainer._qtensor_run.staged if trainer._qtensor_run else None


def _is_staged(trainer: Trainer, output_dir: str | None) -> bool:
    return output_dir is not None and Path(output_dir) == _staged(trainer)
