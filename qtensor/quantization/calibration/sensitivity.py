"""What quantizing each layer alone would cost at the model's output, for all layers from a few backward passes.

A layer's own error is a poor guide: the last layer may be nearly exact, and still matter more than any other. To first
order, an error `δ` in a layer's output moves the model's by `Jδ`. A backward pass from a random direction `v` gives
every layer's `Jᵀv` at once, and the mean of `(Jᵀv · δ)²` is the cost.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import tree_leaves, tree_map_only
from ...models.probing import copy_module, floats_in, gathered
from ..layer_scales import LayerScales
from ..selection import LinearLayer
from .outputs import Outputs
from .runner import Batch, ModelRunner, gathered_copy, progress

_PROBE_TOKENS = 256  # memory grows with it: every layer's input and gradients are held
_DIRECTIONS = 4

Scales = Mapping[str, LayerScales]  # by layer name


class _Call(NamedTuple):
    arguments: Batch
    outputs: list[Tensor]
    gradients: list[list[Tensor | None]]  # of the outputs, for each direction


def most_sensitive(
    runner: ModelRunner,
    inputs: Sequence[Sequence[LinearLayer]],
    candidates: tuple[Scales, Scales],
    budget: int,
) -> list[str]:
    """Name up to `budget` layers that gain most from the second candidate. The layers of one input go together."""
    layers = [layer for readers in inputs for layer in readers]
    before, after = output_costs(runner, list(runner.recent), layers, candidates)
    chosen: list[str] = []
    for readers in sorted(inputs, key=lambda own: sum(after[each.name] - before[each.name] for each in own) / len(own)):
        if len(chosen) + len(readers) <= budget:
            chosen += [layer.name for layer in readers]
    return chosen


def output_costs(
    runner: ModelRunner,
    batches: Sequence[Batch],
    layers: Sequence[LinearLayer],
    candidates: Sequence[Scales],
) -> list[dict[str, float]]:
    """For each candidate, the cost of each of these float layers on the first batch. A tied embedding stays float."""

    def run() -> list[dict[str, float]]:
        calls = _trace(runner, [_shortened(batch) for batch in batches[:1]], layers)
        costs: list[dict[str, float]] = [{} for _ in candidates]
        for layer in progress(layers, "Finding sensitive layers"):
            for scales, own in zip(candidates, costs, strict=True):
                weight = scales[layer.name].quantize(layer.name, gathered(layer.values().detach()), layer.transposed)
                own[layer.name] = sum(_cost(layer, each, weight, calls[each]) for each in _callers(layer))
        return costs

    by_candidate = zip(*runner.on_every_rank(run), strict=True)
    return [{layer.name: sum(rank[layer.name] for rank in ranks) for layer in layers} for ranks in by_candidate]


def _callers(layer: LinearLayer) -> list[nn.Module]:
    return [layer.experts.module] if layer.experts else layer.modules


@torch.inference_mode(False)
def _trace(runner: ModelRunner, batches: Sequence[Batch], layers: Sequence[LinearLayer]) -> dict[Any, list[_Call]]:
    """Record each module's calls with their gradients. A model that autograd cannot run is recorded without them."""
    calls: dict[Any, list[_Call]] = defaultdict(list)
    generator = torch.Generator().manual_seed(0)

    def record(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        call = _Call(tree_map_only(Tensor, lambda each: gathered(each.detach()).clone(), Batch(args, kwargs)), [], [])
        calls[module].append(call)

        def keep(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point():
                call.outputs.append(tensor if tensor.requires_grad else tensor.detach().requires_grad_())
                return call.outputs[-1].clone()  # the model may change it in place
            return tensor

        return tree_map_only(Tensor, keep, output)

    def backward(output: Any) -> None:
        new = [call for own in calls.values() for call in own if not call.gradients]
        outputs = Outputs.of(output, runner)
        outputs = outputs._replace(matrices=[rows for rows in outputs.matrices if rows.requires_grad])
        recorded = [tensor for call in new for tensor in call.outputs]
        for _ in range(_DIRECTIONS if recorded and outputs.matrices else 0):
            directions = outputs.cotangents(generator)
            gradients = iter(torch.autograd.grad(outputs.matrices, recorded, directions, True, allow_unused=True))
            for call in new:
                call.gradients.append(tree_map_only(Tensor, Tensor.bfloat16, [next(gradients) for _ in call.outputs]))
        for call in new:
            call.outputs.clear()  # and with them the graph

    with contextlib.ExitStack() as hooks:
        for module in dict.fromkeys(module for layer in layers for module in _callers(layer)):
            hooks.enter_context(module.register_forward_hook(record, with_kwargs=True, prepend=True))
        batches = tree_map_only(Tensor, torch.clone, batches)
        try:
            runner.call(batches, backward, grad=True)
        except RuntimeError:  # weights made in inference mode, an op without a derivative, or no memory for the graph
            calls.clear()
            runner.call(batches)
    return calls


@torch.no_grad()
def _cost(layer: LinearLayer, module: nn.Module, weight: Tensor, calls: Sequence[_Call]) -> float:
    """The cost of giving `module` this weight. For calls without gradients, it is its own squared relative error."""
    total = 0.0
    exact = gathered_copy(module)
    original = exact.get_parameter(layer.path)
    quantized = copy_module(exact, lambda tensor: weight.to(tensor.device) if tensor is original else tensor)
    for call in calls:
        ours, theirs = (_outputs(each, call.arguments) for each in (quantized, exact))
        for index, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
            error = actual - expected
            gradients = [own[index] for own in call.gradients]
            effects = [(gathered(each) * error).sum(dim=-1) for each in gradients if each is not None]
            for effect in effects if gradients else [error.norm(dim=-1) / expected.norm(dim=-1)]:
                total += float(effect.nan_to_num(0.0, 0.0, 0.0).square().sum())
    return total


def _outputs(module: nn.Module, call: Batch) -> list[Tensor]:
    args, kwargs = tree_map_only(Tensor, torch.clone, call)
    return [tensor.float() for tensor in floats_in(module.forward(*args, **kwargs))]


def _shortened(batch: Batch) -> Batch:
    """Cut a batch to about `_PROBE_TOKENS` tokens, if dim 0 is clearly its batch dimension."""
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
    if not batch.sequences() or (tensors[0].ndim == 2 and tensors[0].is_floating_point()):
        return batch
    first = tensors[0]
    if all(each.shape == first.shape[:2] and not each.is_floating_point() for each in tensors):  # ids and their masks
        batch = tree_map_only(Tensor, lambda each: each[:, : 2 * _PROBE_TOKENS].contiguous(), batch)
    return batch.select(slice(math.ceil(_PROBE_TOKENS / max(1, first.shape[1]))))
