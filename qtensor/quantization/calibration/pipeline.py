"""`calibrate`, which runs the observe and solve stages and then chooses the dynamic layers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from ...distributed.dtensor import local
from ...models.offloading import check_resident, is_empty, restore_ties, unshare_offloaded
from ...tensors.int8.weight import Int8Weight
from ..attention_scales import AttentionScales
from ..config import Int8Config
from ..layer_scales import LayerScales
from ..measured import Details, Int8MeasuredConfig
from ..selection import FilterFn, LayerSelection, LinearLayer, check_model, select
from .apply import dequantize
from .attention import observed_attention
from .held_out import HeldOutCheck, HeldOutResult
from .inputs import Folds, fit_rotated_inputs, group_by_fold, layer_folds, solve_inputs, unfolded_layers
from .observe import ObservedInput, observe, unused_layers
from .random_tokens import random_runner
from .runner import ModelRunner
from .sensitivity import most_sensitive
from .solve import solve_attention

_NEVER_CALLED = "the model reads its weight without calling it, so its input cannot be measured"


class Measurement(NamedTuple):
    """The result of `measure`. Layers that the model never calls have no scales."""

    scales: dict[str, LayerScales]
    attention: Mapping[str, AttentionScales] = {}
    rare_experts: Mapping[str, int] = {}
    unfolded: Sequence[str] = ()
    before_held_out: Sequence[ObservedInput] = ()
    unreached: Sequence[str] = ()  # the layers that random tokens cannot smooth


class Calibration(NamedTuple):
    measured: Int8MeasuredConfig
    runner: ModelRunner | None = None  # it holds the last batches
    held_out: HeldOutResult = HeldOutResult()
    unreached: Sequence[str] = ()


def calibrate(model: nn.Module, config: Int8Config, filter_fn: FilterFn | None = None) -> Int8MeasuredConfig:
    """Choose the scales that `quantize_` would use, without changing the model.

    Args:
        model: The float model, or an int8 one that is to be calibrated again.
        config: The quantization options, with any calibration batches.
        filter_fn: Called as `filter_fn(module, name)` for each layer that the config selects. False leaves it out.

    Returns:
        The scales by layer name, as a config that `quantize_` and `torchao.quantize_` accept.
    """
    check_model(model)
    return run_calibration(model, config, filter_fn).measured


def run_calibration(
    model: nn.Module, config: Int8Config, filter_fn: FilterFn | None, *, validate: bool = False, in_turn: bool = False
) -> Calibration:
    """Select and measure the layers. With `validate`, also run a `HeldOutCheck`, which takes `in_turn`."""
    if not isinstance(config, Int8Config):
        raise TypeError(f"The config must be qtensor's Int8StaticConfig or Int8DynamicConfig, not {config!r}.")
    config = config._for_model(model)
    unshare_offloaded(model)
    restore_ties(model)
    selection = select(
        model,
        config.skip,
        config.quantize_head,
        filter_fn,
        quantize_vision=config.quantize_vision,
        exportable=config.exportable,
        again=recalibrated(model, config),
    )
    layers = selection.layers
    runner = _runner(model, config) if layers or config.kv_cache else None
    if runner is None:
        result = _with_unsmoothed(Measurement({}), layers, config)
        return Calibration(_measured_config(model, selection, result), unreached=result.unreached)

    with dequantize(layers):  # stale scales would clip what later layers see
        folds = layer_folds(model, layers, config)
        result = measure(runner, layers, config, folds, observed_attention(model, config), hold_out=validate)
        uncalled = [layer for layer in layers if layer.name not in result.scales]
        layers = [layer for layer in layers if layer.name in result.scales]
        check = HeldOutCheck(runner, layers, config, folds, result.scales, in_turn)
        held_out = check.run(result.before_held_out) if validate and layers else HeldOutResult()
        if config._is_random:
            result = _with_unsmoothed(result, unused_layers(runner, uncalled), config)
    return Calibration(_measured_config(model, selection, result), runner, held_out, result.unreached)


def _runner(model: nn.Module, config: Int8Config) -> ModelRunner | None:
    """None if there are no batches, or if they are to be random and the model cannot run on token ids."""
    if config._runs_model:
        check_resident(model, model.modules())
    if config._is_random:
        return None if is_empty(model) else random_runner(model, config.process_group)
    if config.calibration is None:
        return None
    if is_empty(model):
        raise ValueError("The model has weights on the meta device, so it cannot be calibrated. Load them first.")
    replay = config._rotation > 1 and config.dynamic_fraction < 1
    return ModelRunner(model, config.calibration, group=config.process_group, replay=replay, spread=True)


def _with_unsmoothed(measurement: Measurement, layers: Sequence[LinearLayer], config: Int8Config) -> Measurement:
    scales = {layer.name: config._layer_scales(layer.in_features) for layer in layers}
    unreached = [*measurement.unreached, *scales] if config._is_random else []
    return measurement._replace(scales=measurement.scales | scales, unreached=unreached)


def recalibrated(model: nn.Module, config: Int8Config | Int8MeasuredConfig) -> set[nn.Module]:
    """The modules whose int8 weights this config quantizes again.

    On request, that is all. Otherwise it is the static ones if any has changed, since that moves the others' inputs.
    """
    if isinstance(config, Int8Config) and not config._runs_model:
        return set()
    is_requested = isinstance(config, Int8Config) and config.recalibrate
    owners = (module for module in model.modules() if not isinstance(module, nn.Embedding))
    weights = [(module, local(weight)) for module in owners for weight in module.parameters(recurse=False)]
    int8 = [(module, weight) for module, weight in weights if isinstance(weight, Int8Weight)]
    is_stale = any(weight._is_stale for _, weight in int8)
    return {module for module, weight in int8 if is_requested or (is_stale and weight.is_static)}


def measure(
    runner: ModelRunner,
    layers: Sequence[LinearLayer],
    config: Int8Config,
    folds: Folds,
    attention: Mapping[str, Any],
    *,
    hold_out: bool = False,
) -> Measurement:
    """Choose the scales of some float layers, and of some attention modules, which are given by name.

    The result is the same for a block's layers alone as among all of the model's. No other weight is read, and the
    model's output is used only for a `dynamic_fraction` between 0 and 1.
    """
    is_real = not config._is_random  # made-up tokens may overflow fp16 where text does not
    observation = observe(
        runner, layers, attention_layers=attention, hold_out=hold_out, must_reach=is_real, must_be_finite=is_real
    )
    overflowed = [layer for name in observation.overflowed for layer in layers if layer.name == name]
    inputs = group_by_fold(observation.inputs, folds)
    layers = [layer for _, readers in inputs for layer in readers]
    names = {layer.name for layer in layers}
    scales = solve_inputs(inputs, config, folds, names if config.dynamic_fraction == 1 else ())
    scales = fit_rotated_inputs(runner, layers, scales, config)
    static = [each for each in inputs if any(scales[layer.name].input_scale is not None for layer in each.layers)]
    budget = math.floor(config.dynamic_fraction * len(layers) + 1e-9)
    if static and budget:
        dynamic = solve_inputs(static, config, folds, names)
        chosen = most_sensitive(runner, [readers for _, readers in static], (scales, dynamic), budget)
        scales |= {name: dynamic[name] for name in chosen}

    attended = {name: solve_attention(*observed) for name, observed in observation.attention.items()}
    unfolded = [layer.name for layer in unfolded_layers(layers, config, folds)]
    measurement = Measurement(scales, attended, observation.rare_experts, unfolded, observation.before_held_out)
    return _with_unsmoothed(measurement, overflowed, config)


def uncalled_layers(layers: Sequence[LinearLayer], measurement: Measurement) -> dict[str, str]:
    """The reason to skip each of these measured layers that got no scales, by name."""
    return {name: _NEVER_CALLED for layer in layers if layer.name not in measurement.scales for name in layer.names}


def _measured_config(model: nn.Module, selection: LayerSelection, measurement: Measurement) -> Int8MeasuredConfig:
    """Name the scales after every module that holds each weight, tied embeddings included."""
    scales = measurement.scales
    layers = [layer for layer in selection.layers if layer.name in scales]
    skipped = selection.skipped | uncalled_layers(selection.layers, measurement)
    by_module = {module: scales[layer.name] for layer in layers if not layer.experts for module, _ in layer.owners}
    by_name = {name: by_module[each] for name, each in model.named_modules(remove_duplicate=False) if each in by_module}
    by_name |= {name: scales[layer.name] for layer in layers for name in layer.names}
    stacks = {name: layer.transposed for layer in layers if layer.experts for name in layer.names}
    details = Details(stacks, dict(measurement.rare_experts), list(measurement.unfolded))
    return Int8MeasuredConfig(by_name, dict(measurement.attention), skipped, details)
