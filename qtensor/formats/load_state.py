"""Loading a checkpoint's tensors into a model, which may be float, quantized, or on the meta device."""

from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..io.safetensors_reader import TensorSpec, are_scales
from ..models.module_view import attention_layers, key_channels
from ..models.offloading import offloading_hook
from ..models.packed_state import add_unpack_hooks
from ..quantization.attention_scales import QUERY_SCALE, SCALE_NAMES
from ..tensors.geometry import ViewGeometry
from ..tensors.int8.weight import Int8Weight
from .assign_state import STATE_DICT_METADATA, assign_state
from .undo_log import UndoLog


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
    setattr(loaded, STATE_DICT_METADATA, getattr(own, STATE_DICT_METADATA, None))
    state.clear()

    undo = UndoLog(model, own)
    try:
        _apply(model, loaded, new_buffers, copies, undo)
    except BaseException:
        undo.roll_back()
        raise


def _apply(
    model: nn.Module,
    loaded: dict[str, Any],
    buffers: dict[str, Tensor],
    copies: dict[int, tuple[Tensor, Tensor]],
    undo: UndoLog,
) -> None:
    kept = set(copies)
    while copies:
        undo.overwrite(*copies.popitem()[1])
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        if name in loaded:
            model.get_submodule(owner).register_buffer(attribute, buffer)
        else:
            setattr(model.get_submodule(owner), attribute, buffer)
    assign_state(model, loaded)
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
        return (old._format, old.is_static, old.dtype) == (new._format, new.is_static, new.dtype)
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
