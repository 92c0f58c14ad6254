"""`export`, which writes a quantized model in a serving engine's format."""

import os
from pathlib import Path

import torch
from torch import nn

from ..io.atomic import write_folder
from ..io.safetensors_writer import MAX_PART_SIZE, size_of, write_tensors
from ..models.hf.model import is_pretrained
from ..models.module_view import unwrap
from .compressed_tensors import schema as compressed_tensors
from .encoder import Encoder


def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    format: str = compressed_tensors.FORMAT,
    dtype: torch.dtype | None = None,
    *,
    overwrite: bool = False,
    max_part_size: int = MAX_PART_SIZE,
) -> None:
    """Export a quantized model for a serving engine, atomically. The model is not changed.

    Smoothing is folded into the layers before. A weight that engines cannot run as it is, such as one whose smoothing
    has nowhere to go, is written in the nearest form that they can, with a warning. Anything else that the format
    cannot represent raises an error before a file is written.

    Args:
        model: A quantized transformers causal language model, with or without vision. Ascend takes fewer families.
        folder: The folder to create.
        format: `"compressed-tensors"` for transformers and vLLM, or `"ascend"` for vllm-ascend.
        dtype: The dtype that the engine will serve in. Defaults to the model's, but to bf16 for fp32 on Ascend.
        overwrite: Whether to replace a folder that is not empty, with all that is in it.
        max_part_size: The most bytes in one file, unless a single tensor is larger.
    """
    model = unwrap(model) if isinstance(model, nn.Module) else model
    if not is_pretrained(model):
        raise TypeError(
            f"export needs a transformers model, not a {type(model).__name__}. Merge any adapters into it, "
            "or use qtensor.save."
        )
    encoder = Encoder(model, format, dtype)
    tensors, labels, notes = encoder.encode(model.state_dict())
    if not any(tensor.dtype == torch.int8 for tensor in tensors.values()):
        raise ValueError("The model has no int8 layers to export. Call qtensor.quantize_ first.")

    def write(staged: Path) -> None:
        write_tensors(staged, encoder.stem, tensors, max_part_size)
        encoder.finish(staged, labels, notes)

    write_folder(Path(folder), write, overwrite=overwrite, size=size_of(tensors))
