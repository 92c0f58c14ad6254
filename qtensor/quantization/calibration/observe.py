"""The observe stage: from batches to the statistics of each distinct input, with the layers that read it."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import TorchFunctionMode

from ..._compat import tree_leaves
from ...attention.rotary import watch_rotary
from ...distributed.ranks import on_every_rank
from ...integrations.transformers import watch_attention
from ...models.module_view import attention_layers, head_mesh
from ..layer_scales import LayerScales
from ..selection import LinearLayer
from .runner import ModelRunner, watch_inputs
from .statistics import InputStatistics


class ObservedInput(NamedTuple):
    statistics: InputStatistics
    layers: list[LinearLayer]


class _Update(NamedTuple):
    """One update of running statistics, which the next reader of the same input can reuse."""

    rows: Tensor  # a copy, since the model may change the input in place
    transform: LayerScales | None
    before: InputStatistics | None
    after: InputStatistics


class _InputObserver:
    """Keeps running statistics by layer name. Layers share one object for as long as their inputs are equal.

    Inputs are compared by value: wrappers and DTensor hand each reader a different object, and inference tensors
    have no version counter that would reveal an in-place change.
    """

    def __init__(self, runner: ModelRunner, transforms: Mapping[str, LayerScales]) -> None:
        self.statistics: dict[str, InputStatistics] = {}
        self._runner, self._transforms = runner, transforms
        self._latest: dict[tuple[int, torch.device], _Update] = {}  # by the input's width and device

    def record(self, layer: LinearLayer, x: Tensor) -> None:
        if not x.is_nested and x.shape[-1:] != (layer.in_features,):  # a nested tensor has no shape
            raise ValueError(
                f"{layer.label} takes {layer.in_features} input features, but was given shape {list(x.shape)}.\n"
                "Fix the batch, or list the layer in skip= if it reshapes its input."
            )
        if not len(rows := self._runner.token_rows(x)):
            return
        transform, before = self._transforms.get(layer.name), self.statistics.get(layer.name)
        last = self._latest.get(key := (layer.in_features, rows.device))
        if not (last and last.transform is transform and last.before is before and torch.equal(last.rows, rows)):
            new = InputStatistics.of(transform.transform(rows) if transform else rows)
            self._latest[key] = _Update(rows.clone(), transform, before, before.merge(new) if before else new)
        self.statistics[layer.name] = self._latest[key].after

    def on_cpu(self) -> dict[str, list[Tensor]]:
        """The statistics as plain lists that can be sent to other ranks. Shared ones stay shared."""
        distinct = {id(each): each for each in self.statistics.values()}
        lists = {key: [field.cpu() for field in each] for key, each in distinct.items()}
        return {name: lists[id(each)] for name, each in self.statistics.items()}


class _WeightReads(TorchFunctionMode):
    """Records the layers whose weight goes into an op. Reading its dtype or shape does not count."""

    def __init__(self, layers: Sequence[LinearLayer]) -> None:
        self.names: set[str] = set()
        self._watched = {id(layer.weight): layer.name for layer in layers}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_read = function is not F.embedding  # a lookup in a tied embedding is no use of the head
        if is_read and any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            self.names |= {self._watched[id(leaf)] for leaf in tree_leaves((args, kwargs)) if id(leaf) in self._watched}
        return result


class AttentionObserver:
    """Keeps the running maxima of what each layer passes to its attention function, with or without a cache."""

    def __init__(self, runner: ModelRunner) -> None:
        self.layers, self._runner = attention_layers(runner.model), runner
        self.peaks: dict[str, list[Tensor]] = {}  # of queries, keys and values, each [heads, head dim]
        self.partners: dict[str, Tensor] = {}  # of each key channel in the rotary embedding
        if not self.layers or not all(hasattr(layer, "config") for layer in self.layers.values()):
            raise ValueError(
                f"kv_cache=True needs a transformers decoder, and this {type(runner.model).__name__} has no such "
                "attention layer. Leave it out, or pass the tensors to a ScaleRecorder."
            )

    def merge(self, by_rank: Sequence[tuple[dict[str, list[Tensor]], dict[str, Tensor]]]) -> None:
        """Replace `peaks` with the maxima over all ranks, on the CPU, and `partners` with those of any rank."""
        self.partners = {name: each for _, partners in by_rank for name, each in partners.items()}
        for name in self.layers:
            if not (parts := [peaks[name] for peaks, _ in by_rank if name in peaks]):
                raise ValueError(
                    f"{name} never reached transformers' attention interface during calibration, so its keys and "
                    "values were not seen. Add batches that reach it, or leave out kv_cache=True."
                )
            self.peaks[name] = [torch.stack(kind).amax(dim=0).cpu() for kind in zip(*parts, strict=True)]
            if not all(peak.isfinite().all() for peak in self.peaks[name]):
                raise ValueError(f"{name} was given inf or NaN during calibration. Remove the batch that causes it.")

    def record(self, name: str, *tensors: Tensor) -> None:
        peaks, mesh = [], head_mesh(self.layers[name])
        for tensor in tensors:  # [batch, heads, tokens, head dim]
            if not len(rows := self._runner.token_rows(tensor.transpose(1, 2).flatten(2))):
                return
            peak = rows.abs().amax(dim=0).float().view(tensor.shape[1], tensor.shape[3])
            if mesh is not None and not isinstance(tensor, DTensor):
                peak = DTensor.from_local(peak, mesh, [Shard(0)]).full_tensor()
            peaks.append(peak)
        self.peaks[name] = list(map(torch.maximum, self.peaks.get(name, peaks), peaks))


def observe(
    runner: ModelRunner,
    layers: Sequence[LinearLayer],
    group: ProcessGroup | None,
    *,
    attention: AttentionObserver | None = None,
    transforms: Mapping[str, LayerScales] | None = None,
) -> list[ObservedInput]:
    """Make one pass over the batches on every rank of `group`, and merge the ranks' statistics.

    Layers whose weight the model reads without calling them are left out. `attention` observes the same pass.
    With `transforms`, inputs are observed after their smoothing and rotation.
    """

    def run() -> tuple[int, dict[str, list[Tensor]], Any]:
        observer = _InputObserver(runner, transforms or {})
        watching = watch_attention(attention.layers, attention.record) if attention else contextlib.nullcontext()
        rotary = watch_rotary(attention.layers, attention.partners) if attention else contextlib.nullcontext()
        with rotary, watch_inputs(layers, observer.record), watching:
            runner.run("Calibrating, rotated" if transforms else "Calibrating")
        return runner.batch_count, observer.on_cpu(), attention and (attention.peaks, attention.partners)

    counts, by_rank, peaks = zip(*on_every_rank(run, group), strict=True)
    if not any(counts):
        raise ValueError("calibration gave no batches. If it is an exhausted generator, pass a new one, or a list.")
    if uncalled := [layer for layer in layers if not any(layer.name in rank for rank in by_rank)]:
        _check_read(runner, uncalled, group)
    inputs = _merge_ranks([layer for layer in layers if any(layer.name in rank for rank in by_rank)], by_rank)
    if attention:
        attention.merge(peaks)
    return inputs


def _check_read(runner: ModelRunner, uncalled: Sequence[LinearLayer], group: ProcessGroup | None) -> None:
    """Raise unless the model computes with these layers' weights, as Mamba does with `dt_proj.weight`."""

    def run() -> set[str]:
        with _WeightReads(uncalled) as reads:
            runner.call(runner.recent)
        return reads.names

    read = set().union(*on_every_rank(run, group))
    if unused := [layer.label for layer in uncalled if layer.name not in read]:
        them = "it" if len(unused) == 1 else "them"
        raise ValueError(
            f"{', '.join(unused)} saw no input during calibration.\n"
            f"Add batches that reach {them}, or list {them} in skip=."
        )


def _merge_ranks(layers: Sequence[LinearLayer], by_rank: Sequence[dict[str, list[Tensor]]]) -> list[ObservedInput]:
    """Merge the ranks' statistics, and group the layers by their ranges.

    Equal ranges identify a shared input however the model is wrapped or sharded, even if its readers run far apart.
    """
    inputs: dict[bytes, ObservedInput] = {}
    non_finite = {}
    for layer in layers:
        parts = [InputStatistics(*rank[layer.name]) for rank in by_rank if layer.name in rank]
        merged = functools.reduce(InputStatistics.merge, parts)
        if not merged.is_finite:
            non_finite[layer.name] = layer
        ranges = torch.cat([merged.low, merged.high]).numpy().tobytes()
        inputs.setdefault(ranges, ObservedInput(merged, [])).layers.append(layer)
    for name in (name for rank in by_rank for name in rank if name in non_finite):  # the first to run is the cause
        raise ValueError(
            f"{non_finite[name].label} was given inf or NaN during calibration.\n"
            "Remove the batch that holds or causes it, or run the model in bf16 or fp32."
        )
    return list(inputs.values())
