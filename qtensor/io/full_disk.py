"""Errors that say that the disk is full, whichever library was writing."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROBE_BYTES = 2**20


@contextlib.contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Turn a failure to write `path`, or files beside or under it, into an `OSError` that names the disk if it is full.

    Enter it inside any block that deletes the partial files, since the disk is asked whether it has room.
    """
    try:
        yield
    except (ValueError, TypeError, LookupError):  # bad input, whatever the state of the disk
        raise
    except Exception as error:
        cause = _lack_of_room(error) or _failed_probe(path)
        if cause is None:
            raise
        place = Path(os.path.realpath(cause.filename or path))
        disk = next(filter(os.path.ismount, (place, *place.parents)))
        message = f"{os.strerror(cause.errno or 0)}: the disk at {disk} is too full for {path}."
        raise OSError(cause.errno, f"{message} Make room, or choose another disk.") from error


def _lack_of_room(error: BaseException | None) -> OSError | None:
    """The error that says so: this one, or one that was being handled when it was raised."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return error
        error = error.__context__
    return None


def _failed_probe(path: Path) -> OSError | None:
    """Try a small write. `torch.save` and safetensors write in native code, and their errors have no errno."""
    folder = next(filter(os.path.isdir, (path, *path.absolute().parents)))
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(_PROBE_BYTES))  # zeros would take no room on a disk that compresses
    except OSError as error:
        return _lack_of_room(error)
    return None
