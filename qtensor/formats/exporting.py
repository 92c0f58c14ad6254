"""`export`, which writes a quantized model in a serving engine's format."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..io.atomic import check_output_folder, write_folder
from ..io.full_disk import naming_full_disk
from ..io.safetensors_writer import MAX_PART_SIZE, size_of, write_tensors
from ..models.hf.loading import locate_tensor
from ..models.hf.model import is_pretrained
from ..models.module_view import unwrap
from ..models.offloading import on_disk, stored_value
from ..quantization.unrotating import describe_cost, is_rotated, rotated_layers, unrotated_scales
from .comfy import schema as comfy
from .comfy.writer import ComfyWriter
from .compressed_tensors import schema as compressed_tensors
from .encoder import Encoder
from .serving import log_commands
from .weights import check_materialized, check_scales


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

    No engine rotates, so rotated layers are quantized again, and smoothed on random tokens. A warning gives the cost.
    Smoothing is folded into the layers before. A weight that engines cannot run as it is, such as one whose smoothing
    has nowhere to go, is written in the nearest form that they can, with a warning. Anything else that the format
    cannot represent raises an error before a file is written. The command that serves the result in each engine goes
    to the logger `qtensor.serving`, which prints it by default.

    `"comfy"` differs: it is one file, of a diffusers model or any other, and it keeps ConvRot's rotation. A diffusers
    model that was quantized without smoothing is written exactly. Other weights are rounded again, with a warning.

    Args:
        model: A quantized transformers model, of any task. Ascend takes only some families of language models.
        folder: The folder to create, or for `"comfy"` the .safetensors file.
        format: `"compressed-tensors"` for transformers and vLLM, `"ascend"` for vllm-ascend, or `"comfy"` for
            ComfyUI and diffusers' `from_single_file`.
        dtype: The dtype that the engine will serve in. Defaults to the model's, but to bf16 for fp32 on Ascend.
        overwrite: Whether to replace a file, or a folder that is not empty, with all that is in it.
        max_part_size: The most bytes in one file, unless a single tensor is larger.
    """
    model = unwrap(model) if isinstance(model, nn.Module) else model
    if format == comfy.FORMAT:
        ComfyWriter(model, dtype).write(Path(folder), overwrite=overwrite)
        return
    if not is_pretrained(model):
        raise TypeError(
            f"export needs a transformers model, not a {type(model).__name__}. Merge any adapters into it, "
            "or use qtensor.save. For ComfyUI, pass format='comfy'."
        )
    encoder = Encoder(model, format, dtype)
    check_output_folder(Path(folder), overwrite=overwrite)
    tensors, labels, notes = encoder.encode_whole(_unrotated_state(model, Path(folder)))
    if not any(tensor.dtype == torch.int8 for tensor in tensors.values()):
        raise ValueError("The model has no int8 layers to export. Call qtensor.quantize_ first.")

    companions = encoder.inventory.companions

    def write(staged: Path) -> None:
        write_tensors(staged, encoder.stem, tensors, max_part_size)
        encoder.finish(staged, labels, notes)
        if companions:  # the model does not work without them, and nothing else would save them
            encoder.inventory.copy_files(staged)

    write_folder(Path(folder), write, overwrite=overwrite, size=size_of(tensors))
    if companions:
        warnings.warn(
            f"export copied {', '.join(companions)} and the other files of the model's source as they are there. "
            f"If you have changed any of those in memory, save them into {folder}.",
            stacklevel=2,
        )
    log_commands(Path(folder))


def _unrotated_state(model: nn.Module, folder: Path) -> dict[str, Tensor]:
    """The state dict, with each rotated layer quantized again. The new weights wait on the disk that `folder` is on."""
    state = {
        key: stored_value(*locate_tensor(model, key)) if tensor.is_meta else tensor  # Accelerate has offloaded it
        for key, tensor in model.state_dict().items()
    }
    rotated = {key for key, tensor in state.items() if is_rotated(tensor)}
    if not rotated:
        return state
    for key, tensor in state.items():  # before the model is run
        check_materialized(key, tensor)
        check_scales(key, tensor)
    layers = rotated_layers(model, rotated).layers
    scales, kl = unrotated_scales(model, layers)
    scratch = next(parent for parent in folder.resolve().parents if parent.exists())
    for layer in layers:
        weight: Any = scales[layer.name].quantize(layer.name, layer.values(), layer.transposed)
        with naming_full_disk(folder):
            state |= dict.fromkeys(layer.keys, on_disk(layer.name, weight, scratch))
    if layers:
        warnings.warn(describe_cost(len(layers), kl), stacklevel=3)
    return state
