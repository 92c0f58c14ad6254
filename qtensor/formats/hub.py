"""Finding a model that is named by a folder, or by a repository on the Hugging Face hub."""

import os
from pathlib import Path
from typing import Any

from ..io.atomic import displaced_folder
from .side_files import module_folders

DOWNLOAD_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")

_WEIGHTS = ("model*.safetensors", "quant_model*.safetensors", "qtensor_*.safetensors")
_SIDE_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "LICENSE*")


def locate(name: str | os.PathLike[str], *, with_code: bool = False, subfolder: str = "", **options: Any) -> Path:
    """Return a model's folder. If `name` is a repository, its weights, configs and tokenizer are downloaded first."""
    path = Path(name) if Path(name).exists() else Path(os.path.expanduser(name))
    is_path = not isinstance(name, str) or path.is_absolute() or name.startswith(".") or len(path.parts) > 2
    if is_path or path.exists() or displaced_folder(path.resolve()):
        return path / subfolder
    prefix = f"{subfolder.rstrip('/')}/" if subfolder else ""
    patterns = [prefix + pattern for pattern in (*_WEIGHTS, *_SIDE_FILES, *(["*.py"] if with_code else []))]
    folder = _download(name, patterns, [f"{prefix}*/*"], options) / subfolder
    modules = [f"{prefix}{module}/*" for module in module_folders(folder)]
    if modules:
        _download(name, modules, [], options)
    return folder


def _download(name: object, allowed: list[str], ignored: list[str], options: dict[str, Any]) -> Path:
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(str(name), allow_patterns=allowed, ignore_patterns=ignored, **options))
    except Exception as error:  # its HTTP client's errors are not wrapped
        raise FileNotFoundError(
            f"{name} is not a folder, and cannot be fetched from the Hugging Face hub ({type(error).__name__}). "
            "Check the name, the connection, and your access to the model."
        ) from error
