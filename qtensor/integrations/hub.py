"""Finding a model's folder by its name on the Hugging Face hub."""

import os
from pathlib import Path

_DOWNLOADED = ["model*.safetensors", "*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "LICENSE*"]


def locate(name: str, *, with_code: bool = False) -> Path:
    """Return the model's folder, downloading it first if `name` is a repository on the Hugging Face hub."""
    path = Path(os.path.expanduser(name))
    if path.exists() or path.is_absolute() or name.startswith(".") or len(path.parts) > 2:
        return path
    from huggingface_hub import snapshot_download

    patterns = _DOWNLOADED + ["*.py"] * with_code
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # its HTTP client's errors are not wrapped
        raise FileNotFoundError(
            f"{name} is not a folder, and cannot be fetched from the Hugging Face hub ({type(error).__name__}). "
            "Check the name, the connection, and your access to the model."
        ) from error
