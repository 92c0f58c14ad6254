"""The files of an unfinished run, from which the same run goes on after a kill.

A journal is no stored format: its identity includes qtensor's version, so any other version starts afresh.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..io.atomic import commit, hidden_sibling, replacing, staging_folder
from ..io.checksums import FileRecords, check_files, file_record, read_manifest, write_manifest
from ..io.full_disk import naming_full_disk

T = TypeVar("T")

_MANIFEST, _VERSION = "journal.json", 2  # checksums are required from version 2
_OUTPUT = "output"


class Journal:
    """A folder of the files that finished tasks wrote. Opening it deletes all else, and all if anything is amiss.

    Args:
        folder: The folder. The caller must keep other processes out of it.
        identity: A digest of all that the files depend on.

    Attributes:
        output: The subfolder in which the run builds its result.
        restart_reason: Why the files of an earlier run were deleted, or None.
    """

    def __init__(self, folder: Path, identity: str) -> None:
        self.folder, self._identity = folder, identity
        self.output = folder / _OUTPUT
        self.restart_reason: str | None = None
        self._files = self._intact_files() if (folder / _MANIFEST).exists() else {}
        self._known: FileRecords = {}
        self._obsolete: set[str] = set()
        if not self._files:
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        for name in self._unlisted():
            (folder / name).unlink()

    @property
    def nbytes(self) -> int:
        return sum(record["size"] for record in self._files.values())

    def is_done(self, task: str) -> bool:
        return f"{task}.pt" in self._files

    def run(self, task: str, work: Callable[[], T]) -> T:
        """Call `work`, and commit its result with the files that it wrote. Or return the earlier result."""
        path = self.folder / f"{task}.pt"
        if not self.is_done(task):
            result = work()
            with path.open("wb") as file:  # given a path, torch.save hides why a write failed
                torch.save(result, file)
            self._commit()
        return torch.load(path, weights_only=True)

    def note(self, folder: Path, records: FileRecords) -> None:
        """Give the checksums of new files, so that they need not be read again."""
        self._known |= {self._name(folder / name): record for name, record in records.items()}

    def discard(self, paths: Iterable[Path]) -> None:
        """Delete these files once the running task is committed."""
        self._obsolete.update(map(self._name, paths))

    def _commit(self) -> None:
        for name in self._unlisted():
            path = self.folder / name
            with path.open("r+b") as file:
                os.fsync(file.fileno())
            self._files[name] = self._known.get(name) or file_record(path)
        self._known.clear()
        self._files = {name: record for name, record in self._files.items() if name not in self._obsolete}
        with replacing(self.folder / _MANIFEST) as staged:
            write_manifest(staged, {"version": _VERSION, "identity": self._identity, "files": self._files})
        while self._obsolete:
            (self.folder / self._obsolete.pop()).unlink(missing_ok=True)

    def _intact_files(self) -> FileRecords:
        with contextlib.suppress(ValueError, LookupError, FileNotFoundError):
            manifest: dict[str, Any] = read_manifest(self.folder, _MANIFEST, _VERSION)
            if manifest["identity"] != self._identity:
                self.restart_reason = "had other inputs, options or versions"
                return {}
            if any(path.is_symlink() for path in self.folder.rglob("*")):
                raise ValueError("a link would lead the run out of its folder")
            check_files(self.folder, manifest["files"])
            return manifest["files"]
        self.restart_reason = "left files that are damaged"
        return {}

    def _unlisted(self) -> list[str]:
        names = (self._name(path) for path in self.folder.rglob("*") if not path.is_dir())
        return [name for name in names if name not in self._files and name != _MANIFEST]

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


@contextlib.contextmanager
def open_journal(output: Path, identity: str, *, overwrite: bool) -> Iterator[Journal]:
    """Open the journal beside `output`, keep other writers out, and on exit commit the journal's result as `output`.

    The journal is deleted after that commit, and on bad input, which a rerun would meet again.
    """
    target = output.resolve()
    folder = hidden_sibling(target, "resume")
    if folder.is_symlink():
        raise FileExistsError(f"{folder} is a link, where the progress of this run is to be kept. Remove it.")
    with staging_folder(target, exclusive=True, draft=folder / _OUTPUT) as staged:
        journal = Journal(folder, identity)
        is_worth_keeping = False
        try:
            with naming_full_disk(output):
                yield journal
                staged.rmdir()
                journal.output.rename(staged)
                commit(staged, target, overwrite=overwrite)
        except BaseException as error:
            is_committed = not staged.exists() and not journal.output.exists()
            is_worth_keeping = journal.nbytes > 0 and not is_committed and not isinstance(error, ValueError)
            raise
        finally:
            if not is_worth_keeping:
                shutil.rmtree(folder, ignore_errors=True)
