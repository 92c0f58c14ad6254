"""The evaluate stage: each quantized layer's error against its float weight, and how many inputs it clips."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.probing import gathered
from ...tensors.int8.weight import Int8Weight
from ..layer_scales import LayerScales
from ..selection import LinearLayer
from .apply import WeightReaders
from .experts import ExpertWatcher
from .outputs import relative_errors
from .runner import ModelRunner, evenly_spaced, watch_inputs

_COMPARED_TOKENS = 128  # of each batch


def evaluate(
    runner: ModelRunner,
    layers: Sequence[LinearLayer],
    scales: Mapping[str, LayerScales],
    float_weights: WeightReaders | None = None,
) -> dict[str, tuple[float | None, int, int]]:
    """Run the quantized model, and return the relative error, clipped count and value count of each layer that ran.

    With `float_weights`, this uses the runner's recent batches. Without, it uses all batches and measures no error.
    """
    errors: dict[str, list[Tensor]] = defaultdict(list)
    clipped, values = Counter[str](), Counter[str]()

    def record(layer: LinearLayer, rows: Tensor, expert: int | None) -> None:
        own = scales[layer.name].of_expert(expert)
        if own.input_scale is not None:
            codes = (own.transform(rows) / own.input_scale).round_() + own.zero_point
            clipped[layer.name] += int(((codes < -128) | (codes > 127)).sum())
        values[layer.name] += rows.numel()
        if float_weights is None:
            return
        sample = evenly_spaced(rows, _COMPARED_TOKENS).float()
        if expert is None:
            weights = [gathered(float_weights[layer.name]()), gathered(layer.values())]
        else:
            weights = [stack[expert] for stack in stacks[layer.name]]
        exact, actual = (_matmul(sample, weight, layer.transposed) for weight in weights)
        row_errors = relative_errors(actual, exact)
        errors[layer.name].append((row_errors if expert is None else row_errors[sample.any(dim=1)]).cpu())

    def record_input(layer: LinearLayer, x: Tensor) -> None:
        if x.is_floating_point() and len(rows := runner.token_rows(x)):
            record(layer, rows, None)

    watcher = ExpertWatcher(runner, layers, record, float_weights=float_weights)
    stacks = watcher.weights  # `record` must not refer to the watcher: that cycle would keep the float weights alive
    with watch_inputs(layers, record_input), watcher.watching():
        if float_weights is None:
            runner.run("Counting")
        else:
            runner.call(runner.recent)
    mean_errors = {name: float(torch.cat(own).mean().nan_to_num(0.0)) for name, own in errors.items()}
    return {name: (mean_errors.get(name), clipped[name], count) for name, count in values.items()}


def _matmul(rows: Tensor, weight: Any, transposed: bool) -> Tensor:
    weight = weight.to(rows.device) if isinstance(weight, Int8Weight) else weight.to(rows.device, torch.float32)
    return F.linear(rows, weight.T if transposed else weight)
