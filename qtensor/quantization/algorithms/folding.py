"""Folding smoothing into the layer that produces an input, for engines that cannot multiply activations by it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...models.folds import Fold
from ...tensors.int8.format import quantize_rows
from ...tensors.int8.weight import Int8Weight
from ..attention_scales import VALUE_SCALE

_GAINS = [2.0**exponent for exponent in range(9)]
# The rms relative error of a norm's multiplier after rounding: twice bf16's own, and what int8's noise still hides.
_GOOD_ROUNDING, _WORST_ROUNDING = 2.0**-8, 2.0**-6


@torch.no_grad()
def fold_smoothing(state: Mapping[str, Tensor], folds: Iterable[Fold], dtype: torch.dtype) -> dict[str, Tensor]:
    """Return an equivalent state dict, with all smoothing that can be folded moved into its producer.

    Args:
        state: The tensors of a model or of some of its modules. They are not changed.
        folds: Those whose producer and readers are not all in `state` are left out.
        dtype: What the norms will be rounded to. Those that are changed are returned in fp32.
    """
    folded: dict[str, Any] = dict(state)
    for fold in folds:
        if all(key in folded for key in (fold.producer, *fold.readers)):
            _fold(folded, fold, dtype)
    return folded


def is_smoothed(tensor: Tensor) -> bool:
    return isinstance(tensor, Int8Weight) and bool((tensor.smoothing != 1).any())


def without_smoothing(weight: Int8Weight) -> Int8Weight:
    """Multiply the smoothing into the weight, and round that again. A static scale no longer fits, and is dropped."""
    codes, scale = quantize_rows(weight.codes, 1 / weight.smoothing, 1)
    scale = (scale * weight.scale).clamp(min=torch.finfo(torch.float32).tiny)
    return per_token(with_inner(weight, codes=codes, scale=scale, smoothing=torch.ones_like(weight.smoothing)))


def per_token(weight: Int8Weight) -> Int8Weight:
    """Return the same weight without a static input scale."""
    inner = {name: value for name, value in weight._inner.items() if name not in ("input_scale", "zero_point")}
    return Int8Weight(inner, weight._format, weight.dtype)


def with_inner(weight: Int8Weight, **inner: Tensor) -> Int8Weight:
    """Return a weight that shares all inner tensors with `weight` except the given ones."""
    return Int8Weight(weight._inner | inner, weight._format, weight.dtype)


def _fold(state: dict[str, Any], fold: Fold, dtype: torch.dtype) -> None:
    smoothed = [state[key] for key in fold.readers if is_smoothed(state[key])]
    if not smoothed:
        return
    producer = state[fold.producer]
    # Where readers, experts or grouped heads disagree, the rest of their smoothing stays with them.
    wanted = max(smoothed, key=Tensor.numel).smoothing.cpu()
    if wanted.ndim == 2 and producer.ndim < 3:
        wanted = wanted.amax(dim=0)
    factors = wanted.new_ones(*wanted.shape[:-1], producer.shape[fold.output_dim])
    factors.scatter_reduce_(-1, fold.channels.expand_as(wanted), wanted, "amax", include_self=False)
    of_inputs = factors[..., fold.channels]
    factors = factors ** (1 / fold.power)

    if producer.ndim > 1:
        gain = 1.0
        state[fold.producer] = _scale_outputs(producer, factors, fold.output_dim)
        key = f"{fold.producer.rsplit('.', 2)[0]}.{VALUE_SCALE}"
        values = fold.channels.unique()
        if key in state and state[key].numel() == len(values):
            state[key] = _times(state[key], factors[values].view(state[key].shape))
    else:
        multiplier = (producer.float() + fold.offset) * factors.to(producer.device)
        gain = _gain(multiplier, fold.offset, dtype)
        if not gain:
            return
        state[fold.producer] = multiplier * gain - fold.offset
    if fold.bias:
        state[fold.bias] = _times(state[fold.bias].float(), factors * gain)
    for key, input_dim in fold.readers.items():
        state[key] = _divide_inputs(state[key], of_inputs, gain, input_dim)


def _gain(multiplier: Tensor, offset: float, dtype: torch.dtype) -> float:
    """A common factor with which a norm's multiplier survives rounding, or 0 if there is none.

    Gemma stores the multiplier less 1, which leaves few bits for one that smoothing has made small.
    """
    live = multiplier[multiplier != 0]
    errors = {}
    for gain in _GAINS:
        rounded = (live * gain - offset).to(dtype).float() + offset
        errors[gain] = float((rounded / (live * gain) - 1).square().mean().sqrt()) if len(live) else 0.0
        if errors[gain] <= _GOOD_ROUNDING:
            return gain
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] <= _WORST_ROUNDING else 0.0


def _scale_outputs(weight: Tensor, factors: Tensor, output_dim: int) -> Tensor:
    if isinstance(weight, Int8Weight):
        return with_inner(weight, scale=_times(weight.scale, factors))
    return _times(weight, factors.unsqueeze(-3 - output_dim))


def _divide_inputs(weight: Tensor, factors: Tensor, gain: float, input_dim: int) -> Tensor:
    if not isinstance(weight, Int8Weight):
        return _times(weight, 1 / (factors * gain).unsqueeze(-3 - input_dim))
    inner = {"smoothing": weight.smoothing / factors.to(weight.device), "scale": weight.scale / gain}
    if weight.input_scale is not None:
        inner["input_scale"] = weight.input_scale * gain
    return with_inner(weight, **inner)


def _times(tensor: Tensor, factors: Tensor) -> Tensor:
    return (tensor * factors.to(tensor.device)).to(tensor.dtype)
