"""Finding the layers whose static scales cost the model most, by quantizing them in turn.

A layer's own error is a poor guide: the last one may be nearly exact, and still matter more than any other.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...distributed.ranks import on_every_rank
from ..calibration.runner import Batch, Feeder, progress
from ..config import Int8StaticConfig
from ..layer_scales import LayerScales
from ..selection import Layer

_PROBE_TOKENS = 256


class Candidate(NamedTuple):
    """Layers that read one tensor, and so are static or dynamic together."""

    layers: list[Layer]
    static: LayerScales
    dynamic: LayerScales
    relief: float  # the share of their noise that per-token scales are expected to remove


def most_sensitive(
    model: nn.Module, feeder: Feeder, candidates: Sequence[Candidate], config: Int8StaticConfig
) -> list[Candidate]:
    """Those that gain most for each layer, as far as `dynamic_fraction` allows."""
    if config.dynamic_fraction == 1:
        return list(candidates)
    allowance = math.floor(config.dynamic_fraction * sum(len(each.layers) for each in candidates) + 1e-9)
    if not allowance:
        return []
    by_rank = on_every_rank(lambda: _damages(model, feeder, candidates), config.process_group)
    gains = [sum(damages) * each.relief / len(each.layers) for each, *damages in zip(candidates, *by_rank, strict=True)]
    chosen = []
    for _, candidate in sorted(zip(gains, candidates, strict=True), key=lambda pair: (-pair[0], -pair[1].relief)):
        if len(candidate.layers) <= allowance:
            chosen.append(candidate)
            allowance -= len(candidate.layers)
    return chosen


def _damages(model: nn.Module, feeder: Feeder, candidates: Sequence[Candidate]) -> list[float]:
    if not feeder.recent:
        return [0.0] * len(candidates)
    batch, outputs = _first_rows(feeder.recent[0]), []

    def run() -> Any:
        with model.register_forward_hook(lambda module, args, output: outputs.append(output)):
            feeder.call([batch])
        return outputs.pop()

    exact, damages = run(), []
    for layers, static, *_ in progress(candidates, "Finding sensitive layers"):
        floats = [layer.weight for layer in layers]
        try:
            for layer in layers:
                _hold(layer, static.quantize(layer.name, layer.weight, layer.transposed))
            damages.append(_distance(run(), exact, feeder))
        finally:
            for layer, weight in zip(layers, floats, strict=True):
                _hold(layer, weight)
    return damages


def _hold(layer: Layer, weight: Tensor) -> None:
    for module in layer.modules:
        module.weight = weight


def _first_rows(batch: Batch) -> Batch:
    """A few sequences of it, if it is clear that its first dimension counts them."""
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
    if not tensors or any(type(tensor) is not Tensor or tensor.shape[:1] != tensors[0].shape[:1] for tensor in tensors):
        return batch
    first = tensors[0]
    if first.ndim < 2 or (first.ndim == 2 and first.is_floating_point()):
        return batch
    rows = math.ceil(_PROBE_TOKENS / max(1, first.shape[1]))
    return tree_map_only(Tensor, lambda tensor: tensor[:rows], batch)


def _distance(output: Any, exact: Any, feeder: Feeder) -> float:
    """The KL divergence of logits, or else the relative squared error of whatever the model returns."""
    if isinstance(logits := getattr(exact, "logits", None), Tensor) and logits.ndim > 1 and logits.shape[-1] > 1:
        ours, theirs = (feeder.rows(each.logits).float().log_softmax(dim=1) for each in (output, exact))
        return float(F.kl_div(ours, theirs, reduction="batchmean", log_target=True).nan_to_num(0.0))
    distance = 0.0
    for ours, theirs in zip(tree_leaves(output), tree_leaves(exact), strict=True):
        if isinstance(ours, Tensor) and ours.is_floating_point() and ours.ndim and ours.numel():
            ours, theirs = feeder.rows(ours).float(), feeder.rows(theirs).float()
            distance += float(
                ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).nan_to_num(0.0, 0.0).square().mean().nan_to_num(0.0)
            )
    return distance
