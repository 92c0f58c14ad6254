"""The saves of one call of `Trainer.train`."""

import concurrent.futures
import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from ....checkpoint.async_save.history import SNAPSHOT
from ....checkpoint.async_save.locks import RunLock
from ....io.full_disk import naming_full_disk
from . import retention
from .folders import Parts, on_all_ranks, write_record
from .model_folder import complete_manifest
from .snapshots import TrainerSnapshots, is_users_method
from .staging import SmallFiles, StagedCheckpoint

logger = logging.getLogger("qtensor")


class CheckpointedRun(TrainerCallback):
    """Owns the checkpointer and the save in flight. It is one of the trainer's callbacks until it is closed."""

    def __init__(self, trainer: Trainer, defer_on_save: bool) -> None:
        self._trainer = trainer
        self._defer_on_save = defer_on_save
        self.small_files: SmallFiles | None = None  # while Trainer writes them
        self.verified: dict[Path, Parts] = {}  # the checkpoint that is being loaded
        self.awaited: dict[str, Path | None] = {}  # the checkpoint that each of these methods has yet to read
        self.resumed: Path | None = None
        self._snapshots: TrainerSnapshots | None = None
        self._staging: StagedCheckpoint | None = None  # rank 0's, of the last save
        self._locked: set[Path] = set()
        self._saved_to: set[Path] = set()
        self._locks = contextlib.ExitStack()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "qtensor-commit")
        self._pending: concurrent.futures.Future[None] | None = None
        self._deferred_state: TrainerState | None = None
        self._on_save = trainer.callback_handler.on_save

    def open(self) -> None:
        handler = self._trainer.callback_handler
        handler.callbacks.append(self)
        handler.on_save = self._route_on_save

    def lock(self, run_dir: Path) -> None:
        """Refuse a folder that another run saves to, whose rotation would delete our checkpoints. A collective."""
        if run_dir not in self._locked:
            should_save = self._trainer.args.should_save
            on_all_ranks(lambda: should_save and bool(self._locks.enter_context(RunLock(run_dir))))
            self._locked.add(run_dir)

    def make_room(self, target: Path) -> None:
        """On rank 0, see to it that saving `target` costs an earlier run nothing."""
        if not self._trainer.args.should_save:
            return
        if target.parent not in self._saved_to:
            retention.mark_earlier(target.parent, self.resumed)
            self._saved_to.add(target.parent)
        retention.vacate(target)

    def check_loaded(self) -> None:
        """Raise if a subclass has replaced the loading, and so has not seen the snapshot."""
        for method, folder in self.awaited.items():
            if folder:
                raise RuntimeError(
                    f"{folder / SNAPSHOT} was not loaded. Have {type(self._trainer).__name__}.{method} call super()."
                )

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self.check_loaded()
        if args.save_strategy != "no":
            self.snapshots()  # so that what cannot be saved fails before the first step

    def on_step_end(self, *_: Any, **__: Any) -> None:
        # At the same step on all ranks: a deferred on_save may hold a collective, or stop training.
        if self._pending and all(on_all_ranks(self._pending.done)):
            self.finish_save()

    def snapshots(self) -> TrainerSnapshots:
        """Start the worker, unless it runs. This is a collective."""
        if self._snapshots and not self._snapshots.serves(self._trainer):
            self.finish_save()
            self._snapshots.close()
            self._snapshots = None
        self._snapshots = self._snapshots or TrainerSnapshots(self._trainer)
        return self._snapshots

    def save(self, run_dir: Path, write_small_files: Callable[[], None]) -> None:
        """Have Trainer write all but the weights and the optimizer's state, then start to write those."""
        self.finish_save()
        self.lock(run_dir)
        snapshots = self.snapshots()
        trainer = self._trainer
        target = run_dir / f"checkpoint-{trainer.state.global_step}"
        small_files = SmallFiles(run_dir / str(on_all_ranks(lambda: self._stage(target))[0]), target)
        was_written = on_all_ranks(lambda: self._write(small_files, write_small_files))[0]
        self._name_best(target, was_written)
        if not was_written:
            if (target / TRAINER_STATE_NAME).exists():
                warnings.warn(
                    f"{type(trainer).__name__}._save_checkpoint does not call super(), so its saves block training.",
                    stacklevel=2,
                )
            return
        needs_weights = on_all_ranks(lambda: self._complete(small_files))[0]
        is_at_risk = self._defer_on_save and self._unknown_listener()  # which may save a later step's weights there
        snapshot = snapshots.save(
            small_files.folder / SNAPSHOT, with_model_files=needs_weights, are_shared=not is_at_risk
        )
        limit = trainer.args.save_total_limit
        best = trainer.state.best_model_checkpoint
        rotate = functools.partial(retention.rotate, run_dir, limit, best)
        self._pending = self._thread.submit(_publish, snapshot, self._staging, rotate)

    def wait(self) -> None:
        """Wait for this rank's part of the save in flight. Its error is left for `finish_save`."""
        if self._pending:
            self._pending.exception()

    def finish_save(self) -> None:
        """Wait until the last checkpoint has its final name, or raise its error. This is a collective."""
        if pending := self._pending:
            self.wait()  # if this is interrupted, `close` waits again
            self._pending = None
            on_all_ranks(pending.result)
            self._send_deferred()

    def close(self) -> None:
        """Let the last save finish, with no collective: training may have failed on this rank alone.

        If this is interrupted, another call finishes it.
        """
        handler = self._trainer.callback_handler
        handler.on_save = self._on_save
        handler.callbacks[:] = [callback for callback in handler.callbacks if callback is not self]
        self._thread.shutdown()
        error = self._pending.exception() if self._pending else None
        self._pending = None
        if error:
            logger.error("A checkpoint was not saved: %s", error)
        if self._snapshots:
            self._snapshots.close()
        self._snapshots = None
        if self._staging:  # only now that nothing writes to it
            self._staging.close()
        self._locks.close()

    def _stage(self, target: Path) -> str | None:
        """On rank 0, make the hidden folder, and return its path in the run's, which ranks may mount differently."""
        if not self._trainer.args.should_save:
            return None
        if self._staging:
            self._staging.close()
        self.make_room(target)
        self._staging = StagedCheckpoint(target)
        return str(self._staging.path.relative_to(target.parent))

    def _name_best(self, target: Path, is_coming: bool) -> None:
        """Trainer looks for the best checkpoint on disk, and has looked in the staging folder."""
        state = self._trainer.state
        best = target.with_name(f"checkpoint-{state.best_global_step}")
        is_saved = best.exists() and not retention.is_earlier(best)
        if state.best_global_step and (is_saved or (is_coming and best == target)):
            state.best_model_checkpoint = str(best)

    def _write(self, small_files: SmallFiles, write: Callable[[], None]) -> bool:
        """Run Trainer's save, and tell whether it went to the staging folder."""
        best = self._trainer.state.best_model_checkpoint
        self.small_files = small_files
        try:
            with small_files.postponing_errors():
                write()
        finally:
            self.small_files = None
            self._trainer.state.best_model_checkpoint = best
        small_files.raise_error()
        return (small_files.folder / TRAINER_STATE_NAME).exists()

    def _complete(self, small_files: SmallFiles) -> bool:
        """On rank 0, record the small files of all ranks, and tell whether the worker is to add the model's."""
        staging = self._staging
        if not staging:
            return False
        trainer = self._trainer
        with naming_full_disk(staging.target):
            if trainer.state.best_global_step:
                trainer.state.save_to_json(str(staging.path / TRAINER_STATE_NAME))
            staging.adopt_files()
            parts = Parts(weights=not small_files.has_subclass_weights(), optimizer=not trainer.args.save_only_model)
            write_record(staging.path, parts)
        return parts.weights and small_files.weights == "left out"

    def _listeners(self) -> list[TrainerCallback]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if getattr(each.on_save, "__func__", None) is not TrainerCallback.on_save]

    def _unknown_listener(self) -> str | None:
        """Name a callback whose `on_save` may read the model. transformers' own only upload the folder."""
        names = [type(callback).__name__ for callback in self._listeners() if is_users_method(callback.on_save)]
        return next((name for each in on_all_ranks(lambda: names) for name in each), None)  # some ranks may lack it

    def _route_on_save(self, args: Any, state: TrainerState, control: TrainerControl) -> TrainerControl:
        """Stand in for the callback handler's `on_save`, whose callbacks expect the folder to be there."""
        if not self._pending:
            return self._on_save(args, state, control)
        name = None if self._defer_on_save else self._unknown_listener()
        if name:
            warnings.warn(
                f"Training waits for each checkpoint, because {name} has an on_save. If that does "
                "not read the model or the optimizer, pass defer_on_save=True to set_trainer_checkpointer.",
                stacklevel=2,
            )
            self.finish_save()
        if not (self._pending and self._listeners()):
            return self._on_save(args, state, control)
        self._deferred_state = copy.deepcopy(state)
        control.should_save = False
        return control

    def _send_deferred(self) -> None:
        trainer = self._trainer
        state = self._deferred_state
        self._deferred_state = None
        if state:
            should_save = trainer.control.should_save  # of the current step, which on_save resets
            trainer.control = self._on_save(trainer.args, state, trainer.control)
            trainer.control.should_save = should_save


def _publish(
    snapshot: concurrent.futures.Future[Path], staging: StagedCheckpoint | None, rotate: Callable[[], None]
) -> None:
    """Wait for the worker. On rank 0, then give the folder its name, and only then delete older ones."""
    if not staging:
        snapshot.result()
        return
    with contextlib.closing(staging):
        with naming_full_disk(staging.target):
            snapshot.result()
            complete_manifest(staging.path)
            staging.commit()
        rotate()
