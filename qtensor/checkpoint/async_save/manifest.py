"""The manifest that marks a folder as a checkpoint, and finding and pruning checkpoints by it."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from ...io.atomic import check_local, delete_folder, is_temporary
from ...io.folders import version_error

MANIFEST = "qtensor.json"
MANIFEST_VERSION = 1


class CheckpointInfo(NamedTuple):
    """A checkpoint folder as its manifest describes it. Instances sort from oldest to newest."""

    sequence: int  # counts up within the parent folder, independent of names and clocks
    is_original: bool  # not renamed, a copy or a symlink
    folder: Path
    file_sizes: dict[str, int]

    @property
    def is_complete(self) -> bool:
        try:
            return all((self.folder / name).stat().st_size == size for name, size in self.file_sizes.items())
        except FileNotFoundError:
            return False


def latest_checkpoint(parent_folder: str | os.PathLike[str]) -> Path | None:
    """Find the most recent complete checkpoint that `AsyncCheckpointer` wrote into a folder.

    Checkpoints are ordered by the sequence number in their manifests, not by name or time. One is complete if every
    file has its recorded size.

    Args:
        parent_folder: The local folder that holds the checkpoint folders. It need not exist.

    Returns:
        The checkpoint's folder, or None if there is none.

    Raises:
        ValueError: If `parent_folder` is a URL, or holds a checkpoint of a later format version.
    """
    check_local(parent_folder)
    return next((info.folder for info in _newest_first(Path(parent_folder)) if info.is_complete), None)


def write_manifest(staged: Path, folder: Path) -> None:
    """Record the files in `staged`, which is about to be committed as `folder`."""
    manifest = {
        "version": MANIFEST_VERSION,
        "name": folder.name,
        "sequence": 1 + max((info.sequence for info in _newest_first(folder.parent)), default=0),
        "files": {path.name: path.stat().st_size for path in sorted(staged.iterdir())},
    }
    (staged / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def prune(parent: Path, keep: int) -> None:
    """Delete all but the last `keep` checkpoints, sparing whatever a user has copied, renamed or added."""
    originals = [info for info in _newest_first(parent) if info.is_original and info.is_complete]
    for _, _, folder, files in originals[keep:]:
        present = set(os.listdir(folder))
        if present <= {MANIFEST, *files}:
            delete_folder(folder)
        else:
            for name in [*sorted(present & files.keys()), MANIFEST]:  # .metadata first: nothing loads without it
                (folder / name).unlink()


def _newest_first(parent: Path) -> list[CheckpointInfo]:
    try:
        folders = [path for path in parent.iterdir() if not is_temporary(path)]
    except FileNotFoundError:
        return []
    return sorted(filter(None, map(_read_manifest, folders)), reverse=True)


def _read_manifest(folder: Path) -> CheckpointInfo | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        name, sequence, version = manifest["name"], int(manifest["sequence"]), manifest["version"]
        if version == MANIFEST_VERSION:
            is_original = name == folder.name and not folder.is_symlink()
            return CheckpointInfo(sequence, is_original, folder, {**manifest["files"]})
    except (FileNotFoundError, NotADirectoryError, PermissionError, KeyError, TypeError, ValueError):
        return None
    raise version_error(folder, version, MANIFEST_VERSION)  # skipping it would silently resume from an older one
