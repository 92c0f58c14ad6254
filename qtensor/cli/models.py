"""Finding and loading the float model that is to be quantized. No code from its folder is run."""

import os
from pathlib import Path
from typing import Any

import torch

from ..formats.hf_checkpoint import HFCheckpoint
from ..formats.loading import open_checkpoint
from ..formats.native import reader as native
from ..integrations.transformers import import_transformers
from ..io.folders import CONFIG, existing_folder

_DOWNLOADED = ["model*.safetensors", "*.json", "*.jinja", "*.model", "*.txt", "LICENSE*"]


def open_model(name: str) -> HFCheckpoint:
    folder = existing_folder(_locate(name))
    if (folder / native.MANIFEST).exists() or type(checkpoint := open_checkpoint(folder)) is not HFCheckpoint:
        raise ValueError(f"{name} is quantized already, or in qtensor's format. Give the original float model.")
    return checkpoint


def load_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Given no files, transformers builds one that gives no tokens, or in older releases only the unknown token.
        is_empty = len(tokenizer) <= len(tokenizer.all_special_ids)
        if is_empty or not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise ValueError("it has no vocabulary")
    except Exception as error:  # the tokenizers package raises plain Exception
        raise ValueError(f"The tokenizer in {folder} cannot be loaded: {error}. Save it beside the model.") from error
    return tokenizer


def load_model(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    transformers = import_transformers()
    try:
        model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation=None,  # or config.json could name a kernel to download
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    except (MemoryError, OSError):
        raise
    except Exception as error:  # each model checks its config in its own way
        raise ValueError(
            f"transformers {transformers.__version__} cannot load {folder} ({type(error).__name__}: {error}). "
            f"Check its {CONFIG}, or upgrade transformers."
        ) from error
    if missing := loading_info["missing_keys"]:  # transformers would go on with random weights
        raise ValueError(f"{folder} has no {min(missing)}. Give all the weights of a causal language model.")
    return model.to(device)


def _locate(name: str) -> Path:
    """Return the model's folder, downloading it first if `name` is a repository on the Hugging Face hub."""
    path = Path(os.path.expanduser(name))
    if path.exists() or path.is_absolute() or name.startswith(".") or len(path.parts) > 2:
        return path
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_DOWNLOADED, ignore_patterns=["*/*"]))
    except Exception as error:  # its HTTP client's errors are not wrapped
        raise FileNotFoundError(
            f"{name} is not a folder, and cannot be fetched from the Hugging Face hub ({type(error).__name__}). "
            "Check the name, the connection, and your access to the model."
        ) from error
