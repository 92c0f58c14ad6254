"""Paths and JSON in a checkpoint folder, which is treated as untrusted input."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .atomic import displaced_folder, has_content

CONFIG = "config.json"
MODEL_INDEX = "model_index.json"  # lists the parts of a diffusers pipeline
DAMAGE_HINT = "Copy or write the checkpoint again."

_MAX_JSON_BYTES = 64 * 2**20
_MAX_JSON_DEPTH = 64


def existing_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder)
    displaced = displaced_folder(path.resolve())
    if displaced and not has_content(path):
        raise FileNotFoundError(
            f"A save was killed while it replaced {path}. The earlier folder is intact: move {displaced} back."
        )
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give the folder of a checkpoint on this machine.")
    if not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. Give the folder that holds the checkpoint.")
    return path


def file_in(folder: Path, name: str) -> Path:
    """Return the path of the regular file `name`, refusing a name or link that leads out of `folder`."""
    path, root = folder / name, folder.resolve()
    # Hugging Face's cache is <cache>/<repository>/snapshots/<revision>/, with links into blobs/ further up.
    repositories = [parent.parent for parent in root.parents if parent.name == "snapshots"]
    blobs = [home / "blobs" for repository in repositories for home in (repository, repository.parent)]
    is_plain = not Path(name).is_absolute() and ".." not in Path(name).parts and "\0" not in name
    if not is_plain or not any(Path(os.path.realpath(path)).is_relative_to(home) for home in (root, *blobs)):
        raise ValueError(f"{name!r} points out of {folder}, so it is not followed. Put the file itself in the folder.")
    if not path.is_file():
        raise FileNotFoundError(f"{path} is {'not a regular file' if path.exists() else 'missing'}. {DAMAGE_HINT}")
    return path


def read_json(folder: Path, name: str) -> dict[str, Any]:
    """Read a JSON object."""
    content = read_json_value(folder, name)
    if not isinstance(content, dict):
        raise ValueError(f"{folder / name} does not hold a JSON object. {DAMAGE_HINT}")
    return content


def read_json_value(folder: Path, name: str) -> Any:
    """Read JSON of bounded size and depth."""
    path = file_in(folder, name)
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is over the limit of {_MAX_JSON_BYTES >> 20} MiB for JSON. {DAMAGE_HINT}")
    too_deep = ValueError(f"{path} is nested over the limit of {_MAX_JSON_DEPTH} levels. {DAMAGE_HINT}")
    try:
        content = json.loads(path.read_bytes())
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path} is cut short, or is not JSON ({error}). {DAMAGE_HINT}") from None
    level = [content] if isinstance(content, dict | list) else []
    for _ in range(_MAX_JSON_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turn the errors that a missing or mistyped field causes into a `ValueError` that names the file."""
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error}). {DAMAGE_HINT}") from error
