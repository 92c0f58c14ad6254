"""Reading and setting master weights, which an optimizer keeps as corrections to 16-bit parameters."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed.dtensor import local, shard_like, wrap_like
from ..kernels.blocks import chunk_slices
from ..kernels.reference.optim import join_master, split_master
from ..tensors.base import as_dense
from .base import Optimizer8bit, parameters_of, unwrap_optimizer
from .state import CORRECTIONS, State


@torch.no_grad()
def master_state_dict(model: nn.Module, optimizer: Optimizer | Iterable[Optimizer]) -> dict[str, Any]:
    """Return the model's state dict, with fp32 master weights where there are any.

    Args:
        model: The model, which may be sharded.
        optimizer: Its optimizer, or several. Those with `master_weight_bits` supply the extra bits.

    Returns:
        What `model.state_dict()` returns, with a new fp32 tensor for each 16-bit parameter that has master weights.
        Tied parameters share theirs, and a DTensor keeps its placements.
    """
    state_dict = model.state_dict(keep_vars=True)
    joined = {}
    for param, owner in _masters(model, state_dict, optimizer).items():
        values = torch.empty_like(local(param), dtype=torch.float32, memory_format=torch.contiguous_format)
        for chunk, param_chunk, corrections in _chunks(values, param, owner.state.get(param, {})):
            chunk.copy_(join_master(param_chunk, corrections))
        joined[param] = wrap_like(values, param)
    for key, value in state_dict.items():
        if isinstance(value, Tensor):
            state_dict[key] = joined[value] if value in joined else value.detach()
    return state_dict


@torch.no_grad()
def load_master_state_dict(
    model: nn.Module, optimizer: Optimizer | Iterable[Optimizer], state_dict: Mapping[str, Any]
) -> None:
    """Load fp32 weights into a 16-bit model, and keep what rounding takes from them in the master weights.

    Args:
        model: The model in bf16 or fp16, which may be sharded.
        optimizer: Its optimizer, or several, built with `master_weight_bits`.
        state_dict: All of the model's state, as from the fp32 model or `master_state_dict`. For a sharded model, its
            tensors may be DTensors or whole.
    """
    own = model.state_dict(keep_vars=True)
    masters = _masters(model, own, optimizer)
    if not masters:
        raise ValueError(
            "No parameter of this model has master weights, so the extra bits would be lost. Cast the model to bf16 "
            "or fp16, and build the optimizer with master_weight_bits=32."
        )
    _check_fits(own, state_dict)
    for owner in set(masters.values()):
        owner._run_write_hooks()
        owner._initialize_state()  # all of it: torch.distributed.checkpoint takes any state for the whole
    sharded = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)  # with its modules' versions
    for key, value in own.items():
        if isinstance(value, Tensor):
            sharded[key] = wrap_like(shard_like(state_dict[key], value), value)
    model.load_state_dict(sharded)
    for key, param in own.items():
        if isinstance(param, Tensor) and param in masters:
            for chunk, param_chunk, corrections in _chunks(local(sharded[key]), param, masters[param].state[param]):
                split_master(chunk.to(param_chunk.device, torch.float32), param_chunk, corrections, carry=0x80)


def _masters(
    model: nn.Module, state_dict: Mapping[str, Any], optimizer: Optimizer | Iterable[Optimizer]
) -> dict[Tensor, Optimizer8bit]:
    """The model's parameters that have master weights, or will get them with their first step, and their optimizers."""
    names = {param: name for name, param in model.named_parameters()}
    masters = {}
    for each in map(unwrap_optimizer, [optimizer] if isinstance(optimizer, Optimizer) else optimizer):
        if not isinstance(each, Optimizer):
            raise TypeError(f"The second argument must be an optimizer or several, but has a {type(each).__name__}.")
        if names.keys().isdisjoint(parameters_of(each)):
            raise ValueError(
                f"This {type(each).__name__} steps no parameter of this {type(model).__name__}. Pass the model that it "
                "trains. If a wrapper steps copies of the parameters, ask that wrapper for them."
            )
        if not isinstance(each, Optimizer8bit):
            continue
        for number, group in enumerate(each.param_groups):
            spec = each._state_spec(number)
            for param in group["params"]:
                is_trained = param.requires_grad or CORRECTIONS[0] in each.state.get(param, ())
                if param in names and is_trained and spec.corrections(param):
                    masters[param] = each
    listed = {value for value in state_dict.values() if isinstance(value, Tensor)}
    if hidden := [names[param] for param in masters if param not in listed]:
        raise ValueError(
            f"{hidden[0]} has master weights, but a hook or an override of state_dict() replaces or drops it, so they "
            "would be lost. Remove that hook for this call, or have it leave parameters as they are under keep_vars."
        )
    return masters


def _check_fits(own: Mapping[str, Any], state_dict: Mapping[str, Any]) -> None:
    """`load_state_dict` would raise too, but after it has changed the model."""
    faults = [f"lacks {key}" for key in own if key not in state_dict]
    faults += [f"has the unknown key {key}" for key in state_dict if key not in own]
    for key in own.keys() & state_dict.keys():
        if isinstance(own[key], Tensor) and getattr(state_dict[key], "shape", None) != own[key].shape:
            faults.append(f"has no tensor of shape {list(own[key].shape)} as {key}")
    if faults:
        raise ValueError(f"The state dict {', and '.join(faults[:3])}. Pass the whole state dict of this model.")


def _chunks(values: Tensor, param: Tensor, state: State) -> Iterator[tuple[Tensor, Tensor, list[Tensor]]]:
    """Matching views of a shard's values, its parameter and its corrections, whose temporaries are small."""
    corrections = [as_dense(local(state[key])) for key in CORRECTIONS if key in state]
    for part in chunk_slices(values.shape, local(param).device):
        yield values[part], local(param)[part], [correction[part] for correction in corrections]
