"""`quantize_`: calibrate, then apply and evaluate."""

from torch import nn

from ..distributed.dtensor import local
from ..integrations.accelerate import add_state_dict_hooks
from ..integrations.offloading import check_resident
from ..models.module_view import attention_layers, is_linear
from . import training  # noqa: F401  (it registers hooks)
from .calibration.apply import apply, dequantize
from .calibration.evaluate import evaluate
from .calibration.pipeline import run_calibration
from .config import Int8DynamicConfig, Int8StaticConfig
from .measured import Int8MeasuredConfig
from .report import LayerReport, Report
from .selection import FilterFn, LayerSelection, layers_to_recalibrate, select


def quantize_(
    model: nn.Module,
    config: Int8StaticConfig | Int8DynamicConfig | Int8MeasuredConfig,
    filter_fn: FilterFn | None = None,
) -> Report:
    """Quantize the weights of a model's linear layers to int8, in place. If this raises, the model is unchanged.

    Args:
        model: The model. Its modules keep their classes, and tied weights stay tied.
        config: The quantization options, or the scales that `calibrate` returned.
        filter_fn: Called as `filter_fn(module, name)` for each layer that the config selects. False leaves it float.

    Returns:
        A printable report of the quantized layers, their errors, and the layers that were skipped.
    """
    if isinstance(config, Int8MeasuredConfig):
        measured, runner = config, None
    else:
        (measured, runner), filter_fn = run_calibration(model, config, filter_fn), None
    again = layers_to_recalibrate(model, isinstance(config, Int8StaticConfig) and config.recalibrate)
    layers, skipped = _match(model, measured, filter_fn, again)
    check_resident(model, (module for layer in layers for module, _ in layer.owners))
    scales = {layer.name: measured._layers[layer.name] for layer in layers}
    before = sum(local(layer.weight).nbytes for layer in layers)
    with dequantize(layers) as rollback:
        float_weights = {layer.name: layer.weight for layer in layers}
        rollback.enter_context(apply(layers, scales))
        metrics = evaluate(runner, layers, scales, float_weights) if runner else {}
        rollback.pop_all()
    for name, attention in measured._attention.items():
        attention._apply_to(model.get_submodule(name))
    add_state_dict_hooks(model)

    rows = [
        LayerReport(name, scales[layer.name].input_scale is not None, *metrics.get(layer.name, ()))
        for layer in layers
        for name in layer.names
    ]
    return Report(rows, skipped, before, sum(local(layer.weight).nbytes for layer in layers), scales)


def _match(
    model: nn.Module, measured: Int8MeasuredConfig, filter_fn: FilterFn | None, again: set[nn.Module]
) -> LayerSelection:
    """Select the layers that have measured scales. Raise if any scales have no layer."""
    layers, skipped = select(model, (), True, filter_fn, quantize_vision=True, everything=True, again=again)
    modules = model.named_modules(remove_duplicate=False)
    known = {name for name, module in modules if is_linear(module) or isinstance(module, nn.Embedding)}
    known |= {*skipped, *(name for layer in layers for name in layer.names)}
    missing = [name for name in measured._layers if name not in known]
    if missing := missing + sorted(measured._attention.keys() - attention_layers(model).keys()):
        raise ValueError(
            f"There are scales for {missing[0]}, but this model has no such layer ({len(missing)} are missing). "
            "Pass the model as it was when calibrated, with the same wrappers, or calibrate this one."
        )
    for layer in layers:
        if layer.name not in measured._layers:
            skipped |= {name: measured._skipped.get(name, "it has no measured scales") for name in layer.names}
    return LayerSelection([layer for layer in layers if layer.name in measured._layers], skipped)
