"""The apply stage: installing int8 weights in a model, reversibly."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from torch import nn

from ..layer_scales import LayerScales, float_parameter
from ..selection import LinearLayer, is_int8


def apply(layers: Sequence[LinearLayer], scales: Mapping[str, LayerScales]) -> ExitStack:
    """Quantize each layer with the scales under its name. If this raises, the model is unchanged.

    Returns:
        A context manager that restores the float weights on exit. Its `pop_all()` keeps the int8 ones.
    """
    return _install(
        layers, [scales[layer.name].quantize(layer.name, layer.weight, layer.transposed) for layer in layers]
    )


def dequantize(layers: Sequence[LinearLayer]) -> ExitStack:
    """Give float weights to those layers that are int8, until the returned context manager exits."""
    layers = [layer for layer in layers if is_int8(layer.weight)]
    return _install(layers, [float_parameter(layer.weight) for layer in layers])


def _install(layers: Sequence[LinearLayer], weights: Sequence[nn.Parameter]) -> ExitStack:
    with ExitStack() as rollback:
        for layer, weight in zip(layers, weights, strict=True):
            for module, attribute in layer.owners:
                rollback.callback(setattr, module, attribute, getattr(module, attribute))
                setattr(module, attribute, weight)
        return rollback.pop_all()
