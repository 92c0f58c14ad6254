"""A `checkpoint-N` folder that is built under a hidden name, so that Trainer never finds it incomplete."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from ....io.atomic import commit, delete_folder, staging_folder
from ....io.full_disk import naming_full_disk
from .folders import WEIGHTS, has_files


class SmallFiles:
    """Each rank's view of the hidden folder, while Trainer and its subclasses write into it."""

    def __init__(self, folder: Path, target: Path) -> None:
        self.folder = folder
        self.weights: Literal["left out", "written"] | None = None  # by our `_save`. None if that was not reached.
        self._target = target
        self._errors: list[Exception] = []

    @contextmanager
    def postponing_errors(self) -> Iterator[None]:
        """Keep an error for `raise_error`, so that this rank still joins the barriers of the save."""
        try:
            with naming_full_disk(self._target):
                yield
        except Exception as error:
            self._errors.append(error)

    def raise_error(self) -> None:
        if self._errors:
            raise self._errors.pop(0)

    def has_subclass_weights(self) -> bool:
        """Whether a subclass has written the weights itself, and so is the one to read them."""
        patterns = WEIGHTS if self.weights else [f"**/{name}" for name in WEIGHTS]
        return self.weights != "written" and has_files(self.folder, patterns)


class StagedCheckpoint:
    """Rank 0's handle on the hidden folder. `close` deletes whatever has not been committed."""

    def __init__(self, target: Path) -> None:
        self.target = target
        self._stack = ExitStack()
        self._existed = target.exists()
        self._earlier = _modification_times(target)
        self.path = self._stack.enter_context(staging_folder(target, exclusive=False)) / target.name
        with naming_full_disk(target):
            self.path.mkdir()

    def adopt_files(self) -> None:
        """Take in the files that a subclass has written under the final name, which the commit would replace."""
        for path, time in _modification_times(self.target).items():
            if self._earlier.get(path) != time:
                copy = self.path / path.relative_to(self.target)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy)
        if self.target.exists() and not self._existed:
            delete_folder(self.target)

    def commit(self) -> None:
        commit(self.path, self.target, overwrite=True)

    def close(self) -> None:
        self._stack.close()


def _modification_times(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}
