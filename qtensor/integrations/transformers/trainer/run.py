"""The saves of one call of `Trainer.train`."""

import concurrent.futures
import copy
import functools
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import rotate_checkpoints

from ....checkpoint.async_save.checkpointer import AsyncCheckpointer
from ....checkpoint.buffer.flat_buffer import FlatBuffer, fuse_
from ....optim.base import unwrap_optimizer
from .adapters import FROZEN, frozen_names
from .folders import SNAPSHOT, on_all_ranks, write_record
from .staging import StagedCheckpoint
from .support import check_optimizer

logger = logging.getLogger("qtensor")


class CheckpointedRun(TrainerCallback):
    """Owns the checkpointer and the save in flight. It is one of the trainer's callbacks until it is closed."""

    def __init__(self, trainer: Trainer, defer_on_save: bool) -> None:
        self._trainer = trainer
        self._defer_on_save = defer_on_save
        self.staged: Path | None = None  # while Trainer writes its small files
        self.loaded_names: set[str] = set()
        self.awaited: dict[str, Path | None] = {}  # the snapshot that each of these methods has yet to read
        self._checkpointer: AsyncCheckpointer | None = None
        self._buffer: FlatBuffer | None = None
        self._frozen: dict[str, str] = {}
        self._fused: tuple[Any, Any] = None, None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "qtensor-commit")
        self._pending: concurrent.futures.Future[None] | None = None
        self._deferred_state: TrainerState | None = None
        handler = trainer.callback_handler
        handler.callbacks.append(self)
        self._on_save = handler.on_save
        handler.on_save = self._route_on_save

    def check_loaded(self) -> None:
        """Raise if a subclass has replaced the loading, and so has not seen the snapshot."""
        for method, snapshot in self.awaited.items():
            if snapshot:
                raise RuntimeError(
                    f"{snapshot} was not loaded. Have {type(self._trainer).__name__}.{method} call super()."
                )

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self.check_loaded()
        if args.save_strategy != "no":
            self.start()  # so that what cannot be saved fails before the first step

    def on_step_end(self, *_: Any, **__: Any) -> None:
        # At the same step on all ranks: a deferred on_save may hold a collective, or stop training.
        if self._pending and all(on_all_ranks(self._pending.done)):
            self.finish_save()

    def fuse(self) -> FlatBuffer:
        """Fuse the training state, unless that is done. A retry with a smaller batch may have replaced it."""
        trainer = self._trainer
        if not self._buffer or self._fused[0] is not trainer.model or self._fused[1] is not trainer.optimizer:
            check_optimizer(trainer.optimizer)
            self.finish_save()
            if self._checkpointer:
                self._checkpointer.close()
            self._checkpointer = self._buffer = None
            is_peft = hasattr(trainer.model, "peft_config")
            wrappers = (each for each in trainer.model_wrapped.modules() if isinstance(each, DistributedDataParallel))
            self._buffer = fuse_(next(wrappers, trainer.model), trainer.optimizer, trainable_only=is_peft)
            self._frozen = frozen_names(trainer.model, self.loaded_names) if is_peft else {}
            self._fused = trainer.model, trainer.optimizer
        return self._buffer

    def start(self) -> AsyncCheckpointer:
        """Start the worker, unless it runs. This is a collective."""
        buffer = self.fuse()
        self._checkpointer = self._checkpointer or AsyncCheckpointer(buffer)
        return self._checkpointer

    def save(self, run_dir: Path, write_small_files: Callable[[], None]) -> None:
        """Have Trainer write all but the weights and the optimizer's state, then start to write those."""
        self.finish_save()
        self.start()
        trainer = self._trainer
        staging = None
        target = run_dir / f"checkpoint-{trainer.state.global_step}"

        def stage() -> str | None:
            nonlocal staging
            if not trainer.args.should_save:
                return None
            staging = StagedCheckpoint(target)
            return str(staging.path.relative_to(run_dir))  # ranks may mount the folder differently

        best = trainer.state.best_model_checkpoint
        try:
            staged = self.staged = run_dir / str(on_all_ranks(stage)[0])
            try:
                write_small_files()
            finally:
                self.staged = None
                trainer.state.best_model_checkpoint = best
            was_written = on_all_ranks((staged / TRAINER_STATE_NAME).exists)[0]  # all ranks' files are there now
            self._name_best(target, was_written)
            if was_written:
                on_all_ranks(lambda: self._complete_small_files(staging))
                snapshot = self._snapshot(staged / SNAPSHOT)
                limit = trainer.args.save_total_limit
                best = trainer.state.best_model_checkpoint
                rotate = functools.partial(rotate_checkpoints, str(run_dir), limit, best, use_mtime=True)
                self._pending = self._thread.submit(_publish, snapshot, staging, rotate)
                staging = None  # the thread closes it
            elif (target / TRAINER_STATE_NAME).exists():
                warnings.warn(
                    f"{type(trainer).__name__}._save_checkpoint does not call super(), so its saves block training.",
                    stacklevel=2,
                )
        finally:
            if staging:
                staging.close()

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
        """Let the last save finish, with no collective: training may have failed on this rank alone."""
        handler = self._trainer.callback_handler
        handler.on_save = self._on_save
        handler.callbacks[:] = [callback for callback in handler.callbacks if callback is not self]
        self._thread.shutdown()
        error = self._pending.exception() if self._pending else None
        if error:
            logger.error("A checkpoint was not saved: %s", error)
        if self._checkpointer:
            self._checkpointer.close()
        self._checkpointer = self._buffer = None

    def _name_best(self, target: Path, is_coming: bool) -> None:
        """Trainer looks for the best checkpoint on disk, and has looked in the staging folder."""
        state = self._trainer.state
        best = f"checkpoint-{state.best_global_step}"
        if state.best_global_step and ((is_coming and best == target.name) or target.with_name(best).exists()):
            state.best_model_checkpoint = str(target.with_name(best))

    def _complete_small_files(self, staging: StagedCheckpoint | None) -> None:
        if staging:
            if self._trainer.state.best_global_step:
                self._trainer.state.save_to_json(str(staging.path / TRAINER_STATE_NAME))
            staging.adopt_files()
            write_record(staging.path)

    def _snapshot(self, folder: Path) -> concurrent.futures.Future[Path]:
        model, optimizer = self._fused
        frozen = {key: model.get_parameter(name) for key, name in self._frozen.items()}
        snapshot = self.start().save(folder, extra={FROZEN: frozen} if frozen else None)
        if hasattr(unwrap_optimizer(optimizer), "eval"):  # schedule-free: writes weights outside steps
            self.fuse().wait_for_copies()
        return snapshot

    def _route_on_save(self, args: Any, state: TrainerState, control: TrainerControl) -> TrainerControl:
        """Stand in for the callback handler's `on_save`, whose callbacks expect the folder to be there."""
        if not self._pending:
            return self._on_save(args, state, control)
        listeners = [
            callback
            for callback in self._trainer.callback_handler.callbacks
            if getattr(callback.on_save, "__func__", None) is not TrainerCallback.on_save
        ]
        # transformers' own callbacks only upload the folder. Others may read the model, which must not have moved on.
        unknown = [
            each for each in listeners if not getattr(each.on_save, "__module__", "").startswith("transformers.")
        ]
        blocking = type(unknown[0]).__name__ if unknown and not self._defer_on_save else None
        if name := next(filter(None, on_all_ranks(lambda: blocking)), None):  # some ranks may lack the callback
            warnings.warn(
                f"Training waits for each checkpoint, because {name} has an on_save. If that does "
                "not read the model or the optimizer, pass defer_on_save=True to set_trainer_checkpointer.",
                stacklevel=2,
            )
            self.finish_save()
        if not (self._pending and listeners):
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
    try:
        snapshot.result()
        if staging:
            staging.commit()
            rotate()
    finally:
        if staging:
            staging.close()
