"""Running a quantized model, to see how far each layer is from its float self and how much it clips."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ...tensors.int8.weight import Int8Weight
from ..layer_scales import LayerScales
from ..selection import Layer
from .runner import Batch, Feeder, watch_input

_COMPARED_TOKENS = 128  # of each batch

Findings = tuple[float | None, int, int]  # the relative error, the values that were clipped, and all values


def check_up(
    feeder: Feeder, batches: Iterable[Batch] | None, layers: Iterable[tuple[Layer, LayerScales, Tensor | None]]
) -> dict[str, Findings]:
    """Over `batches`, or else all of the feeder's. A layer's error is known only where its float weight is given."""
    errors: dict[str, list[Tensor]] = defaultdict(list)
    counts: dict[str, list[int]] = defaultdict(lambda: [0, 0])

    def look(layer: Layer, scales: LayerScales, float_weight: Tensor | None, x: Tensor) -> None:
        if not x.is_floating_point() or not len(rows := feeder.rows(x)):
            return
        if scales.input_scale is not None:
            codes = (scales.transform(rows) / scales.input_scale).round_() + scales.zero_point
            counts[layer.name][0] += int(((codes < -128) | (codes > 127)).sum())
        counts[layer.name][1] += rows.numel()
        if float_weight is not None:
            sample = rows[:: -(-len(rows) // _COMPARED_TOKENS)].float()
            exact, rounded = (_product(sample, weight, layer.transposed) for weight in (float_weight, layer.weight))
            errors[layer.name].append(((rounded - exact).norm(dim=1) / exact.norm(dim=1)).nan_to_num(0.0, 0.0).mean())

    with contextlib.ExitStack() as stack:
        for layer, *details in layers:
            for module in layer.modules:
                stack.enter_context(watch_input(module, functools.partial(look, layer, *details)))  # type: ignore[arg-type]
        feeder.run("Counting") if batches is None else feeder.call(batches)
    return {
        name: (float(torch.stack(errors[name]).mean()) if name in errors else None, clipped, values)
        for name, (clipped, values) in counts.items()
    }


def _product(rows: Tensor, weight: Any, transposed: bool) -> Tensor:
    weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
    weight = weight if isinstance(weight, Int8Weight) else weight.float()
    return F.linear(rows, weight.T if transposed else weight)


def count_clipped(model: nn.Module, batches: Iterable[Any], scales: dict[str, LayerScales]) -> dict[str, Findings]:
    layers = [(Layer([name], [model.get_submodule(name)], []), own, None) for name, own in scales.items()]
    return check_up(Feeder(model, batches), None, layers)
