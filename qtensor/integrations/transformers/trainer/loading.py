"""Loading a trainer's model and optimizer, from a snapshot or from an ordinary checkpoint."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ....checkpoint.resuming.restore import restore
from ....distributed.dtensor import shard_like, wrap_like
from ....formats.pretrained.reader import config_with_manifest
from ....formats.pretrained.schema import STEM
from ....io.dcp_reader import DcpFolder
from ....io.safetensors_reader import TensorFiles
from ....models.hf.conversions import from_checkpoint
from ....models.hf.model import is_pretrained
from ....optim.base import parameters_of
from .folders import has_files

_OUTSIDE = "outside_model"  # the prefix of the parameters that only the optimizer holds
_FROZEN_V1 = ("extra", "frozen")  # where version 1 keeps a PEFT model's frozen parameters


def with_outside_parameters(model: nn.Module, optimizer: Optimizer) -> nn.Module | list[nn.Module]:
    """Add a part that names what trains outside the model, such as the classifier of a sentence-transformers loss."""
    own = set(model.parameters())
    return _as_parts(model, [param for param in parameters_of(optimizer) if param not in own])


def load_weights(snapshot: Path, model: nn.Module) -> None:
    """Fill the model. What trains outside it is known only once the optimizer exists, and is dropped here."""
    entries = DcpFolder(snapshot).metadata.state_dict_metadata
    count = sum(name.startswith(f"model.{_OUTSIDE}.") for name in entries)
    outside = [entries[f"model.{_OUTSIDE}.{index}"] for index in range(count)]
    unused = [torch.empty(entry.size, dtype=entry.properties.dtype) for entry in outside]
    restore(snapshot, _as_parts(model, unused), overrides=_FROZEN_V1)


def load_optimizer(snapshot: Path, model: nn.Module, optimizer: Optimizer) -> None:
    parts = with_outside_parameters(model, optimizer)
    restore(snapshot, parts, [optimizer], weights=parts is not model)


def load_converted(folder: Path, model: Any) -> bool:
    """Load an ordinary checkpoint if `save_pretrained` renamed or split its tensors, which Trainer would skip."""
    is_float = has_files(folder, [f"{STEM}.safetensors*"]) and not config_with_manifest(folder)
    if not (is_float and is_pretrained(model)):
        return False
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # an evaluation leaves the gathered parameters in place
    files = TensorFiles.find(folder, [STEM])
    own = model.state_dict(keep_vars=True)
    groups = list(from_checkpoint(model, list(files.specs)))
    if all(keys == [conversion] for keys, conversion in groups):
        return False

    state: dict[str, Any] = {}
    for keys, conversion in groups:
        tensors = {key: files.view(key) for key in keys}
        state |= {conversion: tensors[keys[0]]} if isinstance(conversion, str) else conversion(tensors)
    for name, tensor in state.items():
        if name not in own or own[name].shape != tensor.shape:
            raise _mismatch(folder, f"the model has no {name} of shape {list(tensor.shape)}")
        if isinstance(own[name], DTensor):
            state[name] = wrap_like(shard_like(tensor, own[name]), own[name])
    loaded = {id(own[name]) for name in state}  # one name stands for all that are tied to it
    unsaved = model._keys_to_ignore_on_save or ()
    if missing := [name for name, tensor in own.items() if id(tensor) not in loaded and name not in unsaved]:
        raise _mismatch(folder, f"it lacks {missing[0]}")
    model.load_state_dict(state, strict=False)
    return True


def _as_parts(model: nn.Module, outside: list[Any]) -> nn.Module | list[nn.Module]:
    return [model, nn.ModuleDict({_OUTSIDE: nn.ParameterList(outside)})] if outside else model


def _mismatch(folder: Path, reason: str) -> ValueError:
    return ValueError(f"{folder} does not fit this trainer: {reason}. Build the model as the saved run did.")
