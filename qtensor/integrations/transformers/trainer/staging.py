"""A `checkpoint-N` folder that is built under a hidden name, so that Trainer never finds it incomplete."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from ....io.atomic import commit, delete_folder, staging_folder


class StagedCheckpoint:
    """Rank 0's handle on the hidden folder. `close` deletes whatever has not been committed."""

    def __init__(self, target: Path) -> None:
        self.target = target
        self._stack = ExitStack()
        self._existed = target.exists()
        self._earlier = _modification_times(target)
        self.path = self._stack.enter_context(staging_folder(target, exclusive=False)) / target.name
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
