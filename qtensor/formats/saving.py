"""`save`, which writes qtensor's own format."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..io.atomic import write_folder
from ..io.safetensors_writer import MAX_PART_SIZE
from ..models.diffusion import is_diffusers_model
from ..models.hf.model import has_adapters, is_pretrained
from ..models.module_view import unwrap
from ..quantization.selection import has_int8
from .native.writer import NativeWriter
from .pretrained.writer import PretrainedWriter


def save(
    model: nn.Module | Optimizer,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    max_part_size: int = MAX_PART_SIZE,
) -> None:
    """Save a model or an optimizer's state in qtensor's own format. The folder is written atomically.

    Once qtensor is imported, their own `from_pretrained` opens a transformers model, or an int8 diffusers model.

    Args:
        model: A model, quantized or not, or an optimizer.
        folder: The folder to create.
        overwrite: Whether to replace a folder that is not empty, with all that is in it.
        max_part_size: The most bytes in one file, unless a single tensor is larger.
    """
    model = checked_target(model)
    writer = PretrainedWriter(model) if _library_can_load(model) else NativeWriter(model)
    write_folder(
        Path(folder), lambda staged: writer.write(staged, max_part_size), overwrite=overwrite, size=writer.size
    )


def checked_target(model: object) -> nn.Module | Optimizer:
    """Return the first argument of `save` or `load`, without the wrappers of `torch.compile` and DDP."""
    if not isinstance(model, nn.Module | Optimizer):
        raise TypeError(f"Pass a model or an optimizer first, and then the folder: this is a {type(model).__name__}.")
    return unwrap(model) if isinstance(model, nn.Module) else model


def _library_can_load(model: Any) -> bool:
    """It builds no adapters from a config, and reads nothing but tensors."""
    is_int8_diffusion = is_diffusers_model(model) and has_int8(model)
    if not (is_pretrained(model) or is_int8_diffusion) or has_adapters(model):
        return False
    return all(isinstance(value, Tensor) for value in model.state_dict().values())
