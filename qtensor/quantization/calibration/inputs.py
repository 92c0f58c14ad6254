"""From observed inputs to the scales of their layers, within what can be folded."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...models.engine_layers import ALWAYS_PER_TOKEN
from ...models.expert_groups import in_groups
from ...models.folds import Fold, find_folds
from ...models.hf.loading import locate_tensor
from ...models.hf.model import is_pretrained
from ..config import Int8Config
from ..layer_scales import LayerScales, full_weight
from ..selection import LinearLayer
from .observe import ObservedInput, merged, observe
from .runner import ModelRunner, evenly_spaced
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
    by_owner = {owner: layer for layer in layers for owner in layer.owners}
    language_models = list(_outermost_pretrained(model))
    if config.exportable and not language_models:
        language_models = [model]
    folds = {}
    for language_model in language_models:
        for fold in _find_folds(language_model, config):
            is_per_expert = language_model.get_parameter(fold.producer).ndim == 3
            for reader in fold.readers:
                layer = by_owner.get(locate_tensor(language_model, reader))
                if layer and is_per_expert == bool(layer.stack and not layer.stack.reads_tokens):
                    folds[layer.name] = fold
    return folds


def _find_folds(model: Any, config: Int8Config) -> list[Fold]:
    """Find a model's folds. A failure is reported, unless the model takes more than token ids."""
    try:
        return find_folds(model)
    except ValueError as error:
        should_run = _runs_on_ids_alone(model)
        if config.exportable and (config._is_random or (is_pretrained(model) and not should_run)):
            return []  # the report lists the layers as unfolded
        if config.exportable:
            need = "to fold the smoothing" if should_run else "a transformers model"
            raise ValueError(f"exportable=True needs {need}. Leave it out. {error}") from error
        if should_run:
            warnings.warn(f"Smoothing ignores the folds, so an export may be less accurate. {error}", stacklevel=1)
        return []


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
        groups = (
            fold.channels.unique(return_inverse=True)[1] if fold else torch.arange(layers[0].in_features, device="cpu")
        )
        if unfolded_layers(layers, config, folds):
            own = LayerScales(None, config._rotation)  # one static scale cannot serve channels that are not smoothed
        elif isinstance(statistics, list):
            samples = (evenly_spaced(each, _SAMPLED_EXPERT_ROWS) for each in _matrices(layers[0]))
            weights = (rows.to("cpu", torch.float32, copy=True) for rows in samples)
            solvers = (ScaleSolver(*pair, groups, config) for pair in zip(statistics, weights, strict=True))
            own = LayerScales.stack([solve(solver) for solver in solvers])
        else:
            own = solve(ScaleSolver(statistics, _sample_weights(layers), groups, config))
        own = config._layer_scales(layers[0].in_features, own)
        scales |= {layer.name: own for layer in layers}
        if own.input_scale is not None:
            scales |= dict.fromkeys(routed, LayerScales(own.smoothing, own.rotation))
    return scales


def fit_rotated_inputs(
    runner: ModelRunner,
    layers: Sequence[LinearLayer],
    scales: Mapping[str, LayerScales],
    config: Int8Config,
    *,
    hold_out: bool = False,
) -> dict[str, LayerScales]:
    """Measure the ranges of the static inputs that are rotated, which do not follow from each channel's range.

    With `hold_out`, the runner's held-out batches do not count, and layers that the rest do not reach are left out.
    """
    rotated = {name: own for name, own in scales.items() if own.rotation > 1 and own.input_scale is not None}
    if not rotated:
        return dict(scales)
    layers = [layer for layer in layers if layer.name in rotated]
    seen = observe(runner, layers, transforms=rotated, hold_out=hold_out, must_reach=not hold_out)
    parts: dict[LayerScales, list[Any]] = {}
    for statistics, readers in seen.before_held_out or seen.inputs:
        for own in {rotated[layer.name] for layer in readers}:
            parts.setdefault(own, []).append(statistics)
    fitted = {own: own for name, own in scales.items() if name not in rotated}
    for own, observed in parts.items():
        if isinstance(observed[0], list):
            experts = [fit_rotated(own.of_expert(i), each, config.symmetric) for i, each in enumerate(observed[0])]
            fitted[own] = LayerScales.stack(experts)
        else:
            fitted[own] = fit_rotated(own, merged(observed), config.symmetric)
    return {name: fitted[own] for name, own in scales.items() if own in fitted}


def _is_served_per_token(layer: LinearLayer) -> bool:
    return bool(layer.experts or layer.is_listed or ALWAYS_PER_TOKEN.search(layer.keys[0]))


def _runs_on_ids_alone(model: Any) -> bool:
    """An encoder-decoder also needs the decoder's ids, and a model with several towers, such as CLIP, an image."""
    if not is_pretrained(model) or model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        return False
    return model.can_generate() or not model.config.sub_configs


def _outermost_pretrained(module: nn.Module) -> Iterator[nn.Module]:
    if is_pretrained(module):
        yield module
    else:
        yield from (found for child in module.children() for found in _outermost_pretrained(child))


def _matrices(layer: LinearLayer) -> Iterator[Tensor]:
    """A layer's weight as `[N, K]`, or each of its experts'."""
    for group in in_groups(layer.values()):
        weight = full_weight(layer.name, group)
        weight = weight.mT if layer.transposed else weight
        yield from weight if weight.ndim == 3 else [weight]


def _sample_weights(layers: Sequence[LinearLayer]) -> Tensor:
    """Evenly spaced rows of the layers' weights, as one fp32 `[N, K]` matrix on the CPU."""
    stride = math.ceil(sum(layer.weight.numel() // layer.in_features for layer in layers) / _SAMPLED_ROWS)
    samples = []
    for layer in layers:
        for expert, matrix in enumerate(_matrices(layer)):  # the spacing goes on from one expert to the next
            samples.append(matrix[-expert * len(matrix) % stride :: stride].to("cpu", torch.float32, copy=True))
    return torch.cat(samples)
