"""The apply stage: installing int8 weights in a model, reversibly."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ...models.offloading import replace_weight, store_like, value_reader
from ..layer_scales import LayerScales, float_parameter, full_weight
from ..selection import LinearLayer, is_int8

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


def apply_in_turn(layers: Sequence[LinearLayer], scales: Mapping[str, LayerScales]) -> ExitStack:
    """Make each layer int8 only while it is called, until the returned context manager exits. This takes no memory."""

    def enter(layer: LinearLayer, installed: ExitStack, *_: object) -> None:
        installed.enter_context(_install([layer], [_quantized(layer, scales)]))

    with ExitStack() as hooks:
        for layer in layers:
            for module in [layer.experts.module] if layer.experts else dict(layer.owners):
                installed = hooks.enter_context(ExitStack())
                before = functools.partial(enter, layer, installed)
                hooks.enter_context(module.register_forward_pre_hook(before, prepend=True))
                hooks.enter_context(module.register_forward_hook(lambda *_, own=installed: own.close()))
        return hooks.pop_all()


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
                rollback.callback(replace_weight(module, attribute, weight))
        return rollback.pop_all()
