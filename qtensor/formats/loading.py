"""`load` and `from_pretrained`, for every format."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..io.folders import CONFIG, existing_folder, read_json
from ..io.gc_pause import gc_paused
from ..models.hf.loading import locate_tensor, planned_dtype
from ..models.hf.model import empty_model, model_class, unsaved_tensors
from ..models.module_view import unwrap
from . import hub
from .ascend.reader import AscendCheckpoint
from .ascend.schema import description_name
from .compressed_tensors.reader import CompressedTensorsCheckpoint
from .hf_checkpoint import SERVED_DTYPES, HFCheckpoint, cast
from .load_state import load_state
from .native import reader as native
from .pretrained.reader import PackedCheckpoint, is_packed_folder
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
        folder: A folder from `save` or `save_pretrained`, or in the compressed-tensors or Ascend format. An optimizer
            needs one from `save`.
        device: The device for tensors that are on the meta device. Defaults to the CPU.
    """
    kind, path = native.kind_of(model), existing_folder(folder)
    if (path / native.MANIFEST).exists():
        saved_kind, state, buffers, *_ = native.read(path)
    elif is_packed_folder(path):
        saved_kind, state, buffers = "model", PackedCheckpoint.open(path).state_dict(), {}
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
        state = state if (path / native.MANIFEST).exists() else unsaved_tensors(unwrap(model)) | state
        load_state(unwrap(model), state, buffers, path, None if device is None else torch.device(device))


@gc_paused
def from_pretrained(
    folder: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    verify_config: bool = True,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Build the transformers model that a folder describes, and load it without float copies of its int8 weights.

    Args:
        folder: A folder that `save`, `export`, `save_pretrained` or another W8A8 tool wrote, or its name on the hub.
        device: The device to load to. Defaults to the CPU.
        dtype: The dtype to run in: fp32, bf16 or fp16. Defaults to the folder's.
        verify_config: If False, accept config files that were edited after `save`. The weights are still verified.
        trust_remote_code: Whether to run the folder's code, if it defines the model.
        options: As in transformers' `from_pretrained`: `attn_implementation`, `experts_implementation`, attributes of
            the model's config, and `revision`, `subfolder`, `token`, `cache_dir`, `force_download`, `local_files_only`.

    Returns:
        The model, in eval mode.
    """
    requested = _requested_dtype(options.pop("torch_dtype", None) or dtype)
    download = {name: options.pop(name) for name in hub.DOWNLOAD_OPTIONS if name in options}
    path = existing_folder(hub.locate(folder, with_code=trust_remote_code, **download))
    if (path / native.MANIFEST).exists() and not (path / CONFIG).exists():
        raise ValueError(
            f"{path} has no {CONFIG}, so it is not a transformers model. Build the model, and pass it to qtensor.load."
        )
    if verify_config and (path / native.MANIFEST).exists():
        native.verify_configs(path)
    stored = None if (path / native.MANIFEST).exists() or is_packed_folder(path) else open_checkpoint(path).dtype
    model = empty_model(
        path, requested or stored, kind=model_class(path, trust_remote_code=trust_remote_code), **options
    )
    dtypes = {key: planned_dtype(model, key) for key in model.state_dict()} if requested else {}
    load(model, path, device=device)
    for key, planned in dtypes.items():  # `model.to` would also round the rotary frequencies and the cache's scales
        if (tensor := getattr(*locate_tensor(model, key))).dtype != planned and tensor.is_floating_point():
            tensor.data = cast(key, tensor.data, planned) if type(tensor.data) is Tensor else tensor.data.to(planned)
    return model if device is None else model.to(device)  # the buffers that were computed rather than loaded


def open_checkpoint(folder: Path) -> HFCheckpoint:
    """Open an unsharded model in a Hugging Face format: float, compressed-tensors or Ascend."""
    if (folder / native.MANIFEST).exists() or is_packed_folder(folder):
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


def _requested_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    if (known := SERVED_DTYPES.get(str(dtype).removeprefix("torch."))) is None:
        raise ValueError(f"dtype={dtype!r} is not supported. Use torch.float32, torch.bfloat16 or torch.float16.")
    return known
