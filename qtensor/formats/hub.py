"""Finding a model that is named by a folder, or by a repository on the Hugging Face hub."""

import glob
import importlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..io.atomic import displaced_folder
from ..io.folders import CONFIG, MODEL_INDEX, file_in, read_json
from ..io.safetensors_reader import INDEX_SUFFIX, read_weight_map
from .pretrained.schema import DIFFUSERS_STEM, GUARD_KEY, is_diffusers_config
from .side_files import OTHER_FILES, OTHER_FOLDERS, module_folders

DOWNLOAD_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")

_WEIGHTS = ("model*.safetensors", "quant_model*.safetensors", "qtensor_*.safetensors")
_SIDE_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "LICENSE*")


def locate(
    name: str | os.PathLike[str], *, whole: bool = True, with_code: bool = False, subfolder: str = "", **options: Any
) -> Path:
    """Return a model's folder. If `name` is a repository, it is downloaded first.

    Args:
        name: A folder or a repository.
        whole: Whether to fetch all that a command carries over, or only the weights, configs and tokenizer.
        with_code: Whether to add the Python files to those.
        subfolder: Where the model is in the folder or repository.
        options: Those of `snapshot_download`.
    """
    path = _local_path(name)
    if path is not None:
        return path / subfolder
    prefix = f"{subfolder.rstrip('/')}/" if subfolder else ""

    def download(allowed: Iterable[str], ignored: Iterable[str]) -> Path:
        allowed, ignored = [prefix + each for each in allowed], [prefix + each for each in ignored]
        return _download(name, allowed, ignored, options) / subfolder

    if whole:
        folder = download(["*"], [".*", *OTHER_FILES, *(f"{each}/*" for each in OTHER_FOLDERS)])
    else:
        folder = download([*_WEIGHTS, *_SIDE_FILES, *(["*.py"] if with_code else [])], ["*/*"])
    missing = [glob.escape(file) for file in _named_weights(folder) if not (folder / file).exists()]
    modules = [f"{module}/*" for module in module_folders(folder)] if whole else []
    if missing or modules:
        download(missing + modules, [])
    return folder


def locate_diffusers(name: str) -> Path | None:
    """Return the folder of a diffusers model or pipeline, or None for anything else, of which no weight is fetched."""
    local = _local_path(name)
    folder = local or _download(name, [MODEL_INDEX, CONFIG], [], {})
    if (folder / MODEL_INDEX).is_file():
        # Repositories also hold the weights in other variants, and as single files.
        return local or Path(importlib.import_module("diffusers").DiffusionPipeline.download(name))
    if local and pipeline_index(local):
        return local
    if not (folder / CONFIG).is_file() or not is_diffusers_config(read_json(folder, CONFIG)):
        return None
    return local or _download(name, [CONFIG, f"{DIFFUSERS_STEM}*safetensors*", "LICENSE*"], [], {})


def pipeline_index(folder: Path) -> dict[str, Any]:
    """The file that lists a pipeline's parts, or nothing. A modular pipeline may have either file, or both."""
    names = [name for name in (f"modular_{MODEL_INDEX}", MODEL_INDEX) if (folder / name).exists()]
    return {key: value for name in names for key, value in read_json(folder, name).items()}


def pipeline_models(folder: Path) -> dict[str, Any]:
    """The library and class of each model in a pipeline's subfolders. An early pipeline is its one model's folder."""
    models = {name: entry for name, entry in pipeline_index(folder).items() if (folder / name / CONFIG).exists()}
    for name in models:
        file_in(folder, f"{name}/{CONFIG}")  # which refuses a name or link that leads out of the folder
    return models


def _local_path(name: str | os.PathLike[str]) -> Path | None:
    path = Path(name) if Path(name).exists() else Path(os.path.expanduser(name))
    is_path = not isinstance(name, str) or path.is_absolute() or name.startswith(".") or len(path.parts) > 2
    return path if is_path or path.exists() or displaced_folder(path.resolve()) else None


def _named_weights(folder: Path) -> list[str]:
    """The files that an index lists, or that the config names."""
    names = {name for index in folder.glob(f"*{INDEX_SUFFIX}") for name in read_weight_map(index).values()}
    if (folder / CONFIG).exists():
        names.add(str(read_json(folder, CONFIG).get(GUARD_KEY)))
    return sorted(name for name in names if name.endswith(".safetensors"))


def _download(name: object, allowed: list[str], ignored: list[str], options: dict[str, Any]) -> Path:
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(str(name), allow_patterns=allowed, ignore_patterns=ignored, **options))
    except Exception as error:  # its HTTP client's errors are not wrapped
        raise FileNotFoundError(
            f"{name} is not a folder, and cannot be fetched from the Hugging Face hub ({type(error).__name__}). "
            "Check the name, the connection, and your access to the model."
        ) from error
