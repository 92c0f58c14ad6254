"""From observed inputs to the scales of their layers, within what can be folded."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...models.engine_layers import ALWAYS_PER_TOKEN
from ...models.folds import Fold, find_folds
from ...models.hf.model import is_pretrained
from ..config import Int8Config
from ..layer_scales import LayerScales, full_weight
from ..selection import LinearLayer
from .observe import ObservedInput, merged
from .solve import ScaleSolver, fit_rotated

_SAMPLED_ROWS = 1024  # of the weights that read one input; bounds the time and memory of smoothing
_SAMPLED_EXPERT_ROWS = 256

Folds = Mapping[str, Fold]  # by the name of each layer that is a reader


def layer_folds(model: nn.Module, layers: Sequence[LinearLayer], config: Int8Config) -> dict[str, Fold]:
    """Find what each layer's smoothing can be folded into. No weight is read, so the model may be on meta.

    Smoothing follows the folds even if no export is planned, since that costs next to nothing.
    """
    if config.smooth is False or config._rotation > 1:
        return {}
    by_owner, folds = {owner: layer for layer in layers for owner in layer.owners}, {}
    for language_model in list(_outermost_pretrained(model)) or [model] * config.exportable:
        try:
            found = find_folds(language_model)
        except ValueError as error:  # it takes more than token ids
            if config.exportable:
                raise ValueError(f"exportable=True needs a causal language model. Leave it out. {error}") from error
            continue
        for fold in found:
            is_per_expert = language_model.get_parameter(fold.producer).ndim == 3
            for path, _, attribute in (reader.rpartition(".") for reader in fold.readers):
                layer = by_owner.get((language_model.get_submodule(path), attribute))
                if layer and is_per_expert == bool(layer.stack and not layer.stack.reads_tokens):
                    folds[layer.name] = fold
    return folds


def group_by_fold(inputs: Sequence[ObservedInput], folds: Folds) -> list[ObservedInput]:
    """Join the inputs of one fold, such as Llama 4's tokens and their weighted copies, and split those of several."""
    groups: dict[Any, tuple[dict[int, Any], list[LinearLayer]]] = {}
    for index, (statistics, layers) in enumerate(inputs):
        for layer in layers:
            is_shared = layer.name in folds and not isinstance(statistics, list)
            parts, readers = groups.setdefault(id(folds[layer.name]) if is_shared else (index,), ({}, []))
            parts[index] = statistics
            readers.append(layer)
    return [ObservedInput(merged(parts.values()), readers) for parts, readers in groups.values()]


def unfolded_layers(layers: Sequence[LinearLayer], config: Int8Config, folds: Folds) -> list[LinearLayer]:
    """The layers that go without smoothing for an export's sake."""
    return [layer for layer in layers if config.exportable and config.smooth is not False and layer.name not in folds]


def solve_inputs(
    inputs: Sequence[ObservedInput], config: Int8Config, folds: Folds, per_token: Collection[str]
) -> dict[str, LayerScales]:
    """Choose the scales of each input's layers. They are static unless the layer is named in `per_token`."""
    scales: dict[str, LayerScales] = {}
    for statistics, layers in inputs:
        # Engines scale the inputs of experts per token. Those still share their smoothing with a shared expert.
        routed = [layer.name for layer in layers if config.exportable and _is_served_per_token(layer)]
        solve = ScaleSolver.dynamic if layers[0].name in per_token or len(routed) == len(layers) else ScaleSolver.static
        fold = folds.get(layers[0].name)
        groups = fold.channels.unique(return_inverse=True)[1] if fold else torch.arange(layers[0].in_features)
        if unfolded_layers(layers, config, folds):
            own = LayerScales(None, config._rotation)  # one static scale cannot serve channels that are not smoothed
        elif isinstance(statistics, list):
            weights = (_sample_rows(each, _SAMPLED_EXPERT_ROWS) for each in _matrices(layers[0]))
            solvers = (ScaleSolver(*pair, groups, config) for pair in zip(statistics, weights, strict=True))
            own = LayerScales.stack([solve(solver) for solver in solvers])
        else:
            own = solve(ScaleSolver(statistics, _sample_weights(layers), groups, config))
        scales |= {layer.name: own for layer in layers}
        if own.input_scale is not None:
            scales |= dict.fromkeys(routed, LayerScales(own.smoothing, own.rotation))
    return scales


def fit_rotated_inputs(
    scales: Mapping[str, LayerScales], observe: Callable[[dict[str, LayerScales]], list[ObservedInput]], symmetric: bool
) -> dict[str, LayerScales]:
    """Measure the ranges of the static inputs that are rotated, which do not follow from each channel's range.

    `observe` makes a pass with the given transforms. Layers that it does not reach are left out of the result.
    """
    rotated = {name: own for name, own in scales.items() if own.rotation > 1 and own.input_scale is not None}
    parts: dict[LayerScales, list[Any]] = {}
    for statistics, layers in observe(rotated) if rotated else ():
        for own in {rotated[layer.name] for layer in layers}:
            parts.setdefault(own, []).append(statistics)
    fit = functools.partial(fit_rotated, symmetric=symmetric)
    fitted = {own: own for name, own in scales.items() if name not in rotated}
    for own, statistics in parts.items():
        if isinstance(by_expert := statistics[0], list):
            fitted[own] = LayerScales.stack([fit(own.of_expert(index), each) for index, each in enumerate(by_expert)])
        else:
            fitted[own] = fit(own, merged(statistics))
    return {name: fitted[own] for name, own in scales.items() if own in fitted}


def _is_served_per_token(layer: LinearLayer) -> bool:
    return bool(layer.experts or layer.is_listed or ALWAYS_PER_TOKEN.search(layer.keys[0]))


def _outermost_pretrained(module: nn.Module) -> Iterator[nn.Module]:
    if is_pretrained(module):
        yield module
    else:
        yield from (found for child in module.children() for found in _outermost_pretrained(child))


def _matrices(layer: LinearLayer) -> Tensor:
    """A layer's weight as `[experts, N, K]`, where a linear layer has one expert."""
    weight = full_weight(layer.name, layer.values())
    return (weight.mT if layer.transposed else weight)[(None,) * (3 - weight.ndim)]


def _sample_rows(matrix: Tensor, most: int) -> Tensor:
    return matrix[:: math.ceil(len(matrix) / most)].to("cpu", torch.float32, copy=True)


def _sample_weights(layers: Sequence[LinearLayer]) -> Tensor:
    """Evenly spaced rows of the layers' weights, as one fp32 `[N, K]` matrix on the CPU."""
    stride = math.ceil(sum(layer.weight.numel() // layer.in_features for layer in layers) / _SAMPLED_ROWS)
    samples = []
    for matrices in map(_matrices, layers):
        experts, outputs, _ = matrices.shape
        rows = torch.arange(0, experts * outputs, stride, device=matrices.device)
        samples.append(matrices[rows // outputs, rows % outputs].to("cpu", torch.float32))
    return torch.cat(samples)
