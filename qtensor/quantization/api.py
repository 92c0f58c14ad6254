"""`quantize_`."""

from torch import nn

from ..attention.scales import attention_layers
from ..distributed.dtensor import local
from .calibration.evaluate import check_up
from .calibration.pipeline import calibrate_with_feeder
from .config import Int8DynamicConfig, Int8StaticConfig
from .measured import Int8MeasuredConfig
from .report import LayerReport, Report
from .selection import Filter, Selection, select


def quantize_(
    model: nn.Module, config: Int8StaticConfig | Int8DynamicConfig | Int8MeasuredConfig, filter_fn: Filter | None = None
) -> Report:
    """Give the model's linear layers int8 weights, in place. If this raises, the model is as it was.

    `filter_fn(module, name)` picks among the layers that the config would quantize.
    """
    if isinstance(config, Int8MeasuredConfig):
        measured, feeder = config, None
    else:
        (measured, feeder), filter_fn = calibrate_with_feeder(model, config, filter_fn), None
    layers, skipped = _match(model, measured, filter_fn)
    scales = [measured._layers[layer.name] for layer in layers]
    floats = [layer.weight for layer in layers]
    quantized = [
        own.quantize(layer.name, layer.weight, layer.transposed) for layer, own in zip(layers, scales, strict=True)
    ]

    def install(weights: list) -> None:
        for layer, weight in zip(layers, weights, strict=True):
            for holder, attribute in layer.holders:
                setattr(holder, attribute, weight)

    try:
        install(quantized)
        findings = {} if feeder is None else check_up(feeder, feeder.recent, zip(layers, scales, floats, strict=True))
    except BaseException:
        install(floats)
        raise
    for name, attention in measured._attention.items():
        attention._apply_to(model.get_submodule(name))

    rows = [
        LayerReport(name, own.input_scale is not None, *findings.get(layer.name, (None, None, None)))
        for layer, own in zip(layers, scales, strict=True)
        for name in layer.names
    ]
    before, after = (sum(local(weight).nbytes for weight in weights) for weights in (floats, quantized))
    return Report(rows, skipped, before, after, {layer.name: own for layer, own in zip(layers, scales, strict=True)})


def _match(model: nn.Module, measured: Int8MeasuredConfig, filter_fn: Filter | None) -> Selection:
    """The model's layers that have scales."""
    layers, skipped = select(model, (), True, filter_fn)
    modules = dict(model.named_modules(remove_duplicate=False))
    known = {*skipped, *(name for layer in layers for name in layer.names)}
    missing = [
        name for name in measured._layers if name not in known and not isinstance(modules.get(name), nn.Embedding)
    ]
    if missing := missing + sorted(measured._attention.keys() - attention_layers(model).keys()):
        raise ValueError(
            f"There are scales for {missing[0]}, but this model has no such layer ({len(missing)} are missing). "
            "Pass the model as it was when calibrated, with the same wrappers, or calibrate this one."
        )
    for layer in layers:
        if layer.name not in measured._layers:
            skipped |= {name: measured._skipped.get(name, "it has no measured scales") for name in layer.names}
    return Selection([layer for layer in layers if layer.name in measured._layers], skipped)
