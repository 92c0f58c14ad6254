"""Locks on folders themselves, which leave no file behind and end with their process.

On a network file system they may cover only one machine, and where there is no `flock` they do nothing.
"""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Self

from ...io.atomic import is_temporary

if sys.platform != "win32":
    import fcntl


class RunLock:
    """The right to save checkpoints into `folder`, which is made if need be. It lasts until released or dropped.

    Raises:
        FileExistsError: If another `RunLock` holds the folder, in any process.
    """

    _held: ClassVar["weakref.WeakValueDictionary[tuple[int, int], RunLock]"] = weakref.WeakValueDictionary()

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        stack = contextlib.ExitStack()
        self.release = weakref.finalize(self, stack.close)
        self.release.atexit = False
        if not self._holder(folder):  # before locking, so that an interrupt cannot lock this process out
            self._held[_folder_id(folder)] = self
        try:
            stack.enter_context(_flock(folder, wait=False))
        except BlockingIOError:
            self.release()
            raise FileExistsError(
                f"Another run is saving its checkpoints into {folder}. Stop it, or give each run a folder of its own."
            ) from None

    @classmethod
    def shared(cls, folder: Path) -> "RunLock":
        """Return this process's lock on a folder. Its checkpointers, such as a GAN's two, hold that together."""
        return cls._holder(folder) or cls(folder)

    @classmethod
    def _holder(cls, folder: Path) -> "RunLock | None":
        lock = cls._held.get(_folder_id(folder))
        return lock if lock and lock.release.alive else None

    @classmethod
    def _drop_inherited(cls) -> None:
        """A data loader's worker may outlive a killed trainer, and must not lock the restarted job out."""
        for lock in list(cls._held.values()):
            lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def committing(staged: Path) -> contextlib.AbstractContextManager[None]:
    """Hold up `wait_for_commits` while a worker checks that its trainer lives, and gives `staged` its final name."""
    return _flock(staged.parent, wait=True)


def wait_for_commits(parent: Path) -> None:
    """Return once no checkpoint of a dead trainer can still appear in `parent`."""
    for area in filter(is_temporary, parent.iterdir()):
        with contextlib.suppress(OSError), _flock(area, wait=True):
            pass


def _folder_id(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def _flock(folder: Path, *, wait: bool) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    process = os.getpid()
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # the file system has no locks
            pass
        yield
    finally:
        if os.getpid() == process:  # a forked child would unlock its parent too
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=RunLock._drop_inherited)
