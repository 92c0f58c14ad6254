"""Loading a checkpoint's tensors into a model, which may be float, quantized, or on the meta device."""

import copy
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat import non_persistent_buffers, own_buffers, own_modules, own_parameters, private
from ..io.safetensors_reader import TensorSpec, are_scales
from ..models.hf.loading import locate_tensor
from ..models.module_view import attention_layers, key_channels
from ..models.offloading import offloading_hook
from ..models.packed_state import add_unpack_hooks
from ..quantization.attention_scales import QUERY_SCALE, SCALE_NAMES
from ..tensors.geometry import ViewGeometry
from ..tensors.int8.weight import Int8Weight

_STATE_DICT_METADATA = "_metadata"  # the attribute of a state dict that holds each module's version

_IncompatibleKeys = private("torch.nn.modules.module:_IncompatibleKeys")


@torch.no_grad()
def load_state(
    model: nn.Module, state: dict[str, Any], buffers: dict[str, Tensor], source: Path, device: torch.device | None
) -> None:
    """Load a state dict and non-persistent buffers. If this raises, the model is as it was.

    `state` is emptied, so that each tensor's memory is free to back up the next one that is overwritten.
    """
    if any(map(offloading_hook, model.modules())):
        raise ValueError(
            f"Accelerate has offloaded this model, and its hooks would put the old weights over those of {source}. "
            "Load first and offload second, or call accelerate.hooks.remove_hook_from_submodules(model)."
        )
    own = model.state_dict(keep_vars=True)
    state |= _implied_ties(own, state)
    scales = _attention_scales(model, state, source)
    _check(own, {name: value for name, value in state.items() if name in own or name not in scales}, source)
    own_buffers = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in own}
    new_buffers = {name: _buffer(name, buffer, buffers, source, device) for name, buffer in own_buffers.items()}

    placed: dict[int, Any] = {}  # by the checkpoint's tensor, so that ties are kept
    copies: dict[int, tuple[Tensor, Tensor]] = {}  # by the model's tensor
    for name, old in own.items():
        new = state[name]
        if id(new) in placed:
            continue
        if not isinstance(new, Tensor) or not isinstance(old, Tensor):  # a module's extra state
            placed[id(new)] = new
        elif _can_copy_into(old, new) and id(old) not in copies:
            placed[id(new)] = old
            copies[id(old)] = old, new
        else:
            placed[id(new)] = _replacement(old, new, device)
    loaded: Any = OrderedDict((name, placed[id(value)]) for name, value in state.items() if name in own)
    for name in sorted(scales - own.keys()):
        attention = name.rpartition(".")[0]
        weight = next(name for name, _ in model.get_submodule(attention).named_parameters(attention))
        loaded[name] = new_buffers[name] = state[name].to(loaded[weight].device)
    # Without its version, a module would migrate the state as if an old release had saved it.
    setattr(loaded, _STATE_DICT_METADATA, getattr(own, _STATE_DICT_METADATA, None))
    state.clear()

    undo = _UndoLog(model, own)
    try:
        _apply(model, loaded, new_buffers, copies, undo)
    except BaseException:
        undo.roll_back()
        raise


class _UndoLog:
    """Records which tensors and extra state a model's modules hold, and the values that `overwrite` replaces."""

    def __init__(self, model: nn.Module, state: dict[str, Any]) -> None:
        getters = own_parameters, own_buffers, non_persistent_buffers
        self._registries = [(get(module), get(module).copy()) for module in model.modules() for get in getters]
        keys = {module: f"{name}._extra_state".removeprefix(".") for name, module in model.named_modules()}
        self._extra_states = [(module, copy.deepcopy(state[key])) for module, key in keys.items() if key in state]
        self._values: list[tuple[Tensor, Tensor]] = []
        self._retyped: list[tuple[Tensor, Tensor, Tensor | None]] = []

    def overwrite(self, old: Tensor, new: Tensor) -> None:
        """Give `old` the values and the dtype of `new`."""
        if old.dtype == new.dtype:
            self._values.append((old, old.detach().to("cpu", copy=True)))
            old.copy_(new)
        else:
            self._retyped.append((old, old.data.cpu(), old.grad))
            old.data, old.grad = new.to(old.device), None

    def roll_back(self) -> None:
        for tensor, data, grad in self._retyped:
            tensor.data, tensor.grad = data.to(tensor.device), grad
        for tensor, values in reversed(self._values):
            tensor.copy_(values)
        for registry, entries in self._registries:
            registry.clear()
            registry.update(entries)
        for module, extra_state in self._extra_states:
            module.set_extra_state(extra_state)


def _apply(
    model: nn.Module,
    loaded: dict[str, Any],
    buffers: dict[str, Tensor],
    copies: dict[int, tuple[Tensor, Tensor]],
    undo: _UndoLog,
) -> None:
    kept = set(copies)
    while copies:
        undo.overwrite(*copies.popitem()[1])
    for name, buffer in buffers.items():
        module, attribute = locate_tensor(model, name)
        if name in loaded:
            module.register_buffer(attribute, buffer)
        else:
            setattr(module, attribute, buffer)
    _assign_state(model, loaded)
    for parameter in model.parameters():
        if isinstance(parameter, Int8Weight) and id(parameter) not in kept:
            parameter.requires_grad_(False)  # load_state_dict has passed on the float weight's flag
    add_unpack_hooks(model)


def _implied_ties(own: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """The other names of each tied weight, which Hugging Face checkpoints store under one name only."""
    ties = defaultdict(list)
    for name, tensor in own.items():
        if isinstance(tensor, Tensor):
            ties[id(tensor)].append(name)
    implied: dict[str, Any] = {}
    for names in ties.values():
        stored = [name for name in names if name in state]
        if stored:
            implied |= {name: state[stored[0]] for name in names if name not in state}
    return implied


def _attention_scales(model: nn.Module, state: dict[str, Any], source: Path) -> set[str]:
    """Validate the attention scales in `state`, and return their keys."""
    names = set()
    for layer, attention in attention_layers(model).items():
        for name in {f"{layer}.{scale}" for scale in SCALE_NAMES} & state.keys():
            fits = name.endswith(QUERY_SCALE) or key_channels(attention) in (None, state[name].numel())
            if not fits or not are_scales(state[name]):
                raise ValueError(f"{name} in {source} is not a positive scale for each channel. Quantize it again.")
            names.add(name)
    return names


def _check(own: dict[str, Any], state: dict[str, Any], source: Path) -> None:
    advice = "Build the model with the config that it was saved with."
    missing = [name for name in own if name not in state]
    if missing:
        raise ValueError(f"{source} lacks {len(missing)} of the model's tensors, such as {missing[0]}. {advice}")
    extra = [name for name in state if name not in own]
    if extra:
        raise ValueError(f"The model has no place for {len(extra)} tensors in {source}, such as {extra[0]}. {advice}")
    for name, old in own.items():
        new = state[name]
        if isinstance(old, DTensor):
            raise ValueError(f"{name} is sharded over ranks. Load the model first, and then shard it.")
        if isinstance(old, Tensor) and not nn.parameter.is_lazy(old) and not _fits(old, new):
            found = TensorSpec.of(new) if isinstance(new, Tensor) else f"a {type(new).__name__}"
            raise ValueError(f"{name} is {found} in {source}, and {TensorSpec.of(old)} in the model. {advice}")


def _fits(old: Tensor, new: Any) -> bool:
    return isinstance(new, Tensor) and (old.shape, old.is_floating_point()) == (new.shape, new.is_floating_point())


def _can_copy_into(old: Tensor, new: Tensor) -> bool:
    """Whether the model's tensor can stay the same object, as optimizers and flat buffers need."""
    if old.is_meta or old.is_inference() or nn.parameter.is_lazy(old) or ViewGeometry.of(old).is_expanded:
        return False
    if isinstance(old, Int8Weight) and isinstance(new, Int8Weight):
        return (old.transposed, old.is_static, old.dtype) == (new.transposed, new.is_static, new.dtype)
    return not isinstance(old, Int8Weight) and not isinstance(new, Int8Weight)


def _replacement(old: Tensor, new: Tensor, device: torch.device | None) -> Tensor:
    target = (device or new.device) if old.is_meta else old.device
    moved = new if new.device == target else new.to(target)
    return nn.Parameter(moved, requires_grad=False) if isinstance(old, nn.Parameter) else moved


def _buffer(name: str, own: Tensor, saved: dict[str, Tensor], source: Path, device: torch.device | None) -> Tensor:
    """Choose a non-persistent buffer's value. The model's own values win, since its config may have been changed."""
    if not own.is_meta:
        return own.to(saved[name].dtype) if name in saved else own
    if name not in saved:
        raise ValueError(
            f"The buffer {name} is on the meta device, and {source} has no values for it. "
            "Use qtensor.from_pretrained, or build the model's buffers on a real device."
        )
    return saved[name].to(device)


def _assign_state(model: nn.Module, state: dict[str, Any]) -> None:
    """`load_state_dict(assign=True)` in linear time. PyTorch's scans a module's keys for each of its children."""
    if getattr(model.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        model.load_state_dict(state, assign=True)
        return
    metadata = getattr(state, _STATE_DICT_METADATA, None) or {}
    keys = _IncompatibleKeys([], [])
    errors = _assign(model, state, "", metadata, keys)
    errors += [f"{key} is missing." for key in keys.missing_keys]
    errors += [f"{key} is unexpected." for key in keys.unexpected_keys]
    if errors:
        raise RuntimeError(f"Error(s) in loading state_dict for {type(model).__name__}: {' '.join(errors)}")


def _assign(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], keys: Any) -> list[str]:
    errors: list[str] = []
    options = metadata.get(prefix[:-1], {}) | {"assign_to_params_buffers": True}
    module._load_from_state_dict(state, prefix, options, True, keys.missing_keys, keys.unexpected_keys, errors)
    by_child: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in state.items():  # only now, since the module's hooks may rename keys
        if key.startswith(prefix):
            by_child[key.removeprefix(prefix).partition(".")[0]][key] = value
    for name, child in own_modules(module).items():
        if child is not None:
            errors += _assign(child, by_child[name], f"{prefix}{name}.", metadata, keys)
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, keys)
    return errors
