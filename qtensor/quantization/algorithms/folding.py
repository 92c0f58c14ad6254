"""Folding smoothing into the layer that produces an input, for engines that cannot multiply activations by it."""

from typing import Any

import torch
from torch import Tensor, nn

from ...attention.scales import VALUE_SCALE
from ...models.families import FAMILIES
from ...models.module_view import FoldTarget, fold_targets
from ...tensors.int8.weight import Int8Weight


@torch.no_grad()
def folded_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of an equivalent model in which every `Int8Weight` has a smoothing of 1."""
    state = model.state_dict()
    targets = {reader: target for target in fold_targets(model) for reader in target.readers}
    for key in state:
        if not isinstance(weight := state[key], Int8Weight) or (weight.smoothing == 1).all():
            continue
        if (name := key.removesuffix(".weight")) not in targets:
            raise ValueError(
                f"The smoothing of {name} cannot be folded: folding covers the layers of "
                f"{', '.join(FAMILIES)} decoders, and an untied head. Quantize with smooth=False, or skip the layer."
            )
        _fold(state, targets[name], type(model.get_submodule(targets[name].producer)))
    return state


def with_inner(weight: Int8Weight, **inner: Tensor) -> Int8Weight:
    """Return a weight that shares all inner tensors with `weight` except the given ones."""
    return Int8Weight(weight._inner | inner, weight._format, weight.dtype)


def _fold(state: dict[str, Any], target: FoldTarget, producer_class: type) -> None:
    weights: list[Any] = [state.get(f"{reader}.weight") for reader in target.readers]
    first = weights[0]
    if not all(isinstance(weight, Int8Weight) and torch.equal(weight.smoothing, first.smoothing) for weight in weights):
        raise ValueError(
            f"{', '.join(target.readers)} share an input but not its smoothing, which therefore cannot be folded. "
            "Quantize all of them in one call, or skip all of them."
        )
    factors = first.smoothing
    if target.channel_map is not None:
        sources = target.channel_map.to(factors.device)
        factors = factors.new_ones(int(sources.max()) + 1).scatter(0, sources, factors)
        if not torch.equal(factors[sources], first.smoothing):
            raise ValueError(f"{target.readers[0]} smooths the query heads of a group differently. Calibrate it again.")

    norms = {family.norm_class for family in FAMILIES.values()}
    if producer_class is not nn.Linear and producer_class.__name__ not in norms:
        raise ValueError(
            f"{target.producer} is a {producer_class.__name__}, and smoothing cannot be folded into that class. "
            "Quantize with smooth=False."
        )
    for key in (f"{target.producer}.weight", f"{target.producer}.bias"):
        if key in state:
            state[key] = _scale_outputs(state[key], factors)
    if target.channel_map is not None and (key := f"{target.producer.rpartition('.')[0]}.{VALUE_SCALE}") in state:
        state[key] = state[key] * factors.view(state[key].shape)
    for reader, weight in zip(target.readers, weights, strict=True):
        state[f"{reader}.weight"] = with_inner(weight, smoothing=torch.ones_like(weight.smoothing))


def _scale_outputs(tensor: Tensor, factors: Tensor) -> Tensor:
    if isinstance(tensor, Int8Weight):
        return with_inner(tensor, scale=tensor.scale * factors)
    return (tensor * factors.view(-1, *[1] * (tensor.ndim - 1))).to(tensor.dtype)
