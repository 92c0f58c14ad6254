"""Writing a file or a folder so that it appears whole or not at all."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/")  # Path drops the second slash, and one letter is a Windows drive


def check_local(path: str | os.PathLike[str]) -> None:
    """Or `s3://bucket/run` would quietly become a folder named `s3:`, which is lost with the machine."""
    if url := _URL.match(os.fspath(path)):
        raise ValueError(f"{path} is a URL, and qtensor does not reach {url[1]} storage. Use a local or mounted path.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a name beside `path` to write to, and renames that once it is on the disk."""
    check_local(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield aside
        sync(aside)
        aside.replace(path)
        sync(path.parent)
    finally:
        aside.unlink(missing_ok=True)


def check_output_folder(folder: Path, *, overwrite: bool, size: int = 0, inputs: Iterable[Path] = ()) -> None:
    """Raise what `replacing_folder` would, so that it can be heard before long work. `size` is the bytes needed."""
    check_local(folder)
    target = Path(os.path.realpath(folder))
    for source in inputs:
        if source.resolve().is_relative_to(target):
            raise ValueError(f"The output folder {folder} is, or holds, the input {source}. Choose another one.")
    if any(place.is_relative_to(target) for place in (Path.cwd(), Path.home())) or os.path.ismount(target):
        raise ValueError(
            f"{folder} cannot be replaced: it holds the working or home folder, or is a mount point. "
            "Name a new folder inside it."
        )
    if os.path.lexists(target) and not target.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Choose another name for the output.")
    if not overwrite and target.exists() and any(target.iterdir()):
        raise FileExistsError(
            f"{folder} exists and is not empty. Choose another folder, or replace all of it with --overwrite "
            "(overwrite=True in Python)."
        )
    parent = next(parent for parent in target.parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise PermissionError(f"{folder} cannot be made: {parent} is not a folder that you can write to.")
    if (free := shutil.disk_usage(parent).free) < size:
        raise OSError(
            f"{folder} needs {size / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free. "
            "Make room, or choose another disk."
        )


@contextlib.contextmanager
def replacing_folder(folder: Path, *, overwrite: bool, size: int = 0, inputs: Sequence[Path] = ()) -> Iterator[Path]:
    """Gives an empty folder to fill, and renames that to `folder` once all of it is on the disk."""
    check_output_folder(folder, overwrite=overwrite, inputs=inputs)
    target = folder.resolve()
    with _workplace(target) as (new, old):
        check_output_folder(folder, overwrite=overwrite, size=size)  # now that a killed run's files are gone
        new.mkdir()
        yield new
        for path in (*new.rglob("*"), new):
            sync(path)
        if overwrite and target.exists():
            target.rename(old)
        new.rename(target)
        sync(target.parent)


@contextlib.contextmanager
def _workplace(target: Path) -> Iterator[tuple[Path, Path]]:
    """Hidden names for the new folder and the one that it replaces. They are fixed, so a rerun finds what is left."""
    import filelock

    workplace = target.with_name(f".{target.name}.partial")
    new, old = workplace / "new", workplace / "old"

    def tidy() -> None:
        if new.exists() and old.exists() and not target.exists():  # stopped between the two renames
            old.rename(target)
        for leftover in (old, new):
            for weights in leftover.glob("*.safetensors"):  # first, so that a half-deleted folder never loads
                weights.unlink()
            shutil.rmtree(leftover, ignore_errors=True)

    if workplace.is_symlink():
        raise FileExistsError(f"{workplace} is a link, where {target.name} is to be built. Remove it.")
    workplace.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(workplace / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"Another process is writing {target}. Let it finish, or write elsewhere.") from None
    with lock:
        tidy()
        try:
            yield new, old
        finally:
            tidy()
            shutil.rmtree(workplace, ignore_errors=True)


def sync(path: Path) -> None:
    """Put a file's bytes, or a folder's names, on the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
