"""The apply stage: installing int8 weights in a model, reversibly."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import Tensor, nn

from ...models.offloading import replace_weight, store_like, value_reader, weight_restorer
from ..layer_scales import LayerScales, float_parameter, full_weight
from ..selection import LinearLayer, is_int8

Result = TypeVar("Result")
WeightReaders = Mapping[str, Callable[[], Tensor]]  # by layer name


def weight_readers(layers: Sequence[LinearLayer]) -> WeightReaders:
    """Functions that give the layers' present weights, even once those are replaced. An offloaded one stays so."""
    return {layer.name: value_reader(layer.modules[0], layer.attribute) for layer in layers}


def apply(layers: Sequence[LinearLayer], scales: Mapping[str, LayerScales], *, rollback: bool = True) -> ExitStack:
    """Quantize each layer with the scales under its name. An offloaded weight stays where it is kept.

    With `rollback`, the model is unchanged if this raises. Without, each float weight is freed as it is replaced.

    Returns:
        A context manager that restores the float weights on exit, if they were kept.
        Its `pop_all()` keeps the int8 ones.
    """
    if rollback:
        return _install(layers, [store_like(layer.owners, _quantized(layer, scales)) for layer in layers])
    for layer in layers:  # what can be found wrong cheaply is found before any change
        weight = full_weight(layer.name, layer.weight)
        scales[layer.name].quantize(layer.name, torch.empty_like(weight, device="meta"), layer.transposed)
        del weight
    for layer in layers:
        _install([layer], [store_like(layer.owners, _quantized(layer, scales))])
    return ExitStack()


def run_in_turn(
    layers: Sequence[LinearLayer], scales: Mapping[str, LayerScales], action: Callable[[], Result]
) -> Result:
    """Run `action`, with each layer quantized by these scales only while it is called. This takes no memory."""
    restorers = {layer.name: [weight_restorer(*owner) for owner in layer.owners] for layer in layers}
    cleanups = [restore for own in restorers.values() for restore in own]

    def enter(layer: LinearLayer, *_: object) -> None:
        weight = _quantized(layer, scales)
        for module, attribute in layer.owners:
            replace_weight(module, attribute, weight)

    def leave(layer: LinearLayer, *_: object) -> None:
        _call_each(restorers[layer.name])

    try:
        for layer in layers:
            for module in [layer.experts.module] if layer.experts else dict(layer.owners):
                cleanups.append(module.register_forward_pre_hook(functools.partial(enter, layer), prepend=True).remove)
                cleanups.append(module.register_forward_hook(functools.partial(leave, layer)).remove)
        result = action()
        _call_each(cleanups)
    except BaseException:  # also a Ctrl-C in the middle of cleaning up
        _call_each(cleanups)
        raise
    return result


def _call_each(functions: Iterable[Callable[[], None]]) -> None:
    for function in functions:
        function()


def dequantize(layers: Sequence[LinearLayer]) -> ExitStack:
    """Give float weights to those layers that are int8, until the returned context manager exits."""
    layers = [layer for layer in layers if is_int8(layer.weight)]
    return _install(layers, [float_parameter(layer.values()) for layer in layers])


def _quantized(layer: LinearLayer, scales: Mapping[str, LayerScales]) -> nn.Parameter:
    return scales[layer.name].quantize(layer.name, layer.values(), layer.transposed)


def _install(layers: Iterable[LinearLayer], weights: Iterable[nn.Parameter]) -> ExitStack:
    with ExitStack() as rollback:
        for layer, weight in zip(layers, weights, strict=True):
            for module, attribute in layer.owners:
                rollback.callback(weight_restorer(module, attribute))  # first, in case of a Ctrl-C
                replace_weight(module, attribute, weight)
        return rollback.pop_all()
