"""What Trainer's `checkpoint-N` folders hold, and which of them can be resumed from."""

import json
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

from ...checkpoint.async_save.history import find_damage
from ...checkpoint.async_save.manifest import list_checkpoints
from ...distributed.ranks import on_every_rank

SNAPSHOT = "snapshot"  # the subfolder that AsyncCheckpointer writes

_NAME = re.compile(r"checkpoint-(\d+)")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_WEIGHTS_OR_ADAPTER = (*_WEIGHTS, "adapter_model.safetensors", "adapter_model.bin")
_OPTIMIZER = ("optimizer.pt", "optimizer.bin", "optimizer_0")

T = TypeVar("T")


def on_all_ranks(function: Callable[[], T]) -> list[T]:
    return on_every_rank(function, None, "Checkpointing")


def snapshot_of_optimizer(folder: Path) -> Path | None:
    """Trainer's own files win: it writes into a folder that exists, so a snapshot beside them may be an older run's."""
    is_ordinary = any((folder / name).exists() for name in _OPTIMIZER)
    return folder / SNAPSHOT if (folder / SNAPSHOT).is_dir() and not is_ordinary else None


def snapshot_of_weights(folder: Path) -> Path | None:
    is_ordinary = any((folder / name).exists() for name in _WEIGHTS_OR_ADAPTER)
    if not snapshot_of_optimizer(folder):  # beside a snapshot in use, an adapter in a subfolder is a callback's copy
        is_ordinary |= any(folder.glob("*/adapter_model.*")) or any(folder.glob("pytorch_model_fsdp*"))
    return folder / SNAPSHOT if (folder / SNAPSHOT).is_dir() and not is_ordinary else None


def last_complete(output_dir: Path) -> str:
    """Find the intact checkpoint of the highest step. This is a collective."""

    def names() -> list[str]:
        matches = (_NAME.fullmatch(path.name) for path in output_dir.glob("checkpoint-*") if path.is_dir())
        return [match[0] for match in sorted(filter(None, matches), key=lambda match: -int(match[1]))]

    for name in on_all_ranks(names)[0]:
        if not (damage := _damage(output_dir / name)):
            return str(output_dir / name)
        warnings.warn(f"Passing over the damaged checkpoint {output_dir / name}: {damage}", stacklevel=2)
    raise ValueError(f"No valid checkpoint found in output directory ({output_dir})")  # Trainer's words


def verify(folder: Path) -> None:
    """Raise if a folder with a snapshot is damaged. This is a collective."""
    if on_all_ranks(lambda: _reads_snapshot(folder))[0] and (damage := _damage(folder)):
        raise ValueError(f"The checkpoint {folder} is damaged: {damage} Use an earlier one.")


def _reads_snapshot(folder: Path) -> bool:
    return bool(snapshot_of_weights(folder) or snapshot_of_optimizer(folder))


def _damage(folder: Path) -> str | None:
    damage, has_snapshot = on_all_ranks(lambda: (_missing_files(folder), _reads_snapshot(folder)))[0]
    if damage or not has_snapshot:
        return damage
    on_all_ranks(lambda: len(list_checkpoints(folder)))  # raises for a later version, which would look damaged
    return find_damage(folder / SNAPSHOT, dist.group.WORLD if dist.is_initialized() else None)


def _missing_files(folder: Path) -> str | None:
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())  # Trainer writes this last
    except (OSError, ValueError):
        return f"its {TRAINER_STATE_NAME} is missing or cut short."
    if snapshot_of_optimizer(folder):
        missing = [name for name in (SCHEDULER_NAME, "rng_state*") if not any(folder.glob(name))]
        return f"it has no {missing[0]}." if missing else None
    has_weights = any(path.suffix == ".safetensors" or "model" in path.name for path in folder.rglob("*"))
    return None if has_weights else "it has no weights."
