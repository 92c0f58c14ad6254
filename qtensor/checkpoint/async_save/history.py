"""Finding the latest intact checkpoint in a folder, and pruning older ones. Ranks can share the verification."""

import heapq
import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from ...distributed.ranks import on_every_rank
from ...io.atomic import check_local, delete_folder, is_temporary
from ...io.checksums import LaterVersionError
from ...io.dcp_reader import METADATA, MODEL_FILES, DcpFolder
from ..shared_tensors import verify_shared
from .locks import wait_for_commits
from .manifest import MANIFEST, list_checkpoints, read_manifest

PIN = "pinned"  # a file of this name protects the checkpoint that it is in from `keep`
EARLIER = ".earlier_run"  # an empty file, by which a Trainer marks the checkpoints of an earlier run in its folder
SNAPSHOT = "snapshot"  # the checkpoint inside one of Trainer's folders

_MODEL_WEIGHTS = "model*.safetensors", "adapter_model.*", "qtensor_state.json"
_NUMBER = re.compile(r"\d+")

T = TypeVar("T")


def latest_checkpoint(
    parent_folder: str | os.PathLike[str], *, verify: bool = True, group: dist.ProcessGroup | None = None
) -> Path | None:
    """Find the most recent intact checkpoint that `AsyncCheckpointer` or stock DCP wrote into a folder.

    Ours are ordered by the sequence number in their manifests, not by name or time. Stock ones are ordered by the
    numbers in their names if the names differ in nothing else, and otherwise by time. A damaged one is passed over with
    a warning.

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
    return _first_intact(parent, _from_rank_0(lambda: _candidates(parent), group), group, verify)


def checkpoint_to_resume(folder: str | os.PathLike[str], group: dist.ProcessGroup | None) -> Path | None:
    """Verify `folder` if it is a checkpoint, or else find its latest. None means that the run has not saved yet."""
    check_local(folder)
    path = Path(folder)
    if _from_rank_0(lambda: is_checkpoint(path), group):
        if damage := find_damage(path, group, whole=True):
            raise ValueError(f"Cannot resume from {path}: {damage}")
        return path
    candidates = _from_rank_0(lambda: _candidates(path) or _refuse_other_contents(path), group)
    found = _first_intact(path, candidates, group, verify=True)
    if candidates and not found:
        raise ValueError(f"No checkpoint in {path} is intact. To start from the beginning, move them away.")
    return found


def is_checkpoint(folder: Path) -> bool:
    """Whether a folder has any of a checkpoint's files. It may be damaged or unfinished."""
    return os.path.exists(folder / MANIFEST) or os.path.exists(folder / METADATA) or any(folder.glob("*.distcp"))


def prune(parent: Path, keep: int, run: Sequence[str], group: dist.ProcessGroup | None = None) -> None:
    """Delete a run's checkpoints before its last `keep` intact ones, but none that is pinned, copied or renamed."""

    def candidates() -> list[str]:
        own = [info.folder for info in list_checkpoints(parent)[0] if info.is_original and info.belongs_to(run)]
        return [folder.name for folder in own if not (folder / PIN).exists()]

    names = _from_rank_0(candidates, group)
    while 0 < keep < len(names):
        folder = parent / names.pop(0)
        if damage := find_damage(folder, group, cached=True):
            warnings.warn(f"The damaged checkpoint {folder} does not count towards keep: {damage}", stacklevel=2)
        else:
            keep -= 1
    if not keep:
        _from_rank_0(lambda: _delete([parent / name for name in names]), group)


def find_damage(
    folder: Path,
    group: dist.ProcessGroup | None = None,
    *,
    contents: bool = True,
    cached: bool = False,
    whole: bool = False,
) -> str | None:
    """Say what is wrong with a checkpoint, if anything is.

    Args:
        folder: The checkpoint.
        group: The ranks that share the reading.
        contents: If False, check only the sizes of its files.
        cached: Whether to read a file only once while it is not modified.
        whole: Whether to also check the tensors that it keeps in a model's files around it.
    """

    def check_share() -> str | None:
        share = slice(None) if group is None else slice(group.rank(), None, group.size())
        try:
            if not (folder / MANIFEST).exists():
                DcpFolder(folder).verify(share if contents else slice(0))
            elif contents:
                read_manifest(folder).check_contents(share, cached=cached)
            else:
                read_manifest(folder).check_sizes()
            if whole and (folder.parent / MODEL_FILES).exists():
                verify_shared(folder, share)
        except LaterVersionError:  # passing over it would resume from an older one
            raise
        except (OSError, ValueError) as error:
            return str(error)
        return None

    return next(filter(None, _gather(check_share, group)), None)


def _first_intact(parent: Path, names: Sequence[str], group: dist.ProcessGroup | None, verify: bool) -> Path | None:
    for name in names:
        damage = find_damage(parent / name, group, contents=verify, whole=verify)
        if not damage:
            return parent / name
        warnings.warn(f"Passing over the damaged checkpoint {parent / name}: {damage}", stacklevel=3)
    return None


def _candidates(parent: Path) -> list[str]:
    """List a folder's checkpoints from newest to oldest, after those whose manifests are too damaged to tell."""
    if not parent.exists():
        return []
    wait_for_commits(parent)
    checkpoints, damaged = list_checkpoints(parent)
    ours = [info.folder for info in checkpoints]
    folders = [folder for folder in parent.iterdir() if not is_temporary(folder) and folder.name not in damaged]
    stock = [folder for folder in folders if folder not in ours and os.path.exists(folder / METADATA)]
    if stock:
        age = _age_among([*ours, *stock])
        ours = list(heapq.merge(ours, sorted(stock, key=age, reverse=True), key=age, reverse=True))
    if ours or damaged:
        return [*damaged, *(folder.name for folder in ours)]
    trainers = [folder for folder in folders if os.path.exists(folder / "trainer_state.json")]
    trainers.sort(key=lambda folder: (not (folder / EARLIER).exists(), _numbers(folder)), reverse=True)
    return [f"{folder.name}/{SNAPSHOT}" for folder in trainers]


def _age_among(folders: Sequence[Path]) -> Callable[[Path], tuple[int, ...]]:
    """Return a key that is larger for later checkpoints. Names survive a copy to another machine, and times do not."""
    if len({_NUMBER.sub("0", folder.name) for folder in folders}) == 1:
        return _numbers
    return lambda folder: (max(path.stat().st_mtime_ns for path in _markers(folder)), *_numbers(folder))


def _markers(folder: Path) -> list[Path]:
    return [folder / name for name in (METADATA, MANIFEST) if (folder / name).exists()]


def _numbers(folder: Path) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(folder.name)))


def _refuse_other_contents(parent: Path) -> list[str]:
    """Raise if a folder without checkpoints has what its user may take for one, so that no run starts over unawares."""
    nested = sorted(parent.glob(f"[!.]*/[!.]*/{METADATA}"))
    if nested:
        raise ValueError(f"{parent} holds no checkpoint itself, but {nested[0].parent.parent} does. Name that folder.")
    if any(parent.glob(f"*/__0{METADATA}")):
        raise ValueError(f"{parent} was saved with use_collectives=False, which is not read. Use dcp.load.")
    if any(any(parent.glob(pattern)) for pattern in _MODEL_WEIGHTS):
        raise ValueError(f"{parent} is a model's folder, not a training checkpoint. Open it with from_pretrained.")
    return []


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
