"""The ops of whole int8 layers. Compiled graphs call them for every token, so they repeat planned launches."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backend import kernel, planner
from ..kernels.activations import LAYER_TENSORS, MAX_SIBLINGS, ActivationQuantizer, LinearOperands
from .launch_cache import LaunchCache, needed_no_copy
from .library import FLOAT_DTYPES, PLAIN_TYPES, define
from .linear import QUANTIZER_SCHEMA, WEIGHT_SCHEMA, validate_input, validate_weight

_launches = LaunchCache(capacity=1 << 14, depth=4)  # by the address of the first layer's codes


def _fake_output(x: Tensor, codes: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


@define(
    f"int8_linear(Tensor x, {QUANTIZER_SCHEMA}, {WEIGHT_SCHEMA}) -> Tensor",
    lambda x, *operands: _fake_output(x, operands[-3]),
)
def int8_linear(x: Tensor, smoothing: Tensor, rotation: int, *operands: Any) -> Tensor:
    input_scale, zero_point, codes, scale, bias = operands
    return _run(x, [rotation], (codes, scale, smoothing, input_scale, zero_point, bias))[0]


@define(
    "int8_linears(Tensor x, int[] rotations, Tensor?[] tensors) -> Tensor[]",
    lambda x, rotations, tensors: [_fake_output(x, codes) for codes in tensors[::LAYER_TENSORS]],
)
def int8_linears(x: Tensor, rotations: list[int], tensors: Sequence[Any]) -> list[Tensor]:
    """Apply sibling layers to one input. `tensors` has each layer's `LinearOperands.tensors` in turn."""
    if not 0 < len(rotations) <= MAX_SIBLINGS or len(tensors) != LAYER_TENSORS * len(rotations):
        raise ValueError(f"There must be 1 to {MAX_SIBLINGS} rotations, and {LAYER_TENSORS} tensors for each.")
    return _run(x, rotations, tensors)


def _run(x: Tensor, rotations: list[int], tensors: Sequence[Any]) -> list[Tensor]:
    key = _address(tensors[0])
    bound = [each for each in tensors if each is not None]
    settings = rotations, [each is None for each in tensors]
    launch = _launches.get(key, settings, bound, (x,))
    if launch is not None:
        return launch(x, tensors)
    given = [LinearOperands.of(each, tensors[LAYER_TENSORS * i :]) for i, each in enumerate(rotations)]
    inputs, layers = zip(*(_validate(x, layer) for layer in given), strict=True)
    validated = itertools.chain(inputs[:1], *(layer.tensors for layer in layers))
    plan = planner("int8_linears", x.device.type)
    if plan and needed_no_copy(validated, (x, *tensors)):
        launch = plan(x, layers)
    if launch is None:
        with torch.no_grad():
            return [kernel("int8_linear", x.device.type)(inputs[0], *layer) for layer in layers]
    _launches.put(key, settings, bound, (x,), launch)
    return launch(x, tensors)


def _address(codes: Any) -> int:
    return codes.data_ptr() if codes is not None and codes.layout is torch.strided else 0


def _validate(x: Tensor, layer: LinearOperands) -> tuple[Tensor, LinearOperands]:
    if any(each is None for each in (layer.codes, layer.scale, layer.quantizer.smoothing)):
        raise ValueError("A layer's codes, scale and smoothing must be tensors, not None.")
    x, quantizer = validate_input(x, layer.quantizer)
    return x, LinearOperands(quantizer, *validate_weight(x, *layer[1:]))


def plan_int8_linear(
    x: Tensor,
    quantizer: ActivationQuantizer,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    cast: torch.dtype | None = None,
) -> Callable[..., Tensor] | None:
    """Return the layer as a function of x and `LinearOperands.tensors`, or None if the call must go through the op.

    A backend may specialize its kernel for these operands, and the function keeps none of them alive.
    It first converts x to `cast`, if that is given.
    """
    layer = LinearOperands(quantizer, codes, scale, bias)
    operands = [each for each in (x, *layer.tensors) if each is not None]
    if any(type(each) not in PLAIN_TYPES or each.is_nested or each.is_meta for each in operands) or not x.ndim:
        return None
    if x.dtype not in FLOAT_DTYPES or not 0 < x.shape[-1] == codes.shape[1]:
        return None
    validated_x, validated = _validate(x, layer)
    if not needed_no_copy((validated_x, *validated.tensors), (x, *layer.tensors)):
        return None
    if cast is None or cast == x.dtype:
        return _plan_layer(x, layer)
    plan = planner("cast_int8_linear", x.device.type)
    if launch := plan and plan(x, cast, layer):
        return launch
    on_copy = _plan_layer(x.to(cast), layer)
    return lambda x, *tensors: on_copy(x.to(dtype=cast), *tensors)


def _plan_layer(x: Tensor, layer: LinearOperands) -> Callable[..., Tensor]:
    plan, run = planner("int8_linear", x.device.type), kernel("int8_linear", x.device.type)
    rotation = layer.quantizer.rotation
    return (plan and plan(x, *layer)) or (lambda x, *tensors: run(x, *LinearOperands.of(rotation, tensors)))
