"""The evaluate stage: each quantized layer's error against its float weight, and how many inputs it clips."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...tensors.int8.weight import Int8Weight
from ..layer_scales import LayerScales
from ..selection import LinearLayer
from .runner import ModelRunner, watch_inputs

_COMPARED_TOKENS = 128  # of each batch


def evaluate(
    runner: ModelRunner,
    layers: Sequence[LinearLayer],
    scales: Mapping[str, LayerScales],
    float_weights: Mapping[str, Tensor] | None = None,
) -> dict[str, tuple[float | None, int, int]]:
    """Run the quantized model, and return the relative error, clipped count and value count of each layer that ran.

    With `float_weights`, this uses the runner's recent batches. Without, it uses all batches and measures no error.
    """
    errors: dict[str, list[Tensor]] = defaultdict(list)
    clipped, values = Counter[str](), Counter[str]()

    def record(layer: LinearLayer, x: Tensor) -> None:
        if not x.is_floating_point() or not len(rows := runner.token_rows(x)):
            return
        if (own := scales[layer.name]).input_scale is not None:
            codes = (own.transform(rows) / own.input_scale).round_() + own.zero_point
            clipped[layer.name] += int(((codes < -128) | (codes > 127)).sum())
        values[layer.name] += rows.numel()
        if float_weights is not None:
            sample = rows[:: -(-len(rows) // _COMPARED_TOKENS)].float()
            exact, actual = (_matmul(sample, w, layer.transposed) for w in (float_weights[layer.name], layer.weight))
            errors[layer.name].append(relative_errors(actual, exact).mean())

    with watch_inputs(layers, record):
        runner.run("Counting") if float_weights is None else runner.call(runner.recent)
    mean_errors = {name: float(torch.stack(own).mean()) for name, own in errors.items()}
    return {name: (mean_errors.get(name), clipped[name], count) for name, count in values.items()}


def relative_errors(actual: Tensor, exact: Tensor) -> Tensor:
    """The relative error of each row, or 0 where it is undefined."""
    return ((actual - exact).norm(dim=1) / exact.norm(dim=1)).nan_to_num(0.0, 0.0)


def _matmul(rows: Tensor, weight: Any, transposed: bool) -> Tensor:
    weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
    weight = weight if isinstance(weight, Int8Weight) else weight.float()
    return F.linear(rows, weight.T if transposed else weight)
