"""Finding a model that is named by a folder, or by a repository on the Hugging Face hub."""

import os
from pathlib import Path
from typing import Any

from ..io.atomic import displaced_folder

DOWNLOAD_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")

_DOWNLOADED = [f"{stem}*.safetensors" for stem in ("model", "quant_model", "qtensor_state")]
_DOWNLOADED += ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "LICENSE*"]


def locate(name: str | os.PathLike[str], *, with_code: bool = False, subfolder: str = "", **options: Any) -> Path:
    """Return a model's folder. If `name` is a repository, its weights, configs and tokenizer are downloaded first."""
    path = Path(name) if Path(name).exists() else Path(os.path.expanduser(name))
    is_path = not isinstance(name, str) or path.is_absolute() or name.startswith(".") or len(path.parts) > 2
    if is_path or path.exists() or displaced_folder(path.resolve()):
        return path / subfolder
    prefix = f"{subfolder.rstrip('/')}/" if subfolder else ""
    try:
        from huggingface_hub import snapshot_download

        allowed, ignored = [prefix + pattern for pattern in _DOWNLOADED + ["*.py"] * with_code], [f"{prefix}*/*"]
        return Path(snapshot_download(str(name), allow_patterns=allowed, ignore_patterns=ignored, **options), subfolder)
    except Exception as error:  # its HTTP client's errors are not wrapped
        raise FileNotFoundError(
            f"{name} is not a folder, and cannot be fetched from the Hugging Face hub ({type(error).__name__}). "
            "Check the name, the connection, and your access to the model."
        ) from error
