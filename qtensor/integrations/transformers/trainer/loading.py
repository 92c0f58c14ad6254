"""Loading a model and an optimizer from a snapshot. Each rank reads its own part."""

import io
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.fsdp import FSDPModule

from ...._compat import flatten_state_dict, set_element
from ....checkpoint.buffer.model_parts import canonical_name
from ....io.dcp_reader import DcpFolder
from .adapters import FROZEN
from .folders import on_all_ranks


def load_model(snapshot: Path, model: nn.Module) -> set[str]:
    """Fill the model's tensors, and return the names that were saved. A mismatch is found before any is written."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # an evaluation leaves the gathered parameters in place
    metadata = DcpFolder(snapshot).metadata
    state = model.state_dict()
    keys = {canonical_name(model, key): key for key in state}
    paths = {name: path[1:] for name, path in metadata.planner_data.items() if path[0] == "model"}
    paths |= {name: path[2:] for name, path in metadata.planner_data.items() if path[:2] == ("extra", FROZEN)}
    saved = {path[0] for path in paths.values()}

    is_partial = hasattr(model, "peft_config")
    params = model.named_parameters(remove_duplicate=False)
    required = {canonical_name(model, name) for name, param in params if param.requires_grad or not is_partial}
    required |= {canonical_name(model, name) for name, _ in model.named_buffers(remove_duplicate=False)}
    if unknown := saved - keys.keys():
        raise _mismatch(snapshot, f"it holds {min(unknown)}, which the model lacks")
    if missing := (required & keys.keys()) - saved:
        raise _mismatch(snapshot, f"it lacks {min(missing)}")

    targets = {}
    for name, path in paths.items():
        entry = metadata.state_dict_metadata[name]
        own = state[keys[path[0]]]
        is_tensor = isinstance(entry, TensorStorageMetadata) and isinstance(own, Tensor)
        if is_tensor and entry.size != own.shape:
            raise _mismatch(snapshot, f"its {path[0]} does not have the shape {list(own.shape)}")
        targets[name] = own if is_tensor else _allocate(entry)
    _read(snapshot, targets)
    loaded: dict[str, Any] = {}
    for name, path in paths.items():
        set_element(loaded, (keys[path[0]], *path[1:]), targets[name])
    model.load_state_dict(loaded, strict=False)  # for extra state, and for hooks that made copies
    return saved


def load_optimizer(snapshot: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    metadata = DcpFolder(snapshot).metadata
    names = {param: canonical_name(model, name) for name, param in model.named_parameters()}
    groups = [[names[param] for param in group["params"]] for group in optimizer.param_groups]
    params = {names[param]: param for group in optimizer.param_groups for param in group["params"]}
    order = list(params)
    state = {order[key] if isinstance(key, int) else key: each for key, each in optimizer.state_dict()["state"].items()}
    own, _ = flatten_state_dict({"optim": {"state": state}})

    paths = {name: path[1:] for name, path in metadata.planner_data.items() if path[0] == "optim"}
    # The groups first: they tell whether the state is this optimizer's, before it is overwritten.
    targets = {name: _allocate(metadata.state_dict_metadata[name]) for name in paths if paths[name][0] != "state"}
    _read(snapshot, targets)
    loaded: dict[str, Any] = {"state": {}, "param_groups": []}
    for name, value in targets.items():
        set_element(loaded, paths[name], value)
    if [group["params"] for group in loaded["param_groups"]] != groups:
        raise _mismatch(snapshot, "its optimizer has other parameters, or groups them differently")

    targets = {
        name: _state_target(metadata.state_dict_metadata[name], own.get(name), params.get(path[1]))
        for name, path in paths.items()
        if path[0] == "state"
    }
    _read(snapshot, targets)
    for name, value in targets.items():
        set_element(loaded, paths[name], value)
    index = {name: position for position, name in enumerate(order)}
    loaded["state"] = {index.get(name, name): each for name, each in loaded["state"].items()}
    for group in loaded["param_groups"]:
        group["params"] = [index[name] for name in group["params"]]
    optimizer.load_state_dict(loaded)


def _state_target(entry: Any, own: Any, param: Tensor | None) -> Tensor | None:
    """Most optimizers have no state before their first step, so the checkpoint says what to allocate."""
    if isinstance(entry, TensorStorageMetadata):
        if isinstance(own, Tensor) and (own.shape, own.dtype) == (entry.size, entry.properties.dtype):
            return own
        if param is not None and param.ndim and param.shape == entry.size:  # sharded like the parameter
            return torch.empty_like(param, dtype=entry.properties.dtype)
    return _allocate(entry)


def _allocate(entry: Any) -> Tensor | None:
    return torch.empty(entry.size, dtype=entry.properties.dtype) if isinstance(entry, TensorStorageMetadata) else None


def _mismatch(snapshot: Path, reason: str) -> ValueError:
    return ValueError(f"{snapshot.parent} does not fit this trainer: {reason}. Build the model as the saved run did.")


class _FlatPlanner(dcp.DefaultLoadPlanner):
    """Loads into a flat dict of DCP's names, and unpickles only what `weights_only=True` allows."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.values: dict[str, Any] = {}

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.values[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


def _read(snapshot: Path, targets: dict[str, Any]) -> None:
    def read() -> None:
        planner = _FlatPlanner()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message="torch.distributed is disabled")
                dcp.load(targets.copy(), storage_reader=dcp.FileSystemReader(snapshot), planner=planner, no_dist=True)
        except dcp.CheckpointException as errors:  # which is not an Exception
            error = next(iter(errors.failures.values()))[0]
            raise RuntimeError(f"Cannot load {snapshot}: {error}") from error
        targets.update(planner.values)

    on_all_ranks(read)
