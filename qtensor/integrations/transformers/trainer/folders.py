"""What Trainer's `checkpoint-N` folders hold, and which of them can be resumed from."""

import json
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch.distributed as dist
from transformers.trainer import OPTIMIZER_NAME_BIN, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from ....checkpoint.async_save.history import SNAPSHOT, find_damage
from ....checkpoint.async_save.manifest import MANIFEST
from ....checkpoint.async_save.model_files import MODEL_FILES_VERSION, header_checksum
from ....checkpoint.shared_tensors import verify_shared
from ....distributed.ranks import on_every_rank
from ....formats.pretrained.schema import STEM
from ....io import checksums
from ....io.dcp_reader import MODEL_FILES
from ....io.folders import parsing
from ....io.safetensors_reader import TensorFiles
from . import adapters
from .retention import is_earlier

RECORD = "qtensor_trainer.json"
RECORD_VERSION = 2
WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)

_NAME = re.compile(r"checkpoint-(\d+)")
_ANY_WEIGHTS = (*WEIGHTS, "*/adapter_model.*", "pytorch_model_fsdp*")
_OPTIMIZER = ("optimizer.pt", "optimizer.bin", "optimizer_0")
# A plain Trainer that finds no optimizer file goes on without the state. This one makes it stop.
_GUARD = b"The optimizer's state is in snapshot/. To resume, call qtensor.set_trainer_checkpointer(trainer).\n"

T = TypeVar("T")


class Parts(NamedTuple):
    """Which parts of a checkpoint are read from its snapshot. Trainer's own files hold the others."""

    weights: bool = False
    optimizer: bool = False


class _DamageError(Exception):
    """Says what is wrong with a checkpoint. All ranks raise it together."""


def on_all_ranks(function: Callable[[], T]) -> list[T]:
    return on_every_rank(function, None, "Checkpointing")


def write_record(folder: Path, parts: Parts) -> None:
    """List what a save has written beside the snapshot, to tell it from what is added or lost later."""
    if parts.optimizer and has_files(folder, _OPTIMIZER):  # a subclass has saved it
        parts = parts._replace(optimizer=False)
    if parts.optimizer:
        (folder / OPTIMIZER_NAME_BIN).write_bytes(_GUARD)
    record = {
        "version": RECORD_VERSION,
        "files": sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()),
        "trainer_state": checksums.file_checksum(folder / TRAINER_STATE_NAME),
        "snapshot": parts._asdict(),
    }
    checksums.write_manifest(folder / RECORD, record)


def has_files(folder: Path, patterns: Iterable[str]) -> bool:
    return bool(_matches(folder, patterns))


def lacks_optimizer(folder: Path) -> bool:
    """Whether the only optimizer file is our guard, as after a save of the model alone on top of a snapshot."""
    guard = folder / OPTIMIZER_NAME_BIN
    return _matches(folder, _OPTIMIZER) == {guard.name} and guard.stat().st_size == len(_GUARD)


def last_complete(output_dir: Path) -> tuple[Path, Parts]:
    """Find the intact checkpoint of the highest step, in the latest run if it has one. This is a collective."""

    def names() -> list[str]:
        matches = (_NAME.fullmatch(path.name) for path in output_dir.glob("checkpoint-*") if path.is_dir())
        steps = {match[0]: int(match[1]) for match in matches if match}
        return sorted(steps, key=lambda name: (is_earlier(output_dir / name), -steps[name]))

    for name in on_all_ranks(names)[0]:
        try:
            return output_dir / name, _examine(output_dir / name)
        except _DamageError as damage:
            warnings.warn(f"Passing over the damaged checkpoint {output_dir / name}: {damage}", stacklevel=2)
    raise ValueError(f"No valid checkpoint found in output directory ({output_dir})")  # Trainer's words


def verify(folder: Path) -> Parts:
    """Raise if a folder with a snapshot is damaged. This is a collective."""
    try:
        return _examine(folder) if on_all_ranks(lambda: _has_snapshot(folder))[0] else Parts()
    except _DamageError as damage:
        raise ValueError(f"The checkpoint {folder} is damaged: {damage} Use an earlier one.") from None


def _examine(folder: Path) -> Parts:
    parts = Parts(*_checked(lambda: tuple(_recorded_parts(folder))))
    if not any(parts):
        return parts
    if damage := find_damage(folder / SNAPSHOT, dist.group.WORLD if dist.is_initialized() else None):
        raise _DamageError(damage)
    share = slice(dist.get_rank(), None, dist.get_world_size()) if dist.is_initialized() else slice(None)
    try:
        _checked(lambda: verify_shared(folder / SNAPSHOT, share))
    except _DamageError:
        if not on_all_ranks(lambda: _has_new_weights(folder))[0]:
            raise
        return parts._replace(weights=False)  # a callback has saved the model again, and Trainer would read that
    return parts


def _checked(check: Callable[[], T]) -> T:
    """Run a check on all ranks, and return rank 0's result. If it fails on any, raise `_DamageError` on all."""

    def outcome() -> tuple[T | None, str | None]:
        try:
            return check(), None
        except checksums.LaterVersionError:  # passing over it would resume from an older one
            raise
        except (OSError, ValueError) as error:
            return None, str(error)

    results, errors = zip(*on_all_ranks(outcome), strict=True)
    if any(errors):
        raise _DamageError(next(filter(None, errors)))
    return results[0]


def _recorded_parts(folder: Path) -> Parts:
    """Check that no file is missing. No part is in the snapshot if an ordinary save has superseded it."""
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())  # Trainer writes this last
    except (OSError, ValueError):
        raise ValueError(f"its {TRAINER_STATE_NAME} is missing or cut short.") from None
    if not _has_snapshot(folder):
        if not any(path.suffix == ".safetensors" or "model" in path.name for path in folder.rglob("*")):
            raise ValueError("it has no weights.")
        return Parts()

    record = checksums.read_manifest(folder, RECORD, RECORD_VERSION)
    with parsing(folder / RECORD):
        files = set(record["files"])
        is_same_state = checksums.file_checksum(folder / TRAINER_STATE_NAME) == record["trainer_state"]
        if record["version"] == 1:
            parts = Parts(weights=files.isdisjoint(WEIGHTS), optimizer=files.isdisjoint(_OPTIMIZER))
        else:
            parts = Parts(**record["snapshot"])
    # Trainer writes into a folder that exists. With save_only_model, it adds no optimizer file.
    if _matches(folder, _OPTIMIZER) - files or (not is_same_state and _has_new_weights(folder, files)):
        return Parts()
    for name in sorted(files):  # Trainer would go on without these, and so differ from the saved run
        if name.startswith((SCHEDULER_NAME, SCALER_NAME, "rng_state")) and not (folder / name).exists():
            raise ValueError(f"it has no {name}.")
    return parts


def _has_new_weights(folder: Path, recorded: Iterable[str] = ()) -> bool:
    """Whether something other than the recorded save has put whole weight files into the folder."""
    if not (folder / MODEL_FILES).exists():
        return bool(recorded and _matches(folder, _ANY_WEIGHTS) - set(recorded))
    try:
        headers = checksums.read_manifest(folder, MODEL_FILES, MODEL_FILES_VERSION)["headers"]
        found = TensorFiles.find(folder, [STEM, adapters.STEM]).paths
        return any(header_checksum(path) not in headers for path in found)
    except (OSError, ValueError):
        return False


def _has_snapshot(folder: Path) -> bool:
    return (folder / RECORD).exists() or (folder / SNAPSHOT / MANIFEST).exists()


def _matches(folder: Path, patterns: Iterable[str]) -> set[str]:
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix() for path in found}
