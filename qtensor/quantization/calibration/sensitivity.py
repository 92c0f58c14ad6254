"""Choosing the layers that get per-token scales, by quantizing the readers of each input in turn.

A layer's own error is a poor guide: the last layer may be nearly exact, and still matter more than any other.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..._compat import tree_leaves, tree_map_only
from ...distributed.ranks import on_every_rank
from ..config import Int8StaticConfig
from ..layer_scales import LayerScales
from ..selection import LinearLayer
from .apply import apply
from .evaluate import relative_errors
from .runner import Batch, ModelRunner, progress

_PROBE_TOKENS = 256


class DynamicCandidate(NamedTuple):
    """Layers that share an input, and so become dynamic together, with the scales that they would then have."""

    layers: list[LinearLayer]
    scales: LayerScales
    noise_reduction: float


def most_sensitive(
    runner: ModelRunner, candidates: list[DynamicCandidate], static: Mapping[str, LayerScales], config: Int8StaticConfig
) -> list[DynamicCandidate]:
    """Return the candidates that gain most per layer over their `static` scales, within `dynamic_fraction`."""
    if config.dynamic_fraction == 1:
        return candidates
    budget = math.floor(config.dynamic_fraction * sum(len(each.layers) for each in candidates) + 1e-9)
    if not budget:
        return []
    by_rank = on_every_rank(lambda: _output_errors(runner, candidates, static), config.process_group)
    errors = map(sum, zip(*by_rank, strict=True))
    gains = [error * each.noise_reduction / len(each.layers) for error, each in zip(errors, candidates, strict=True)]
    chosen = []
    for _, each in sorted(zip(gains, candidates, strict=True), key=lambda pair: (-pair[0], -pair[1].noise_reduction)):
        if len(each.layers) <= budget:
            chosen.append(each)
            budget -= len(each.layers)
    return chosen


def _output_errors(
    runner: ModelRunner, candidates: Sequence[DynamicCandidate], static: Mapping[str, LayerScales]
) -> list[float]:
    """The error of the model's output when each candidate alone is quantized. A tied embedding stays float."""
    if not runner.recent:
        return [0.0] * len(candidates)
    batch = _first_sequences(runner.recent[0])
    exact: list[Any] = []
    errors: list[float] = []
    runner.call([batch], exact.append)
    for layers, *_ in progress(candidates, "Finding sensitive layers"):
        with apply([layer._replace(owners=[(own, "weight") for own in layer.modules]) for layer in layers], static):
            runner.call([batch], lambda output: errors.append(_distance(output, exact[0], runner)))
    return errors


def _first_sequences(batch: Batch) -> Batch:
    """Shorten a batch to about `_PROBE_TOKENS` tokens, if dim 0 is clearly its batch dimension."""
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
    if not tensors or any(type(tensor) is not Tensor or tensor.shape[:1] != tensors[0].shape[:1] for tensor in tensors):
        return batch
    first = tensors[0]
    if first.ndim < 2 or (first.ndim == 2 and first.is_floating_point()):
        return batch
    rows = math.ceil(_PROBE_TOKENS / max(1, first.shape[1]))
    return tree_map_only(Tensor, lambda tensor: tensor[:rows], batch)


def _distance(output: Any, exact: Any, runner: ModelRunner) -> float:
    """The KL divergence of the logits or, for a model without logits, the relative squared error of its outputs."""
    if isinstance(logits := getattr(exact, "logits", None), Tensor) and logits.ndim > 1 and logits.shape[-1] > 1:
        actual, expected = (runner.token_rows(each.logits).float().log_softmax(dim=1) for each in (output, exact))
        return float(F.kl_div(actual, expected, reduction="batchmean", log_target=True).nan_to_num(0.0))
    distance = 0.0
    for actual, expected in zip(tree_leaves(output), tree_leaves(exact), strict=True):
        if isinstance(actual, Tensor) and actual.is_floating_point() and actual.ndim and actual.numel():
            errors = relative_errors(runner.token_rows(actual).float(), runner.token_rows(expected).float())
            distance += float(errors.square().mean().nan_to_num(0.0))
    return distance
