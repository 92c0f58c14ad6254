"""The apply stage: installing int8 weights in a model, reversibly."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from ..layer_scales import LayerScales
from ..selection import LinearLayer


def apply(layers: Sequence[LinearLayer], scales: Mapping[str, LayerScales]) -> ExitStack:
    """Quantize each layer with the scales under its name. If this raises, the model is unchanged.

    Returns:
        A context manager that restores the float weights on exit. Its `pop_all()` keeps the int8 ones.
    """
    weights = [scales[layer.name].quantize(layer.name, layer.weight, layer.transposed) for layer in layers]
    with ExitStack() as rollback:
        for layer, weight in zip(layers, weights, strict=True):
            for module, attribute in layer.owners:
                rollback.callback(setattr, module, attribute, getattr(module, attribute))
                setattr(module, attribute, weight)
        return rollback.pop_all()
