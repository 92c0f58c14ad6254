"""`load` and `from_pretrained`, for every format."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..io.folders import existing_folder
from ..io.gc_pause import gc_paused
from ..models.hf.loading import locate_tensor, planned_dtypes
from ..models.hf.model import empty_model, model_class
from ..tensors.int8.weight import Int8Weight
from . import hub
from .comfy.reader import ComfyReader
from .detection import open_model, open_reader
from .hf_checkpoint import SERVED_DTYPES, cast
from .load_state import load_state
from .native.reader import MANIFEST, NativeReader
from .reader import ATTENTION_SCALES, FolderReader
from .saving import checked_target


@gc_paused
def load(
    model: nn.Module | Optimizer, folder: str | os.PathLike[str], *, device: torch.device | str | None = None
) -> None:
    """Load a folder or a file into a model or an optimizer, in place. If this raises, the model is unchanged.

    The one exception is an interrupt that arrives as the call returns, when everything has been loaded. An
    optimizer that has begun to load finishes before the interrupt is raised.
    Layers that are int8 in the folder become int8, and every tensor takes the folder's dtype. With a file, the
    model keeps its dtypes.

    Args:
        model: A float, quantized or meta-device model, or an optimizer.
        folder: A folder from `save` or `save_pretrained`, or in the compressed-tensors or Ascend format, or one of
            ComfyUI's int8 .safetensors files. An optimizer needs a folder from `save`.
        device: The device for tensors that are on the meta device. Defaults to the CPU.
    """
    target = checked_target(model)
    if isinstance(target, nn.Module) and Path(folder).is_file():
        state = ComfyReader(Path(folder)).read(target)
        load_state(target, state, {}, Path(folder), None if device is None else torch.device(device))
        return
    path = existing_folder(folder)
    if isinstance(target, Optimizer) and (path / MANIFEST).exists():  # save_pretrained may have added a model
        _load(target, NativeReader(path), device)
    else:
        _load(target, open_reader(path), device)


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
        verify_config: If False, accept config files that were edited after the save. The weights are still verified.
        trust_remote_code: Whether to run the folder's code, if it defines the model.
        options: As in transformers' `from_pretrained`: `attn_implementation`, `experts_implementation`, attributes of
            the model's config, and `revision`, `subfolder`, `token`, `cache_dir`, `force_download`, `local_files_only`.

    Returns:
        The model, in eval mode.
    """
    requested = _requested_dtype(options.pop("torch_dtype", None) or dtype)
    download = {name: options.pop(name) for name in hub.DOWNLOAD_OPTIONS if name in options}
    path = existing_folder(hub.locate(folder, whole=False, with_code=trust_remote_code, **download))
    reader = open_model(path, verify_config=verify_config)
    kind = model_class(path, trust_remote_code=trust_remote_code)
    model = empty_model(path, requested or reader.dtype, kind=kind, **options)
    dtypes = planned_dtypes(model) if requested else {}
    state = reader.read(model)
    if not reader.is_own:
        _drop_extras(model, state, path)
    load_state(model, state, reader.buffers(), path, None if device is None else torch.device(device))
    for key, planned in dtypes.items():  # `model.to` would also round the rotary frequencies and the cache's scales
        tensor = getattr(*locate_tensor(model, key))
        if tensor.dtype != planned and tensor.is_floating_point():
            tensor.data = cast(key, tensor.data, planned) if type(tensor.data) is Tensor else tensor.data.to(planned)
    return model if device is None else model.to(device)  # the buffers that were computed rather than loaded


def _load(target: nn.Module | Optimizer, reader: FolderReader, device: torch.device | str | None) -> None:
    kind = "optimizer" if isinstance(target, Optimizer) else "model"
    if reader.kind != kind:
        raise ValueError(f"{reader.folder} holds a saved {reader.kind}, which cannot be loaded into this {kind}.")
    state = reader.read(target)
    if isinstance(target, nn.Module):
        load_state(target, state, reader.buffers(), reader.folder, None if device is None else torch.device(device))
        return
    try:
        target.load_state_dict(state)
    except KeyboardInterrupt:  # part of the old state is gone
        target.load_state_dict(state)
        raise


def _drop_extras(model: nn.Module, state: dict[str, Any], folder: Path) -> None:
    """Leave in the folder the float tensors that its own config has no place for, such as another task's head."""
    own = model.state_dict(keep_vars=True)
    unplaced = (name for name in state if name not in own and not name.endswith(ATTENTION_SCALES))
    extras = [name for name in unplaced if not isinstance(state[name], Int8Weight)]
    if extras:
        message = f"{type(model).__name__} has no place for {len(extras)} tensors in {folder}, such as {extras[0]}."
        warnings.warn(f"{message} They are not loaded.", stacklevel=1)
    for name in extras:
        del state[name]


def _requested_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    known = SERVED_DTYPES.get(str(dtype).removeprefix("torch."))
    if known is None:
        raise ValueError(f"dtype={dtype!r} is not supported. Use torch.float32, torch.bfloat16 or torch.float16.")
    return known
