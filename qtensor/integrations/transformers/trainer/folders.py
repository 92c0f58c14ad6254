"""What Trainer's `checkpoint-N` folders hold, and which of them can be resumed from."""

import json
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch.distributed as dist
from transformers.trainer import SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from ....checkpoint.async_save.history import find_damage
from ....checkpoint.async_save.manifest import MANIFEST, list_checkpoints
from ....distributed.ranks import on_every_rank
from ....io import checksums
from ....io.folders import parsing

SNAPSHOT = "snapshot"  # the subfolder that AsyncCheckpointer writes
RECORD = "qtensor_trainer.json"
RECORD_VERSION = 1

_NAME = re.compile(r"checkpoint-(\d+)")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_WEIGHTS_OR_ADAPTER = (*_WEIGHTS, "adapter_model.safetensors", "adapter_model.bin")
_ANY_WEIGHTS = (*_WEIGHTS_OR_ADAPTER, "*/adapter_model.*", "pytorch_model_fsdp*")
_OPTIMIZER = ("optimizer.pt", "optimizer.bin", "optimizer_0")

T = TypeVar("T")


def on_all_ranks(function: Callable[[], T]) -> list[T]:
    return on_every_rank(function, None, "Checkpointing")


def write_record(folder: Path) -> None:
    """List what a save has written beside the snapshot, to tell it from what is added or lost later."""
    record = {
        "version": RECORD_VERSION,
        "files": sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()),
        "trainer_state": checksums.file_checksum(folder / TRAINER_STATE_NAME),
    }
    checksums.write_manifest(folder / RECORD, record)


class SnapshotParts(NamedTuple):
    """For each part of a checkpoint, the snapshot to read it from. None where Trainer's own files hold it."""

    weights: Path | None = None
    optimizer: Path | None = None


def snapshot_parts(folder: str | Path) -> SnapshotParts:
    """Files that a subclass wrote during the save win. Weights that a callback added may be from a later step."""
    folder = Path(folder)
    files = _current_files(folder)
    if files is None:
        return SnapshotParts()
    return SnapshotParts(
        weights=folder / SNAPSHOT if files.isdisjoint(_WEIGHTS_OR_ADAPTER) else None,
        optimizer=None if _matches(folder, _OPTIMIZER) else folder / SNAPSHOT,
    )


def _has_snapshot(folder: Path) -> bool:
    return (folder / RECORD).exists() or (folder / SNAPSHOT / MANIFEST).exists()


def _current_files(folder: Path) -> set[str] | None:
    """The files that were saved with the snapshot. None if there is none, or an ordinary save has superseded it."""
    if not _has_snapshot(folder):
        return None
    record = checksums.read_manifest(folder, RECORD, RECORD_VERSION)
    with parsing(folder / RECORD):
        files = set(record["files"])
        state = record["trainer_state"]
    # Trainer writes into a folder that exists. With save_only_model, it adds no optimizer file.
    is_superseded = _matches(folder, _OPTIMIZER) - files or (
        _matches(folder, _ANY_WEIGHTS) - files and checksums.file_checksum(folder / TRAINER_STATE_NAME) != state
    )
    return None if is_superseded else files


def _matches(folder: Path, patterns: Iterable[str]) -> set[str]:
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix() for path in found}


def last_complete(output_dir: Path) -> str:
    """Find the intact checkpoint of the highest step. This is a collective."""

    def names() -> list[str]:
        matches = (_NAME.fullmatch(path.name) for path in output_dir.glob("checkpoint-*") if path.is_dir())
        return [match[0] for match in sorted(filter(None, matches), key=lambda match: -int(match[1]))]

    for name in on_all_ranks(names)[0]:
        damage = _damage(output_dir / name)
        if not damage:
            return str(output_dir / name)
        warnings.warn(f"Passing over the damaged checkpoint {output_dir / name}: {damage}", stacklevel=2)
    raise ValueError(f"No valid checkpoint found in output directory ({output_dir})")  # Trainer's words


def verify(folder: Path) -> None:
    """Raise if a folder with a snapshot is damaged. This is a collective."""
    damage = _damage(folder) if on_all_ranks(lambda: _has_snapshot(folder))[0] else None
    if damage:
        raise ValueError(f"The checkpoint {folder} is damaged: {damage} Use an earlier one.")


def _damage(folder: Path) -> str | None:
    if damage := on_all_ranks(lambda: _missing_files(folder))[0]:
        return damage
    if not on_all_ranks(lambda: any(snapshot_parts(folder)))[0]:
        return None
    on_all_ranks(lambda: len(list_checkpoints(folder)))  # raises for a later version, which would look damaged
    return find_damage(folder / SNAPSHOT, dist.group.WORLD if dist.is_initialized() else None)


def _missing_files(folder: Path) -> str | None:
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())  # Trainer writes this last
    except (OSError, ValueError):
        return f"its {TRAINER_STATE_NAME} is missing or cut short."
    try:
        files = _current_files(folder)
    except checksums.LaterVersionError:  # passing over it would resume from an older one
        raise
    except (OSError, ValueError) as error:
        return str(error)
    if files is not None:  # Trainer would go on without these, and so differ from the saved run
        needed = (name for name in sorted(files) if name.startswith((SCHEDULER_NAME, SCALER_NAME, "rng_state")))
        return next((f"it has no {name}." for name in needed if not (folder / name).exists()), None)
    has_weights = any(path.suffix == ".safetensors" or "model" in path.name for path in folder.rglob("*"))
    return None if has_weights else "it has no weights."
