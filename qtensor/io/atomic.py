"""Atomic writes: a file or folder appears complete or not at all.

A folder is built in a hidden staging area beside its target, synced and renamed. The area holds `new` (the folder
being built), `old` (the one that it replaces) and `lock`, which tells a live writer's area from a killed one's.
"""

import contextlib
import hashlib
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path

import filelock

from .full_disk import naming_full_disk

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/")  # Path drops the second slash, and one letter is a Windows drive
_TEMPORARY_NAME = re.compile(r"\.qtensor-partial-[0-9a-f]{32}")
_NO_LOCK = (OSError, NotImplementedError)  # it is held, or the file system has no locks
_MAX_NAME_BYTES = 255


def check_local(path: str | os.PathLike[str]) -> None:
    """Reject a URL: `s3://bucket/run` would silently become a local folder named `s3:`."""
    if url := _URL.match(os.fspath(path)):
        raise ValueError(
            f"{path} is a URL, and qtensor does not support {url[1]} storage. Use a local or mounted path."
        )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write a file to, then sync the file and rename it to `path`."""
    check_local(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = hidden_sibling(path, f"{uuid.uuid4().hex[:8]}.partial")
    try:
        with naming_full_disk(path):
            yield temporary
            _fsync(temporary)
        temporary.replace(path)
        _fsync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def check_output_folder(folder: Path, *, overwrite: bool, size: int = 0, inputs: Iterable[Path] = ()) -> None:
    """Raise if `folder` cannot be written, so that a caller can fail before it starts long work.

    Args:
        folder: The output folder.
        overwrite: Whether the folder may already hold files.
        size: The free disk space that is needed, in bytes.
        inputs: Paths that replacing the folder must not delete.
    """
    check_local(folder)
    target = Path(os.path.realpath(folder))
    for source in inputs:
        if source.resolve().is_relative_to(target):
            raise ValueError(f"The output folder {folder} is, or holds, the input {source}. Choose another one.")
    if any(path.is_relative_to(target) for path in (Path.cwd(), Path.home())) or os.path.ismount(target):
        raise ValueError(
            f"{folder} cannot be replaced: it holds the working or home folder, or is a mount point. "
            "Name a new folder inside it."
        )
    if os.path.lexists(target) and not target.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Choose another name for the output.")
    if not overwrite and target.exists() and any(target.iterdir()):
        raise FileExistsError(
            f"{folder} exists and is not empty. Choose another folder, or replace all of it with overwrite=True."
        )
    parent = next(parent for parent in target.parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise PermissionError(f"{folder} cannot be made: {parent} is not a folder that you can write to.")
    free = shutil.disk_usage(parent).free
    if free < size:
        raise OSError(
            f"{folder} needs {size / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free. "
            "Make room, or choose another disk."
        )


def write_folder(folder: Path, write: Callable[[Path], None], *, overwrite: bool, size: int = 0) -> None:
    """Call `write` on an empty folder, and commit that as `folder`.

    Unlike a `with replacing_folder` block, whose exit Ctrl-C can skip, this never leaves the lock to the garbage
    collector. So a handler of the interrupt can save again.
    """
    steps = _replace_folder(folder, overwrite=overwrite, size=size)
    try:
        staged = next(steps)
        with naming_full_disk(folder):
            write(staged)
        next(steps, None)
    finally:
        steps.close()


def update_folder(folder: Path, write: Callable[[Path], None], replaced: Sequence[str]) -> list[str]:
    """Call `write` on an empty folder, move its files into `folder`, which keeps its others, and return their names.

    The files that match the patterns in `replaced` leave first and arrive last. So a folder that has all of them is
    the old one or the new one.
    """
    check_local(folder)
    with naming_full_disk(folder), staging_folder(folder / "update", exclusive=False) as staged:
        write(staged)
        new = sorted(staged.iterdir(), key=lambda path: any(map(path.match, replaced)))
        for path in new:
            _fsync(path)
        for path in [path for pattern in replaced for path in folder.glob(pattern)]:
            path.rename(staged.with_name(path.name))  # it is deleted with the staging area, which takes longer
        for path in new:
            path.replace(folder / path.name)
        _fsync(folder)
    return [path.name for path in new]


def _replace_folder(
    folder: Path, *, overwrite: bool, size: int = 0, inputs: Sequence[Path] = ()
) -> Generator[Path, None, None]:
    """Yield an empty folder to fill, then commit it as `folder`. The arguments are those of `check_output_folder`."""
    check_output_folder(folder, overwrite=overwrite, inputs=inputs)
    area = _StagingArea(folder.resolve(), exclusive=True)
    try:
        with naming_full_disk(folder):
            staged = area.open()
        check_output_folder(folder, overwrite=overwrite, size=size)  # now that a killed run's files are gone
        with naming_full_disk(folder):
            yield staged
            commit(staged, area.target, overwrite=overwrite)
        area.close()  # if this call is interrupted, the next finishes it
    finally:
        area.close()


replacing_folder = contextlib.contextmanager(_replace_folder)


@contextlib.contextmanager
def staging_folder(target: Path, *, exclusive: bool, draft: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder in a staging area beside `target`. It is deleted on exit, unless it was committed.

    Args:
        target: The folder that will be committed.
        exclusive: If True, name the area after `target`, so that a second writer is refused and a rerun can undo an
            interrupted overwrite. If False, name it uniquely, and delete the areas that killed writers left in the
            same parent. That suits targets that are written once, and also works on file systems without locks.
        draft: Where the caller builds the folder, to move it here for the commit. If that does not happen, the folder
            goes back there: on exit, or after a kill on the next entry.
    """
    area = _StagingArea(target, exclusive, draft)
    try:
        with naming_full_disk(target):
            yield area.open()
    finally:
        area.close()


class _StagingArea:
    """The area of `staging_folder`. `close` may be called at any point of `open`, or of an earlier `close`."""

    def __init__(self, target: Path, exclusive: bool, draft: Path | None = None) -> None:
        self.target, self._exclusive, self._draft = target, exclusive, draft
        self._path = _exclusive_area(target) if exclusive else _temporary_sibling(target)
        self._lock = filelock.FileLock(self._path / "lock", thread_local=False)

    def open(self) -> Path:
        if self._path.is_symlink():
            raise FileExistsError(f"{self._path} is a link, where {self.target.name} is to be built. Remove it.")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if not self._exclusive:
            _delete_abandoned(self._path.parent)
        self._path.mkdir(exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(
                f"Another process is writing {self.target}. Let it finish, or write elsewhere."
            ) from None
        except _NO_LOCK:
            if self._exclusive:
                raise
        _roll_back(self._path, self.target, self._draft)
        (self._path / "new").mkdir()
        return self._path / "new"

    def close(self) -> None:
        if self._lock.is_locked or not self._exclusive:
            try:
                _roll_back(self._path, self.target, self._draft)
                shutil.rmtree(self._path, ignore_errors=True)
            except OSError:
                self._lock.release()
                raise
            self._lock.release()


def commit(staged: Path, target: Path, *, overwrite: bool = False) -> None:
    """Sync a folder from `staging_folder` to disk, and rename it to `target`."""
    for path in (*staged.rglob("*"), staged):
        _fsync(path)
    if overwrite and target.exists():
        target.rename(staged.with_name("old"))
    staged.rename(target)
    _fsync(target.parent)


def delete_folder(folder: Path) -> None:
    """Delete a folder under a temporary name, so that it is never found or committed half deleted."""
    shutil.rmtree(folder.rename(_temporary_sibling(folder)), ignore_errors=True)


def is_temporary(path: Path) -> bool:
    """Whether `path` is a uniquely named staging area, or a folder that is being deleted."""
    return bool(_TEMPORARY_NAME.fullmatch(path.name))


def set_aside(folder: Path, beside: Path, label: str) -> Path:
    """Move a folder that must not be deleted to an unused name beside another."""
    return folder.rename(beside.with_name(_with_suffix(beside.name, f"{label}-{uuid.uuid4().hex[:8]}")))


def hidden_sibling(path: Path, suffix: str) -> Path:
    """Return `.NAME.suffix` beside `path`."""
    return path.parent / _with_suffix(f".{path.name}", suffix)


def displaced_folder(target: Path) -> Path | None:
    """Where the former `target` is, if a commit stopped between its two renames."""
    area = _exclusive_area(target)
    return area / "old" if os.path.exists(area / "old") and os.path.exists(area / "new") else None


def has_content(path: Path) -> bool:
    """Whether `path` is anything but absent or an empty folder."""
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


def _with_suffix(name: str, suffix: str) -> str:
    """Append a suffix. A name that leaves no room for it is cut short, and told from others by its digest."""
    if len(os.fsencode(f"{name}.{suffix}")) > _MAX_NAME_BYTES:
        name = f"{name[:32]}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}"
    return f"{name}.{suffix}"


def _exclusive_area(target: Path) -> Path:
    return hidden_sibling(target, "partial")


def _temporary_sibling(path: Path) -> Path:
    return path.parent / f".qtensor-partial-{uuid.uuid4().hex}"


def _lock(area: Path) -> contextlib.AbstractContextManager:
    return filelock.FileLock(area / "lock").acquire(blocking=False)


def _roll_back(area: Path, target: Path, draft: Path | None) -> None:
    """Empty a staging area, first restoring `target` if a commit stopped between its two renames."""
    new, old = area / "new", area / "old"
    if new.exists() and old.exists():
        if has_content(target):
            warnings.warn(
                f"A save was killed while it replaced {target}, and other files have been put there since. "
                f"The earlier folder is now {set_aside(old, target, 'recovered')}.",
                stacklevel=2,
            )
        else:
            if target.exists():  # a restarted script has made it again
                target.rmdir()
            old.rename(target)
    if draft and has_content(new) and draft.parent.is_dir() and not os.path.lexists(draft):
        new.rename(draft)
    for leftover in (old, new):
        for weights in leftover.glob("*.safetensors"):  # first, so that a half-deleted folder never loads
            weights.unlink()
        shutil.rmtree(leftover, ignore_errors=True)


def _delete_abandoned(parent: Path) -> None:
    """Delete the temporary folders in `parent` whose lock no writer holds."""
    for path in filter(is_temporary, parent.iterdir()):
        if not path.is_symlink():
            with contextlib.suppress(*_NO_LOCK), _lock(path):
                delete_folder(path)


def _fsync(path: Path) -> None:
    """Flush a file's data, or a folder's entries, to disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
