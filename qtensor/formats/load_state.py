"""Putting a checkpoint's tensors into a model, which may be float, quantized, or on the meta device."""

from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..attention.scales import attention_layers
from ..io.safetensors_reader import Spec, are_scales
from ..tensors.geometry import ViewGeometry
from ..tensors.int8.weight import Int8Weight

_ATTENTION_SCALES = ("query_scale", "key_scale", "value_scale")


@torch.no_grad()
def fill(
    model: nn.Module, state: dict[str, Any], buffers: dict[str, Tensor], source: Path, device: torch.device | None
) -> None:
    """Everything is checked, and moved to its device, before the model is changed."""
    own = model.state_dict(keep_vars=True)
    state = _with_ties(own, state)
    scales = _attention_scales(model, state, source)
    _check(own, {name: value for name, value in state.items() if name in own or name not in scales}, source)
    own_buffers = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in own}
    new_buffers = {name: _buffer(name, buffer, buffers, source, device) for name, buffer in own_buffers.items()}

    placed: dict[int, Any] = {}  # by the checkpoint's tensor, so that ties are kept
    copies: dict[int, tuple[Tensor, Tensor]] = {}  # by the model's tensor
    for name, old in own.items():
        if id(new := state[name]) in placed:
            continue
        if not isinstance(new, Tensor) or not isinstance(old, Tensor):  # a module's extra state
            placed[id(new)] = new
        elif _can_take(old, new) and id(old) not in copies:
            placed[id(new)], copies[id(old)] = old, (old, new)
        else:
            placed[id(new)] = _replacement(old, new, device)
    for name in scales - own.keys():
        attention = name.rpartition(".")[0]
        home = next(placed[id(state[key])].device for key in own if key.startswith(f"{attention}."))
        _owner(model, name).register_buffer(name.rpartition(".")[2], state[name].to(home))
        placed[id(state[name])] = model.get_buffer(name)

    for old, new in copies.values():
        if old.dtype == new.dtype:
            old.copy_(new)
        else:
            old.data, old.grad = new.to(old.device), None
    for name, buffer in new_buffers.items():
        setattr(_owner(model, name), name.rpartition(".")[2], buffer)
    loaded: Any = OrderedDict((name, placed[id(value)]) for name, value in state.items())
    loaded._metadata = getattr(own, "_metadata", None)  # without their versions, modules convert "old" state
    model.load_state_dict(loaded, assign=True)
    for parameter in model.parameters():
        if isinstance(parameter, Int8Weight) and id(parameter) not in copies:
            parameter.requires_grad_(False)  # load_state_dict has passed on the float weight's flag


def _owner(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _with_ties(own: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """Hugging Face's checkpoints hold a tied weight under one of its names."""
    ties = defaultdict(list)
    for name, tensor in own.items():
        if isinstance(tensor, Tensor):
            ties[id(tensor)].append(name)
    implied: dict[str, Any] = {}
    for names in ties.values():
        if stored := next((name for name in names if name in state), None):
            implied |= dict.fromkeys(names, state[stored])
    return implied | state


def _attention_scales(model: nn.Module, state: dict[str, Any], source: Path) -> set[str]:
    names = set()
    for layer, attention in attention_layers(model).items():
        for name in {f"{layer}.{scale}" for scale in _ATTENTION_SCALES} & state.keys():
            keys = getattr(attention, "k_proj", None)
            fits = name.endswith("query_scale") or keys is None or state[name].numel() == keys.weight.shape[0]
            if not fits or not are_scales(state[name]):
                raise ValueError(f"{name} in {source} is not a positive scale for each channel. Quantize it again.")
            names.add(name)
    return names


def _check(own: dict[str, Any], state: dict[str, Any], source: Path) -> None:
    way_out = "Build the model with the config that it was saved with."
    if missing := [name for name in own if name not in state]:
        raise ValueError(f"{source} lacks {len(missing)} of the model's tensors, such as {missing[0]}. {way_out}")
    if extra := [name for name in state if name not in own]:
        raise ValueError(f"The model has no place for {len(extra)} tensors in {source}, such as {extra[0]}. {way_out}")
    for name, old in own.items():
        new = state[name]
        if isinstance(old, DTensor):
            raise ValueError(f"{name} is sharded over ranks. Load the model first, and then shard it.")
        if isinstance(old, Tensor) and not nn.parameter.is_lazy(old) and not _fits(old, new):
            found = Spec.of(new) if isinstance(new, Tensor) else f"a {type(new).__name__}"
            raise ValueError(f"{name} is {found} in {source}, and {Spec.of(old)} in the model. {way_out}")


def _fits(old: Tensor, new: Any) -> bool:
    return isinstance(new, Tensor) and (old.shape, old.is_floating_point()) == (new.shape, new.is_floating_point())


def _can_take(old: Tensor, new: Tensor) -> bool:
    """Whether the model's tensor can stay the same object, as optimizers and flat buffers need."""
    if old.is_meta or old.is_inference() or nn.parameter.is_lazy(old) or ViewGeometry.of(old).is_expanded:
        return False
    if isinstance(old, Int8Weight) and isinstance(new, Int8Weight):
        return (old._format, old.is_static, old.dtype) == (new._format, new.is_static, new.dtype)
    return not isinstance(old, Int8Weight) and not isinstance(new, Int8Weight)


def _replacement(old: Tensor, new: Tensor, device: torch.device | None) -> Tensor:
    home = (device or new.device) if old.is_meta else old.device
    moved = new if new.device == home else new.to(home)
    return nn.Parameter(moved, requires_grad=False) if isinstance(old, nn.Parameter) else moved


def _buffer(name: str, own: Tensor, saved: dict[str, Tensor], source: Path, device: torch.device | None) -> Tensor:
    """A buffer that is in no state dict. The model's own values win, since its config may have been changed."""
    if not own.is_meta:
        return own.to(saved[name].dtype) if name in saved else own
    if name not in saved:
        raise ValueError(
            f"The buffer {name} is on the meta device, and {source} has no values for it. "
            "Use qtensor.from_pretrained, or build the model's buffers on a real device."
        )
    return saved[name].to(device)
