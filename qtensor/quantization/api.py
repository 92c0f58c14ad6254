"""`quantize_`: calibrate, then apply and evaluate."""

import warnings

from torch import nn

from ..distributed.dtensor import local
from ..models.module_view import attention_layers, is_linear
from ..models.offloading import check_resident, restore_ties, unshare_offloaded
from ..models.packed_state import add_unpack_hooks
from . import training  # noqa: F401  (it registers hooks)
from .accounting import count_parameters
from .calibration.apply import apply, dequantize, run_in_turn, weight_readers
from .calibration.evaluate import evaluate
from .calibration.pipeline import Calibration, recalibrated, run_calibration
from .config import Int8DynamicConfig, Int8StaticConfig
from .measured import Int8MeasuredConfig
from .report import Report, layer_reports
from .selection import FilterFn, LayerSelection, check_model, select


def quantize_(
    model: nn.Module,
    config: Int8StaticConfig | Int8DynamicConfig | Int8MeasuredConfig,
    filter_fn: FilterFn | None = None,
    *,
    rollback: bool = True,
) -> Report:
    """Quantize a model's linear layers and experts to int8, in place.

    Args:
        model: The model. Its modules keep their classes, tied weights stay tied, and offloaded ones stay offloaded.
        config: The quantization options, or the scales that `calibrate` returned.
        filter_fn: Called as `filter_fn(module, name)` for each layer that the config selects. False leaves it float.
        rollback: Whether the model is unchanged if this raises, which takes room for all int8 weights beside the float
            ones. False frees each float weight as it goes, and an interrupt may then leave only some layers int8.

    Returns:
        A printable report: the model's distance from its float self, the quantized layers, and what stayed float.
    """
    check_model(model)
    if isinstance(config, Int8MeasuredConfig):
        calibration = Calibration(config)
    else:
        calibration = run_calibration(model, config, filter_fn, validate=True, in_turn=not rollback)
        filter_fn = None
    measured, runner, held_out, unreached = calibration
    again = recalibrated(model, config)
    unshare_offloaded(model)
    restore_ties(model)
    layers, skipped = match_layers(model, measured, filter_fn, again)
    check_resident(model, (module for layer in layers for module, _ in layer.owners))
    scales = {layer.name: measured._layers[layer.name] for layer in layers}
    before = sum(local(layer.weight).nbytes for layer in layers)
    if held_out.is_bad:  # before any change, since a warning may be raised as an error
        warnings.warn(" ".join(held_out.describe()), stacklevel=2)
    with dequantize(layers) as undo:
        if rollback:
            float_weights = weight_readers(layers)
            undo.enter_context(apply(layers, scales))
            metrics = evaluate(runner, layers, scales, float_weights) if runner else {}
        else:
            metrics = {}
            if runner:
                metrics = run_in_turn(layers, scales, lambda: evaluate(runner, layers, scales, weight_readers(layers)))
            apply(layers, scales, rollback=False)
        undo.pop_all()
    restore_ties(model)
    for name, attention in measured._attention.items():
        attention._apply_to(model.get_submodule(name))
    add_unpack_hooks(model)

    rows = layer_reports(layers, scales, metrics)
    after = sum(local(layer.weight).nbytes for layer in layers)
    details = measured._details
    parameters = count_parameters(model, LayerSelection(layers, skipped))
    return Report(
        rows,
        skipped,
        before,
        after,
        scales,
        parameters,
        dict(details.rare_experts),
        list(details.unfolded),
        held_out,
        unsmoothed=list(unreached),
    )


def match_layers(
    model: nn.Module, measured: Int8MeasuredConfig, filter_fn: FilterFn | None, again: set[nn.Module]
) -> LayerSelection:
    """Select the layers that have measured scales. Raise if any scales have no layer."""
    layers, skipped = select(model, (), True, filter_fn, quantize_vision=True, everything=True, again=again)
    modules = model.named_modules(remove_duplicate=False)
    known = {name for name, module in modules if is_linear(module) or isinstance(module, nn.Embedding)}
    known |= {*skipped, *(name for layer in layers for name in layer.names)}
    missing = [name for name in measured._layers if name not in known]
    missing += sorted(measured._attention.keys() - attention_layers(model).keys())
    if missing:
        raise ValueError(
            f"There are scales for {missing[0]}, but this model has no such layer ({len(missing)} are missing). "
            "Pass the model as it was when calibrated, with the same wrappers, or calibrate this one."
        )
    for layer in layers:
        if layer.name not in measured._layers:
            skipped |= {name: measured._skipped.get(name, "it has no measured scales") for name in layer.names}
    return LayerSelection([layer for layer in layers if layer.name in measured._layers], skipped)
