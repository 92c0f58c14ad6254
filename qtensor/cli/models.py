"""Finding and loading the float model that is to be quantized. No code from its folder is run."""

from pathlib import Path
from typing import Any

import torch

from ..formats.hf_checkpoint import HFCheckpoint
from ..formats.loading import open_checkpoint
from ..formats.native import reader as native
from ..integrations.hub import locate
from ..integrations.transformers import import_transformers
from ..io.folders import CONFIG, existing_folder


def open_model(name: str) -> HFCheckpoint:
    folder = existing_folder(locate(name))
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
