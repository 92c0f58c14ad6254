"""Separating this run's recorders from an earlier run's, without collectives."""

import hashlib
import os
import shutil
import uuid
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

_VERSION = 1  # of a run's folder. Recorders never join one of another version.

_liveness_locks: dict[Path, BaseFileLock] = {}  # held until this process ends, however it ends


def join_run(runs: Path, slot: str, setup: object, run_id: str | None) -> Path:
    """Return this run's folder. Call this under a lock that all recorders share.

    Without a `run_id`, a run is the ranks that are alive together. A new one begins when none of them is left, or
    when a second recorder joins for the same `slot`, which names a layer and a rank.
    """
    stem = f"v{_VERSION}-{hashlib.sha256(repr((setup, run_id)).encode()).hexdigest()[:16]}"
    if run_id is not None:
        (runs / stem).mkdir(exist_ok=True)
        return runs / stem
    run = next((folder for folder in runs.glob(f"{stem}-*") if (folder / "open").exists()), None)
    if run is not None and ((run / f"{slot}.joined").exists() or not any(map(_is_held, run.glob("*.alive")))):
        (run / "open").unlink()
        shutil.rmtree(run, ignore_errors=True)
        run = None
    if run is None:
        run = runs / f"{stem}-{uuid.uuid4().hex[:8]}"
        run.mkdir()
        (run / "open").touch()
    (run / f"{slot}.joined").touch()
    if run not in {path.parent for path in _own_locks()}:
        lock = run / f"{os.getpid()}-{slot}.alive"
        _liveness_locks[lock] = FileLock(lock, thread_local=False)
        _liveness_locks[lock].acquire()
    return run


def _own_locks() -> list[Path]:
    """The locks that this process took. After a fork, the table also lists the parent's."""
    return [path for path in _liveness_locks if path.name.startswith(f"{os.getpid()}-")]


def _is_held(lock: Path) -> bool:
    if lock in _own_locks():
        return True
    try:
        with FileLock(lock, timeout=0):
            return False
    except Timeout:
        return True
