"""`AsyncCheckpointer`: the trainer takes a snapshot, and a worker process writes it."""

import concurrent.futures
import contextlib
import functools
import logging
import os
import threading
import weakref
from pathlib import Path
from typing import Any, Self

from ...io.atomic import check_local
from ...kernels.commands import run_whole
from ..buffer.flat_buffer import FlatBuffer
from .layout import Layout, check_layout
from .locks import RunLock
from .model_files import ModelFiles
from .origin import Origin
from .snapshot import AbandonedSave, SaveJob, Snapshotter
from .worker import Rendezvous, Worker

logger = logging.getLogger("qtensor")

_TORN = (
    "the weights were written while they were being copied from the device. After a save, call "
    "buffer.wait_for_copies() before any write that is not an optimizer's step."
)


class _SaveFuture(concurrent.futures.Future[Path]):
    """A future that records whether its result or exception was retrieved."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.retrieved = False
        self._owners: dict[str, str] = {}
        running = self._running = threading.Lock()
        running.acquire()
        self.add_done_callback(lambda _: running.release())

    def wait(self) -> None:
        """Wait until this is done. An interrupt inside `concurrent.futures.wait` could leave the future locked."""
        with self._running: pass  # noqa: E701  # fmt: skip

    def claim(self, owner: str) -> bool:
        """Whether `owner` was the first to ask, and so is the one that must complete this future."""
        return self._owners.setdefault("first", owner) == owner

    @property
    def has_unreported_error(self) -> bool:
        return self.done() and not self.retrieved and super().exception() is not None

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.retrieved = True
        return error

    def result(self, timeout: float | None = None) -> Path:
        self.exception(timeout)
        return super().result()


class AsyncCheckpointer:
    """Saves a fused model and its optimizers as `torch.distributed.checkpoint` folders, from another process.

    In a distributed job, every rank makes one, and every rank calls `save` with the same folder.

    Args:
        buffer: The result of `fuse_`.
        keep: After each save, delete all but this many of this run's checkpoints from the folder's parent. The run
            includes the checkpoints that led to the one that it was loaded from. None keeps all.
        layout: "default" saves "model", "optim" and "extra". "torchtitan" saves what its checkpoint manager loads:
            the model's tensors and the entries of `extra` as top-level keys, and flattened keys under "optimizer".
    """

    def __init__(self, buffer: FlatBuffer, *, keep: int | None = None, layout: Layout = "default") -> None:
        if not isinstance(buffer, FlatBuffer):
            raise TypeError(f"Expected a FlatBuffer, not a {type(buffer).__name__}. Pass fuse_(model, optimizer).")
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep={keep!r} is not a number of checkpoints. Use 1 or more, or None to keep all.")
        check_layout(layout)
        self._keep = keep
        self._process = os.getpid()
        self._lock: RunLock | None = None  # on the parent of the last save
        self._saves: list[_SaveFuture] = []  # the last one, and earlier ones with unreported errors
        self._rendezvous = Rendezvous.for_default_group()
        self._worker = Worker(self._rendezvous)
        self._shut_down = weakref.finalize(self, _shut_down, self._worker, self._saves)
        try:
            if self._rendezvous:  # once the workers have joined, a rank that dies is noticed without a timeout
                self._worker.wait()
            self._snapshotter = Snapshotter(buffer, layout)
        except BaseException:
            self._shut_down()
            raise
        deletes = keep and (self._rendezvous is None or self._rendezvous.rank == 0)
        self._origin = Origin(buffer._state) if deletes else None

    def save(
        self, folder: str | os.PathLike[str], *, extra: Any = None, pin: bool = False
    ) -> concurrent.futures.Future[Path]:
        """Snapshot the state, and write it to the new `folder` in the background.

        This first waits for the previous save. If that failed and its error was never retrieved, the error is
        raised here, after the new save has been started. If this call is interrupted, `folder` is either written
        in full or not at all.

        Args:
            folder: A local path that does not exist yet, or an empty folder.
            extra: Saved beside the model and the optimizers. Usually a dict of tensors, plain values and `Stateful`
                objects, such as a scheduler or a data loader, whose `state_dict()` is called now. `resume` gives each
                rank its own back.
            pin: If True, `keep` neither counts nor deletes this checkpoint.

        Returns:
            A future whose result is the folder's absolute path, once the checkpoint is complete and synced to disk.

        Raises:
            FileExistsError: If `keep` is set, here and in another process that is saving into the folder's parent.
        """
        return self._save(folder, extra, None, pin=pin)

    def _save(
        self, folder: str | os.PathLike[str], extra: Any, model_files: ModelFiles | None, *, pin: bool = False
    ) -> _SaveFuture:
        if os.getpid() != self._process:
            raise RuntimeError("This AsyncCheckpointer belongs to the process that forked this one. Save from there.")
        if not self._shut_down.alive:
            raise RuntimeError("This AsyncCheckpointer is closed. Make a new one.")
        path = Path(os.path.abspath(folder))
        save = _SaveFuture()

        def start() -> None:
            _wait_for(self._saves)  # again, since a signal handler may have started a save
            self._saves[:] = [earlier for earlier in self._saves if earlier.has_unreported_error]
            check_local(folder)
            if self._origin:
                self._lock_parent(path.parent)
                self._origin.continue_run(path.parent)
            job = self._snapshotter.take(path, self._keep, extra)
            self._submit(job._replace(pin=pin, model_files=model_files), save)

        try:
            _wait_for(self._saves)
            run_whole([start])  # a signal handler may change the state, or save it
        except BaseException as error:
            run_whole([functools.partial(self._abandon, save, path, error)])
            raise
        _raise_unreported(self._saves[:-1])
        return save

    def close(self) -> None:
        """Wait for the last save, stop the worker and free the mirror. Raise any error that was never retrieved.

        If the wait is interrupted, the save goes on, and `close` can be called again.
        """
        _wait_for(self._saves)
        try:
            _raise_unreported(self._saves)
        finally:
            self._worker.stop()  # the finalizer runs only once, even if it is interrupted
            self._shut_down()
            self._snapshotter.close()
            self._lock = None
            if self._origin:
                self._origin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _lock_parent(self, parent: Path) -> None:
        with contextlib.suppress(OSError):  # the worker meets the same error, and reports it to all ranks
            parent.mkdir(parents=True, exist_ok=True)
        self._lock = RunLock.shared(parent) if os.access(parent, os.R_OK) and parent.is_dir() else None

    def _submit(self, job: SaveJob | AbandonedSave, save: _SaveFuture) -> None:
        earlier = list(self._saves)
        self._saves.append(save)  # first: no snapshot may begin while a thread that is not listed writes the last
        # Not a daemon, so that a script that ends without closing still finishes its checkpoint.
        threading.Thread(target=self._write, args=(job, save, earlier), name="qtensor-save", daemon=False).start()

    def _abandon(self, save: _SaveFuture, folder: Path, error: BaseException) -> None:
        """End a save that failed or was interrupted, unless its thread has taken it over."""
        if not save.claim("caller"):
            return
        save.retrieved = True
        save.set_exception(concurrent.futures.CancelledError())  # not `error`, whose frames would form a cycle
        if self._rendezvous:
            notice = _SaveFuture()
            notice.retrieved = True
            reason = f"Cannot save {folder}: {str(error) or type(error).__name__}"
            self._submit(AbandonedSave(folder, self._snapshotter.steps, reason), notice)

    def _write(self, job: SaveJob | AbandonedSave, save: _SaveFuture, earlier: list[_SaveFuture]) -> None:
        if not save.claim("writer"):
            return
        _wait_for(earlier)
        try:
            if not self._snapshotter.finish() and isinstance(job, SaveJob):
                job = AbandonedSave(job.folder, job.steps, f"Cannot save {job.folder}: {_TORN}")
            self._worker.write(job)
        except BaseException as error:
            save.set_exception(error)
        else:
            save.set_result(job.folder)


def _wait_for(saves: list[_SaveFuture]) -> None:
    for save in list(saves):
        save.wait()


def _raise_unreported(saves: list[_SaveFuture]) -> None:
    for save in saves:
        if save.has_unreported_error:
            save.result()


def _shut_down(worker: Worker, saves: list[_SaveFuture]) -> None:
    worker.stop()
    for save in saves:
        if save.has_unreported_error:
            logger.error("A checkpoint was not saved: %s", save.exception())
