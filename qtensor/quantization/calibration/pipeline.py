"""Measuring a model's activations, and choosing its scales from them."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...attention.scales import AttentionObserver
from ...distributed.ranks import on_every_rank
from ..algorithms import ranges
from ..algorithms.folding import channel_groups
from ..algorithms.sensitivity import Candidate, most_sensitive
from ..config import Int8DynamicConfig, Int8StaticConfig
from ..layer_scales import LayerScales, whole_weight
from ..measured import Int8MeasuredConfig
from ..selection import Filter, Layer, Selection, select
from .runner import Feeder, watch_input
from .statistics import InputStatistics

_SAMPLED_ROWS = 1024  # of the weights that read one input. It bounds the time and memory that smoothing takes.


def calibrate(
    model: nn.Module, config: Int8StaticConfig | Int8DynamicConfig, filter_fn: Filter | None = None
) -> Int8MeasuredConfig:
    """Choose the scales that `quantize_` would, and leave the model as it is. The result is a config too."""
    return calibrate_with_feeder(model, config, filter_fn)[0]


def calibrate_with_feeder(
    model: nn.Module, config: Int8StaticConfig | Int8DynamicConfig, filter_fn: Filter | None
) -> tuple[Int8MeasuredConfig, Feeder | None]:
    if not isinstance(config, Int8StaticConfig | Int8DynamicConfig):
        raise TypeError(f"The config must be qtensor's Int8StaticConfig or Int8DynamicConfig, not {config!r}.")
    selection = select(model, config.skip, config.quantize_head, filter_fn)
    if isinstance(config, Int8DynamicConfig) or not (selection.layers or config.kv_cache):
        return _by_name(model, selection, [LayerScales(None, config._rotation) for _ in selection.layers], {}), None
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("The model has weights on the meta device, so it cannot be calibrated. Load them first.")

    feeder = Feeder(model, config.calibration, replay=config._rotation > 1)
    attention = AttentionObserver(model, feeder) if config.kv_cache else None
    statistics = _observe(feeder, selection.layers, config, "Calibrating", attention=attention)
    candidates = _solve(model, selection.layers, statistics, config)
    scales = {layer.name: each.static for each in candidates for layer in each.layers}
    if config._rotation > 1:  # the range after a rotation does not follow from each channel's range
        for name, rotated in _observe(feeder, selection.layers, config, "Calibrating, rotated", None, scales).items():
            ranges.fit_rotated(scales[name], rotated, config.symmetric)
    for each in most_sensitive(model, feeder, candidates, config):
        scales |= {layer.name: each.dynamic for layer in each.layers}
    in_order = [scales[layer.name] for layer in selection.layers]
    return _by_name(model, selection, in_order, attention.scales() if attention else {}), feeder


def _by_name(
    model: nn.Module, selection: Selection, scales: Sequence[LayerScales], attention: Any
) -> Int8MeasuredConfig:
    by_holder = {
        holder: own for layer, own in zip(selection.layers, scales, strict=True) for holder, _ in layer.holders
    }
    modules = model.named_modules(remove_duplicate=False)
    return Int8MeasuredConfig(
        {name: by_holder[module] for name, module in modules if module in by_holder}, attention, selection.skipped
    )


def _observe(
    feeder: Feeder,
    layers: Sequence[Layer],
    config: Int8StaticConfig,
    description: str,
    attention: AttentionObserver | None = None,
    transforms: dict[str, LayerScales] | None = None,
) -> dict[str, InputStatistics]:
    """One pass over the batches, on every rank."""
    seen: dict[str, InputStatistics] = {}

    def record(layer: Layer, x: Tensor) -> None:
        name = layer.name
        if not x.is_nested and x.shape[-1:] != (layer.in_features,):  # a nested tensor has no shape
            raise ValueError(
                f"{name or 'The layer'} takes {layer.in_features} input features, but was given shape {list(x.shape)}."
                "\nMend the batch, or list the layer in skip= if it reshapes its input."
            )
        if len(rows := feeder.rows(x)):
            new = InputStatistics.of(transforms[name].transform(rows) if transforms else rows)
            seen[name] = seen[name].merge(new) if name in seen else new

    def run() -> tuple[int, dict[str, list[Tensor]], Any]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(attention.watching() if attention else contextlib.nullcontext())
            for layer in layers:
                for module in layer.modules:
                    stack.enter_context(watch_input(module, functools.partial(record, layer)))
            feeder.run(description)
        on_cpu = {name: [field.cpu() for field in statistics] for name, statistics in seen.items()}
        return feeder.count, on_cpu, attention and attention.peaks

    counts, by_rank, peaks = zip(*on_every_rank(run, config.process_group), strict=True)
    if not any(counts):
        raise ValueError(
            "calibration gave no batches. If it is a generator, it has been used up: pass a list, or a new generator."
        )
    merged = {}
    for layer in layers:
        if not (parts := [InputStatistics(*rank[layer.name]) for rank in by_rank if layer.name in rank]):
            raise ValueError(
                f"{layer.name or 'The layer'} saw no input during calibration.\n"
                "Add batches that reach it, or list it in skip=."
            )
        merged[layer.name] = functools.reduce(InputStatistics.merge, parts)
    for name in (name for rank in by_rank for name in rank):  # in the order that they ran, so the cause comes first
        if name in merged and not merged[name].is_finite:
            raise ValueError(
                f"{name or 'The layer'} was given inf or NaN during calibration.\n"
                "Remove the batch that holds or causes it, or run the model in bf16 or fp32."
            )
    if attention:
        attention.merge(peaks)
    return merged


def _solve(
    model: nn.Module, layers: Sequence[Layer], statistics: dict[str, InputStatistics], config: Int8StaticConfig
) -> list[Candidate]:
    # Layers that read one tensor have the very same statistics, however the model is wrapped or sharded.
    readers = defaultdict(list)
    for layer in layers:
        seen = statistics[layer.name]
        readers[torch.cat([seen.low, seen.high]).numpy().tobytes()].append(layer)

    candidates, constraints = [], channel_groups(model)
    for group in readers.values():
        first = group[0]
        groups = constraints.get(first.modules[0], torch.arange(first.in_features))
        problem = ranges.Problem(statistics[first.name], _sample_weights(group), groups, config)
        static = problem.static()
        dynamic = problem.dynamic() if config.dynamic_fraction else static
        candidates.append(Candidate(group, static, dynamic, problem.relief(static, dynamic)))
    return candidates


def _sample_weights(layers: Sequence[Layer]) -> Tensor:
    stride = math.ceil(sum(layer.weight.numel() // layer.in_features for layer in layers) / _SAMPLED_ROWS)
    samples = []
    for layer in layers:
        weight = whole_weight(layer.name, layer.weight)
        samples.append((weight.T if layer.transposed else weight)[::stride].to("cpu", torch.float32, copy=True))
    return torch.cat(samples)
