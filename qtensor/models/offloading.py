"""Layers that Accelerate has offloaded: their weights are on the meta device, and a hook loads them for each call.

The hook's `weights_map` is a mapping, or a prefixed view of one that the whole model shares. That one is a dict, or a
loader that looks in its `state_dict` and then in its `index` of files.
"""

import copy
import functools
import tempfile
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import own_parameters
from ..tensors.int8.packed import pack_weight, unpack_weight
from ..tensors.int8.weight import Int8Weight
from .hf.loading import Place, tied_parameters


def offloading_hook(module: nn.Module) -> Any:
    """The hook that loads this module's weights, or None."""
    hook = vars(module).get("_hf_hook")
    return next((each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)), None)


def is_offloaded(module: nn.Module, name: str) -> bool:
    return offloading_hook(module) is not None and getattr(module, name).is_meta


def stored_value(module: nn.Module, name: str) -> Tensor:
    """A module's parameter or buffer, which is read from where it is kept if it is offloaded."""
    return value_reader(module, name)()


def value_reader(module: nn.Module, name: str) -> Callable[[], Tensor]:
    """Return a function that gives the present `stored_value`, even after the weight has been replaced."""
    tensor = getattr(module, name)
    if not is_offloaded(module, name):
        return lambda: tensor
    store, key = _store_and_key(offloading_hook(module), name)
    if key in _in_memory(store):
        store = {key: _in_memory(store)[key]}
    else:
        store = copy.copy(store)
        store.state_dict = {}
    return lambda: store[key].to(tensor.dtype)


def execution_device(module: nn.Module) -> torch.device:
    """The device on which the module's first parameter is used."""
    owner = next(each for each in module.modules() if any(True for _ in each.parameters(recurse=False)))
    hook = offloading_hook(owner)
    if hook and hook.execution_device is not None:
        return torch.device(hook.execution_device)
    return next(owner.parameters()).device


def check_resident(model: nn.Module, modules: Iterable[nn.Module]) -> None:
    """Raise if the weights of any of these modules are loaded by the hook of a module around it."""
    blocks = [module for module in model.modules() if getattr(offloading_hook(module), "place_submodules", False)]
    inside = {inner for block in blocks for inner in block.modules() if inner is not block}
    offloaded = {each for each in inside.intersection(modules) if any(p.is_meta for p in each.parameters(False))}
    names = [name for name, module in model.named_modules() if module in offloaded]
    if names:
        raise ValueError(
            f"Accelerate has offloaded {len(names)} of this model's layers in whole blocks, starting with {names[0]}, "
            "so their weights are not here to quantize. Leave out preload_module_classes, or quantize and then offload."
        )


def is_empty(model: nn.Module) -> bool:
    """Whether some parameter is on the meta device, and not because it is offloaded."""
    return any(
        each.is_meta for module in model.modules() if not offloading_hook(module) for each in module.parameters(False)
    )


def restore_ties(model: nn.Module) -> None:
    """Make tied parameters one object again. Each call of an offloaded module gives it new ones."""
    for target, source in tied_parameters(model):
        offloaded, kept = (target, source) if is_offloaded(*target) else (source, target)
        if not is_offloaded(*offloaded) or getattr(*offloaded) is getattr(*kept):
            continue
        ours, theirs = (getattr(each, "codes", each).cpu() for each in (stored_value(*target), stored_value(*source)))
        if ours.dtype == theirs.dtype and torch.equal(ours, theirs):
            module, name = offloaded
            own_parameters(module)[name] = getattr(*kept)


def unshare_offloaded(model: nn.Module) -> None:
    """Give the model a shallow copy of its offloaded state dict, which the caller or another model may be using."""
    copies: dict[int, tuple[Any, Any]] = {}  # each holds the original too, so that its id stays taken
    for hook in filter(None, map(offloading_hook, model.modules())):
        is_prefixed = hasattr(hook.weights_map, "dataset")
        owner, attribute = (hook.weights_map, "dataset") if is_prefixed else (hook, "weights_map")
        store = getattr(owner, attribute)
        if id(store) not in copies:
            copies[id(store)] = store, _shallow_copy(store)
        setattr(owner, attribute, copies[id(store)][1])


def weight_restorer(module: nn.Module, name: str) -> Callable[[], None]:
    """Return what gives a module its present weight back. It may be called more than once."""
    old = getattr(module, name)
    hook = offloading_hook(module)
    if hook is None:
        return functools.partial(setattr, module, name, old)
    store, key = _store_and_key(hook, name)
    memory = _in_memory(store)
    old_value = memory.get(key)

    def undo() -> None:
        memory.pop(key, None)
        if old_value is not None:
            memory[key] = old_value
        own_parameters(module)[name] = old

    return undo


def replace_weight(module: nn.Module, name: str, weight: nn.Parameter) -> None:
    """Give a module a new weight, offloaded if the old one is, after `unshare_offloaded`."""
    old = getattr(module, name)
    hook = offloading_hook(module)
    if hook is None:
        is_elsewhere = weight.device != old.device and not old.is_meta  # it is tied to an offloaded weight
        setattr(module, name, nn.Parameter(weight.to(old.device), weight.requires_grad) if is_elsewhere else weight)
        return
    store, key = _store_and_key(hook, name)
    _in_memory(store)[key] = weight.detach().cpu()
    hook.tied_params_names.discard(name)
    own_parameters(module)[name] = nn.Parameter(weight.detach().to("meta"), weight.requires_grad)


def add_buffer(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Register a copy of a tensor as a buffer, on the device that the module runs on."""
    module.register_buffer(name, tensor.to(execution_device(module), copy=True))
    hook = offloading_hook(module)
    if hook and hook.offload_buffers:
        unshare_offloaded(module)
        store, key = _store_and_key(hook, name)
        _in_memory(store)[key] = tensor.clone()


def store_like(places: Sequence[Place], weight: nn.Parameter) -> nn.Parameter:
    """Move an int8 weight to disk if the weights that it replaces are all there."""
    if not isinstance(weight, Int8Weight):
        return weight
    for module, name in places:
        hook = offloading_hook(module)
        store, key = _store_and_key(hook, name) if hook else (None, None)
        if key not in getattr(store, "index", ()):
            return weight
    return nn.Parameter(on_disk(name, weight, getattr(store, "save_folder", None)), requires_grad=False)


def on_disk(name: str, weight: Int8Weight, folder: str | Path | None) -> Int8Weight:
    """Return a copy that is mapped from a file in `folder`. The file has no name, so it goes when the copy does."""
    data = pack_weight(weight).cpu()
    with tempfile.TemporaryFile(dir=folder) as file, torch.inference_mode(False):
        file.write(data.numpy().data)
        file.flush()
        path = f"/dev/fd/{file.fileno()}"  # Python's mmap would keep a descriptor open for each weight
        mapped = torch.from_file(path, shared=False, size=len(data), dtype=torch.uint8, device="cpu")
        return unpack_weight(mapped, name)


def _store_and_key(hook: Any, name: str) -> tuple[Any, str]:
    return getattr(hook.weights_map, "dataset", hook.weights_map), getattr(hook.weights_map, "prefix", "") + name


def _in_memory(store: Any) -> Any:
    return getattr(store, "state_dict", store)


def _shallow_copy(store: Any) -> Any:
    if hasattr(store, "state_dict"):
        loader = copy.copy(store)
        loader.state_dict = _shallow_copy(store.state_dict)
        return loader
    return dict(store) if isinstance(store, dict) else ChainMap({}, store)
