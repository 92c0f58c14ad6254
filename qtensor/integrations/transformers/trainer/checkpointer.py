"""`set_trainer_checkpointer`, and the overrides of `Trainer`'s methods that it installs.

Trainer has no hook for saving or loading, so the trainer's class is replaced by one with this method order:
`_AroundSubclass`, the user's subclasses, `_BelowSubclass`, `Trainer`. A subclass's overrides still run, and their calls
of `super()` reach ours.
"""

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME

from ....checkpoint.async_save.history import SNAPSHOT
from . import adapters, folders, loading, retention
from .optimizer import check_trainer
from .run import CheckpointedRun
from .staging import SmallFiles
from .support import check_optimizer, check_settings


def set_trainer_checkpointer(trainer: Trainer, *, defer_on_save: bool = False) -> None:
    """Make a Hugging Face `Trainer` write its checkpoints in the background, with an `AsyncCheckpointer`.

    `TrainingArguments` still says when to save and what to keep. Each checkpoint is a folder for `from_pretrained`, and
    `train(resume_from_checkpoint=...)` reads these as well as ordinary ones. In a distributed job, every rank makes
    this call.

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
        run = CheckpointedRun(self, self._qtensor_defer_on_save)
        try:
            self._qtensor_run = run
            run.open()
            if self.args.save_strategy != "no" and self.hp_search_backend is None:  # each trial has its own folder
                run.lock(Path(self.args.output_dir))
            result = super().train(*args, **kwargs)
            run.finish_save()
            _end_run(self, run)  # if this call is interrupted, the next finishes it
            return result
        finally:
            _end_run(self, run)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        save = functools.partial(super()._save_checkpoint, model, trial, *args, **kwargs)
        run = self._qtensor_run
        if not run:
            save()
        elif self.control.should_save:
            run.save(Path(self._get_output_dir(trial)), save)
        else:  # a direct call, as on SIGTERM: the caller expects a folder, and other ranks may not be with it
            run.wait()
            run_dir = Path(self._get_output_dir(trial))
            run.make_room(run_dir / f"checkpoint-{self.state.global_step}")
            with retention.sparing_earlier(self.args, run_dir):
                save()

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with _postponing_errors(self):
            super().save_model(*args, **kwargs)

    def _get_output_dir(self, trial: Any) -> str:
        small_files = _small_files(self)
        return str(small_files.folder.parent) if small_files else super()._get_output_dir(trial)

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        if self._qtensor_run:  # before the best checkpoint is loaded, and the others are deleted
            self._qtensor_run.finish_save()
        run_dir = Path(self._get_output_dir(trial))
        with retention.sparing_earlier(self.args, run_dir):
            result = super()._finalize_training(trial, *args, **kwargs)
        best = self.state.best_model_checkpoint
        if best and self.args.should_save and self.args.save_total_limit == 1:
            retention.keep_only(Path(best), run_dir)
        return result

    def _load_best_model(self) -> None:
        run = self._qtensor_run
        if run:
            best = Path(self.state.best_model_checkpoint)
            run.verified = {best: folders.verify(best)}
            run.awaited["_load_best_model"] = best if run.verified[best].weights else None
        super()._load_best_model()
        if run:
            run.check_loaded()


class _BelowSubclass(Trainer):
    """Leaves the weights and the optimizer's state out of a staged save, and reads them from the snapshot."""

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not resume_from_checkpoint:
            return super().train(None, *args, **kwargs)
        if resume_from_checkpoint is True:
            folder, parts = folders.last_complete(Path(self.args.output_dir))
        else:
            folder = Path(resume_from_checkpoint)
            parts = folders.verify(folder)
        if run := self._qtensor_run:
            run.resumed = folder
            run.verified = {folder: parts}
            run.awaited["_load_from_checkpoint"] = folder if parts.weights else None
            run.awaited["_load_optimizer_and_scheduler"] = folder if parts.optimizer else None
        return super().train(str(folder), *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with _postponing_errors(self):
            super()._save_checkpoint(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not _is_staged(self, output_dir):
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save or getattr(self, "is_distributed_loading_by_transformers", False):
            self._save(output_dir)

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        if not _is_staged(self, output_dir):
            super()._save(output_dir, state_dict)
            return
        run = self._qtensor_run
        model_folder = run.snapshots().model_folder
        if state_dict is not None or model_folder.saves_itself():  # a subclass has chosen what the files hold
            super()._save(output_dir, state_dict)
            run.small_files.weights = "written"
        elif self.args.should_save:
            model_folder.write_configs(Path(output_dir))
            processor = self.processing_class
            processor = getattr(self.data_collator, "tokenizer", None) if processor is None else processor
            if processor is not None:
                processor.save_pretrained(output_dir)
            torch.save(self.args, Path(output_dir, TRAINING_ARGS_NAME))
            run.small_files.weights = "left out"

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not _is_staged(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not _load_weights(self, Path(resume_from_checkpoint), self.model if model is None else model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        if _parts(self, folder).optimizer:
            check_optimizer(self.optimizer)
            loading.load_optimizer(folder / SNAPSHOT, self.model, self.optimizer)
            self.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER_NAME, weights_only=True))
            _mark_loaded(self, "_load_optimizer_and_scheduler")
        elif not folders.lacks_optimizer(folder):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        if not _load_weights(self, Path(self.state.best_model_checkpoint), self.model):
            super()._load_best_model()


def _end_run(trainer: Trainer, run: CheckpointedRun) -> None:
    trainer._qtensor_run = None
    run.close()


def _load_weights(trainer: Trainer, folder: Path, model: Any) -> bool:
    """Load the weights, unless Trainer reads them right by itself."""
    unwrapped = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
    if adapters.is_adapted(unwrapped):
        adapters.check_configs(unwrapped, folder)
    if not _parts(trainer, folder).weights:
        return not trainer.is_fsdp_enabled and loading.load_converted(folder, unwrapped)
    loading.load_weights(folder / SNAPSHOT, model)
    _mark_loaded(trainer, "_load_from_checkpoint", "_load_best_model")
    return True


def _parts(trainer: Trainer, folder: Path) -> folders.Parts:
    verified = trainer._qtensor_run.verified if trainer._qtensor_run else {}
    return verified[folder] if folder in verified else folders.verify(folder)


def _mark_loaded(trainer: Trainer, *methods: str) -> None:
    if trainer._qtensor_run:
        trainer._qtensor_run.awaited |= dict.fromkeys(methods)


def _small_files(trainer: Trainer) -> SmallFiles | None:
    return trainer._qtensor_run.small_files if trainer._qtensor_run else None


def _is_staged(trainer: Trainer, output_dir: str | None) -> bool:
    small_files = _small_files(trainer)
    return small_files is not None and output_dir is not None and Path(output_dir) == small_files.folder


def _postponing_errors(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    small_files = _small_files(trainer)
    return small_files.postponing_errors() if small_files else contextlib.nullcontext()
