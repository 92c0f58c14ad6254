"""Which checkpoints of a folder a run may delete. It marks those of earlier runs, and keeps them all."""

import contextlib
import itertools
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from transformers import TrainingArguments
from transformers.trainer_utils import sort_checkpoints

from ....checkpoint.async_save.history import EARLIER


def is_earlier(checkpoint: Path) -> bool:
    return (checkpoint / EARLIER).exists()


def mark_earlier(run_dir: Path, resumed: Path | None) -> None:
    """Before a run's first save, mark what the folder holds, unless the run goes on from one of those checkpoints."""
    unmarked = _own(run_dir)
    if not unmarked or (resumed and resumed.resolve() in map(Path.resolve, unmarked)):
        return
    for checkpoint in unmarked:
        (checkpoint / EARLIER).touch()
    warnings.warn(
        f"{run_dir} has checkpoints of an earlier run, which save_total_limit does not count. They stay until you "
        "delete them. One whose name this run needs moves to a folder earlier-N.",
        stacklevel=2,
    )


def vacate(target: Path) -> None:
    """Move an earlier run's checkpoint out of the way."""
    if is_earlier(target):
        places = (target.parent / f"earlier-{number}" / target.name for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(exist_ok=True)
        target.rename(place)


def rotate(run_dir: Path, limit: int | None, best: str | None) -> None:
    """Do what transformers' `rotate_checkpoints` does, among this run's checkpoints."""
    if limit is None or limit <= 0:
        return
    own = _own(run_dir)
    protected = {*own[-1:], *([Path(best)] if best else [])}
    excess = max(0, len(own) - max(limit, len(protected)))
    for checkpoint in [each for each in own if each not in protected][:excess]:
        shutil.rmtree(checkpoint, ignore_errors=True)


def keep_only(best: Path, run_dir: Path) -> None:
    """Do what Trainer does at the end under `save_total_limit=1`, among this run's checkpoints."""
    for checkpoint in _own(run_dir):
        if not checkpoint.samefile(best):
            shutil.rmtree(checkpoint, ignore_errors=True)


@contextlib.contextmanager
def sparing_earlier(args: TrainingArguments, run_dir: Path) -> Iterator[None]:
    """Keep Trainer's own code from deleting checkpoints, if some are an earlier run's."""
    limit = args.save_total_limit
    try:
        if any(run_dir.glob(f"checkpoint-*/{EARLIER}")):
            args.save_total_limit = None
        yield
    finally:
        args.save_total_limit = limit


def _own(run_dir: Path) -> list[Path]:
    """List the checkpoints that are not marked, from oldest to newest."""
    checkpoints = map(Path, sort_checkpoints(str(run_dir), use_mtime=True))
    return [checkpoint for checkpoint in checkpoints if not is_earlier(checkpoint)]
