"""Finding the latest intact checkpoint in a folder, and pruning older ones. Ranks can share the verification."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from ...distributed.ranks import on_every_rank
from ...io.atomic import check_local, delete_folder
from .manifest import MANIFEST, list_checkpoints, read_manifest

T = TypeVar("T")


def latest_checkpoint(
    parent_folder: str | os.PathLike[str], *, verify: bool = True, group: dist.ProcessGroup | None = None
) -> Path | None:
    """Find the most recent intact checkpoint that `AsyncCheckpointer` wrote into a folder.

    Checkpoints are ordered by the sequence number in their manifests, not by name or time. A damaged one is passed
    over with a warning.

    Args:
        parent_folder: The local folder that holds the checkpoint folders. It need not exist.
        verify: Whether to read the checkpoint and compare its checksums. If False, only the manifest and the files'
            sizes are checked.
        group: A process group, such as `torch.distributed.group.WORLD`, all of whose ranks make this call. Each
            reads a share of the checkpoint, and all get the same answer. By default this process reads all of it.

    Returns:
        The checkpoint's folder, or None if there is none.

    Raises:
        ValueError: If `parent_folder` is a URL, or holds a checkpoint of a later format version.
    """
    check_local(parent_folder)
    parent = Path(parent_folder)

    def candidates() -> list[tuple[str, str | None]]:
        checkpoints, damaged = list_checkpoints(parent)
        return [*damaged.items(), *((info.folder.name, None) for info in checkpoints)]

    for name, known_damage in _from_rank_0(candidates, group):
        damage = known_damage or find_damage(parent / name, group, contents=verify)
        if not damage:
            return parent / name
        warnings.warn(f"Passing over the damaged checkpoint {parent / name}: {damage}", stacklevel=2)
    return None


def prune(parent: Path, keep: int, group: dist.ProcessGroup | None = None) -> None:
    """Delete what is older than the last `keep` intact checkpoints, except what a user has copied, renamed or added."""
    names = _from_rank_0(lambda: [info.folder.name for info in list_checkpoints(parent)[0] if info.is_original], group)
    while 0 < keep < len(names):
        folder = parent / names.pop(0)
        if damage := find_damage(folder, group, cached=True):
            warnings.warn(f"The damaged checkpoint {folder} does not count towards keep: {damage}", stacklevel=2)
        else:
            keep -= 1
    if not keep:
        _from_rank_0(lambda: _delete([parent / name for name in names]), group)


def find_damage(
    folder: Path, group: dist.ProcessGroup | None = None, *, contents: bool = True, cached: bool = False
) -> str | None:
    """Say what is wrong with a checkpoint, if anything is."""

    def check_share() -> str | None:
        share = slice(None) if group is None else slice(group.rank(), None, group.size())
        try:
            info = read_manifest(folder)
            if contents:
                info.check_contents(share, cached=cached)
            else:
                info.check_sizes()
        except (OSError, ValueError) as error:
            return str(error)
        return None

    return next(filter(None, _gather(check_share, group)), None)


def _delete(folders: list[Path]) -> None:
    for folder in folders:
        files = read_manifest(folder).files
        present = set(os.listdir(folder))
        if present <= {MANIFEST, *files}:
            delete_folder(folder)
        else:
            for name in [*sorted(present & files.keys()), MANIFEST]:  # .metadata first: nothing loads without it
                (folder / name).unlink()


def _from_rank_0(function: Callable[[], T], group: dist.ProcessGroup | None) -> Any:
    return _gather(lambda: function() if group is None or group.rank() == 0 else None, group)[0]


def _gather(function: Callable[[], T], group: dist.ProcessGroup | None) -> list[T]:
    return [function()] if group is None else on_every_rank(function, group, "Checking the checkpoints")
