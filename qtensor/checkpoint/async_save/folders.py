"""Checkpoint folders: written aside, published by one rename, and known by a manifest."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ...io.atomic import check_local, sync

MANIFEST = "qtensor.json"
MANIFEST_VERSION = 1

_PARTIAL = re.compile(r"\.qtensor-partial-[0-9a-f]{32}")


class Checkpoint(NamedTuple):
    sequence: int  # counts up within the parent folder, whatever the names and the clocks say
    is_original: bool  # neither renamed, copied nor linked to
    folder: Path
    files: dict[str, int]  # their sizes

    @property
    def is_whole(self) -> bool:
        try:
            return all((self.folder / name).stat().st_size == size for name, size in self.files.items())
        except FileNotFoundError:
            return False


def latest_checkpoint(parent_folder: str | os.PathLike[str]) -> Path | None:
    """The complete checkpoint that `AsyncCheckpointer` wrote last into `parent_folder`, or None if there is none."""
    check_local(parent_folder)
    whole = (checkpoint.folder for checkpoint in _newest_first(Path(parent_folder)) if checkpoint.is_whole)
    return next(whole, None)


@contextmanager
def staging_for(folder: Path) -> Iterator[Path]:
    """A hidden folder beside `folder`, which is removed unless it has been published."""
    if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise FileExistsError(f"{folder} exists, and a save never overwrites. Choose a new name, or remove it.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    _sweep(folder.parent)
    staging = _partial_name(folder.parent)
    staging.mkdir()
    try:
        with _lock(staging):
            yield staging
    finally:
        with suppress(OSError):
            _discard(staging)


def publish(staging: Path, folder: Path) -> None:
    """Call this once every file in `staging` is synced."""
    manifest = {
        "version": MANIFEST_VERSION,
        "name": folder.name,
        "sequence": 1 + max((checkpoint.sequence for checkpoint in _newest_first(folder.parent)), default=0),
        "files": {path.name: path.stat().st_size for path in sorted(staging.iterdir())},
    }
    (staging / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    sync(staging / MANIFEST)
    sync(staging)
    staging.rename(folder)
    sync(folder.parent)


def prune(parent: Path, keep: int) -> None:
    """Delete all but the last `keep` checkpoints. Whatever someone has copied, renamed or added is theirs."""
    originals = [checkpoint for checkpoint in _newest_first(parent) if checkpoint.is_original and checkpoint.is_whole]
    for _, _, folder, files in originals[keep:]:
        present = set(os.listdir(folder))
        if present <= {MANIFEST, *files}:
            _discard(folder)
        else:
            for name in [*sorted(present & files.keys()), MANIFEST]:  # .metadata first: the rest is no use without it
                (folder / name).unlink()


def _newest_first(parent: Path) -> list[Checkpoint]:
    try:
        folders = [path for path in parent.iterdir() if not _PARTIAL.fullmatch(path.name)]
    except FileNotFoundError:
        return []
    return sorted(filter(None, map(_read, folders)), key=lambda checkpoint: checkpoint[:3], reverse=True)


def _read(folder: Path) -> Checkpoint | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        name, sequence, version = manifest["name"], int(manifest["sequence"]), manifest["version"]
        if version == MANIFEST_VERSION:
            return Checkpoint(sequence, name == folder.name and not folder.is_symlink(), folder, {**manifest["files"]})
    except (FileNotFoundError, NotADirectoryError, PermissionError, KeyError, TypeError, ValueError):
        return None
    # Passing over it would silently resume from an older checkpoint.
    raise ValueError(
        f"{folder} is a checkpoint of format version {version!r}, and this qtensor reads version {MANIFEST_VERSION}. "
        "Upgrade qtensor."
    )


def _sweep(parent: Path) -> None:
    """Remove what killed writers have left. A live writer holds a lock on its folder."""
    for path in parent.iterdir():
        if _PARTIAL.fullmatch(path.name) and not path.is_symlink():
            with suppress(OSError), _lock(path) as is_locked:
                if is_locked:
                    _discard(path)


def _discard(folder: Path) -> None:
    """Renamed first, so that a half-deleted folder is never found or published."""
    shutil.rmtree(folder.rename(_partial_name(folder.parent)), ignore_errors=True)


def _partial_name(parent: Path) -> Path:
    return parent / f".qtensor-partial-{uuid.uuid4().hex}"


@contextmanager
def _lock(folder: Path) -> Iterator[bool]:
    """Gives False if another process holds the lock, or if the file system has no locks."""
    import fcntl  # Windows lacks it, and must still be able to import qtensor

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            is_locked = False
        else:
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)
