"""Telling this run's recorders from an earlier run's, with no collective to ask."""

import hashlib
import os
import shutil
import uuid
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

_VERSION = 1  # of a run's folder. Recorders never join one of another version.

_signs_of_life: dict[Path, BaseFileLock] = {}  # held until this process ends, however it ends


def join_run(runs: Path, place: str, setup: object, run_id: str | None) -> Path:
    """The folder of this run. Call it under a lock that all recorders share.

    Without a `run_id`, a run is the ranks that are alive together. A new one begins when none of them is left, or
    when a second recorder comes for the same `place`.
    """
    stem = f"v{_VERSION}-{hashlib.sha256(repr((setup, run_id)).encode()).hexdigest()[:16]}"
    if run_id is not None:
        (runs / stem).mkdir(exist_ok=True)
        return runs / stem
    run = next((folder for folder in runs.glob(f"{stem}-*") if (folder / "open").exists()), None)
    if run is not None and ((run / f"{place}.joined").exists() or not any(map(_is_held, run.glob("*.alive")))):
        (run / "open").unlink()
        shutil.rmtree(run, ignore_errors=True)
        run = None
    if run is None:
        run = runs / f"{stem}-{uuid.uuid4().hex[:8]}"
        run.mkdir()
        (run / "open").touch()
    (run / f"{place}.joined").touch()
    if (sign := run / f"{os.getpid()}-{place}.alive").parent not in {path.parent for path in _own_signs()}:
        _signs_of_life[sign] = FileLock(sign, thread_local=False)
        _signs_of_life[sign].acquire()
    return run


def _own_signs() -> list[Path]:
    """A forked process inherits the record of its parent's."""
    return [path for path in _signs_of_life if path.name.startswith(f"{os.getpid()}-")]


def _is_held(sign: Path) -> bool:
    if sign in _own_signs():
        return True
    try:
        with FileLock(sign, timeout=0):
            return False
    except Timeout:
        return True
