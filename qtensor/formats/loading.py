"""`load` and `from_pretrained`, for every format."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..integrations.transformers import empty_model
from ..io.folders import CONFIG, existing_folder, read_json
from ..io.gc_pause import gc_paused
from ..models.module_view import unwrap
from .ascend.reader import AscendCheckpoint
from .ascend.schema import description_name
from .compressed_tensors.reader import CompressedTensorsCheckpoint
from .hf_checkpoint import HFCheckpoint
from .load_state import load_state
from .native import reader as native
from .vllm_shards import shard_folder


@gc_paused
def load(
    model: nn.Module | Optimizer, folder: str | os.PathLike[str], *, device: torch.device | str | None = None
) -> None:
    """Load a folder into a model or an optimizer, in place. If this raises, the model is unchanged.

    The one exception is an interrupt that arrives as the call returns, when everything has been loaded. An
    optimizer that has begun to load finishes before the interrupt is raised.
    Layers that are int8 in the folder become int8, and every tensor takes the folder's dtype.

    Args:
        model: A float, quantized or meta-device model, or an optimizer.
        folder: A folder in the qtensor, compressed-tensors or Ascend format. An optimizer needs one from `save`.
        device: The device for tensors that are on the meta device. Defaults to the CPU.
    """
    kind, path = native.kind_of(model), existing_folder(folder)
    if (path / native.MANIFEST).exists():
        saved_kind, state, buffers, *_ = native.read(path)
    else:
        checkpoint, saved_kind, buffers = open_checkpoint(path), "model", {}
        state = {} if isinstance(model, Optimizer) else checkpoint.state_dict(unwrap(model))
    if saved_kind != kind:
        raise ValueError(f"{path} holds a saved {saved_kind}, which cannot be loaded into this {kind}.")
    if isinstance(model, Optimizer):
        try:
            model.load_state_dict(state)
        except KeyboardInterrupt:  # part of the old state is gone
            model.load_state_dict(state)
            raise
    else:
        load_state(unwrap(model), state, buffers, path, None if device is None else torch.device(device))


@gc_paused
def from_pretrained(
    folder: str | os.PathLike[str], *, device: torch.device | str | None = None, verify_config: bool = True
) -> Any:
    """Build the transformers model that a folder describes, and load it without float copies of its int8 weights.

    Args:
        folder: A folder that `save`, `export` or another W8A8 tool wrote. No code in it is run.
        device: The device to load to. Defaults to the CPU.
        verify_config: If False, accept config files that were edited after `save`. The weights are still verified.

    Returns:
        The model, in eval mode.
    """
    path = existing_folder(folder)
    if (path / native.MANIFEST).exists() and not (path / CONFIG).exists():
        raise ValueError(
            f"{path} has no {CONFIG}, so it is not a transformers model. Build the model, and pass it to qtensor.load."
        )
    if verify_config and (path / native.MANIFEST).exists():
        native.verify_configs(path)
    model = empty_model(path, None if (path / native.MANIFEST).exists() else open_checkpoint(path).dtype)
    load(model, path, device=device)
    return model if device is None else model.to(device)  # the buffers that were computed rather than loaded


def open_checkpoint(folder: Path) -> HFCheckpoint:
    """Open an unsharded model in a Hugging Face format: float, compressed-tensors or Ascend."""
    if (folder / native.MANIFEST).exists():
        raise ValueError(f"{folder} is in qtensor's own format. Export it as compressed-tensors or ascend first.")
    if (folder / shard_folder.MANIFEST).exists() or any(folder.glob(shard_folder.part_name("*", "*"))):
        raise ValueError(
            f"{folder} holds per-rank shards, not a whole model. Use the checkpoint that they were made from, "
            "or read a rank of those that `qtensor shard` wrote with qtensor.load_shard."
        )
    if not (folder / CONFIG).exists():
        raise FileNotFoundError(
            f"{folder} is not a complete checkpoint: it has neither {CONFIG} nor {native.MANIFEST}. Check the path."
        )
    config = read_json(folder, CONFIG)
    if description_name(folder):
        return AscendCheckpoint(folder, config)
    if config.get("quantization_config") or config.get("compression_config"):
        return CompressedTensorsCheckpoint(folder, config)
    return HFCheckpoint(folder, config)
