"""The observe stage: from batches to the statistics of each distinct input, with the layers that read it."""

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...models.probing import tensors_in
from ..layer_scales import LayerScales
from ..selection import LinearLayer
from .attention import AttentionObserver
from .experts import FEW_TOKENS, ExpertWatcher, listed_experts, stacked_name
from .runner import RECENT_BATCHES, ModelRunner, watch_inputs
from .statistics import InputStatistics

# A layer's name, the expert if each has its own input, and whether the tokens were extra ones.
_Key = tuple[str, int | None, bool]


class ObservedInput(NamedTuple):
    statistics: InputStatistics | list[InputStatistics]  # a list if each expert of a stack has its own input
    layers: list[LinearLayer]


class Observation(NamedTuple):
    inputs: list[ObservedInput]
    attention: dict[str, tuple[list[Tensor], Tensor]]  # each layer's peaks and rotary partners
    rare_experts: dict[str, int]  # the number of tokens, by name
    before_held_out: list[ObservedInput]  # without the batches `runner.held_out`; empty if no rank has any
    overflowed: list[str]  # the layers that were given inf or NaN, in the order that they ran


class _Update(NamedTuple):
    """One update of running statistics, which the next reader of the same input can reuse."""

    rows: Tensor  # a copy, since the model may change the input in place
    transform: LayerScales | None
    before: InputStatistics | None
    after: InputStatistics


class _InputObserver:
    """Keeps running statistics. Layers share one object for as long as their inputs are equal.

    Inputs are compared by value: wrappers and DTensor hand each reader a different object, and inference tensors
    have no version counter that would reveal an in-place change.
    """

    def __init__(
        self, runner: ModelRunner, layers: Sequence[LinearLayer], transforms: Mapping[str, LayerScales]
    ) -> None:
        self.experts = ExpertWatcher(runner, layers, self._add, route_extra=True)
        self._runner, self._transforms = runner, transforms
        self._statistics: dict[_Key, InputStatistics] = {}
        self._latest: dict[tuple[int, torch.device], _Update] = {}  # by the input's width and device
        self._history: deque[tuple[dict[_Key, InputStatistics], dict[str, int]]] = deque([({}, {})], RECENT_BATCHES + 1)

    def record(self, layer: LinearLayer, x: Tensor) -> None:
        if not x.is_nested and x.shape[-1:] != (layer.in_features,):  # a nested tensor has no shape
            raise ValueError(
                f"{layer.label} takes {layer.in_features} input features, but was given shape {list(x.shape)}.\n"
                "Fix the batch, or list the layer in skip= if it reshapes its input."
            )
        rows = self._runner.token_rows(x)
        if len(rows):
            self._add(layer, rows, None)

    def end_batch(self, _: Any) -> None:
        self.experts.run_rare_listed()
        self._history.append((dict(self._statistics), dict(self.experts.tokens)))

    def on_cpu(self, without: int) -> tuple[dict[_Key, list[Tensor]], dict[str, int], dict[str, str]]:
        """What was seen before the last `without` batches, as plain values for other ranks. Shared ones stay shared."""
        statistics, tokens = self._history[-1 - without] if without else (self._statistics, dict(self.experts.tokens))
        distinct = {id(each): each for each in statistics.values()}
        lists = {key: [field.cpu() for field in each] for key, each in distinct.items()}
        return {key: lists[id(each)] for key, each in statistics.items()}, tokens, self.experts.token_readers

    def _add(self, layer: LinearLayer, rows: Tensor, expert: int | None) -> None:
        if layer.stack and layer.stack.reads_tokens:
            if self.experts.is_extra:
                return
            expert = None
        key = layer.name, expert, self.experts.is_extra
        transform = self._transforms.get(layer.name)
        before = self._statistics.get(key)
        kind = layer.in_features, rows.device
        last = self._latest.get(kind)
        may_reuse = last and expert is None and last.transform is transform and last.before is before
        if not (last and may_reuse and torch.equal(last.rows, rows)):
            new = InputStatistics.of(transform.of_expert(expert).transform(rows) if transform else rows)
            self._latest[kind] = _Update(rows.clone(), transform, before, before.merge(new) if before else new)
        self._statistics[key] = self._latest[kind].after


class _WeightReads(TorchFunctionMode):
    """Records the layers whose weight goes into an op. Reading its dtype or shape does not count."""

    def __init__(self, layers: Sequence[LinearLayer]) -> None:
        self.names: set[str] = set()
        self._watched = {id(layer.weight): layer.name for layer in layers}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is not F.embedding and tensors_in(result):  # a lookup in a tied embedding is no use of the head
            self.names |= {self._watched[id(each)] for each in tensors_in((args, kwargs)) if id(each) in self._watched}
        return result


def observe(
    runner: ModelRunner,
    layers: Sequence[LinearLayer],
    *,
    attention_layers: Mapping[str, Any] = {},
    transforms: Mapping[str, LayerScales] = {},
    hold_out: bool = False,
    must_reach: bool = True,
    must_be_finite: bool = True,
) -> Observation:
    """Make one pass over the batches on every rank, and merge the ranks' statistics.

    Layers whose weight the model reads without calling them are left out, and so are all unreached ones unless
    `must_reach`, and those that see inf or NaN unless `must_be_finite`. With `transforms`, inputs are observed after
    their smoothing and rotation. With `hold_out`, the result also has the statistics as they were before the runner's
    held-out batches.
    """
    attention = AttentionObserver(runner, attention_layers)

    def run() -> tuple[Any, ...]:
        observer = _InputObserver(runner, layers, transforms)
        with attention.watching(), observer.experts.watching(), watch_inputs(layers, observer.record):
            runner.run("Calibrating, rotated" if transforms else "Calibrating", observer.end_batch)
        earlier = observer.on_cpu(len(runner.held_out)) if hold_out and runner.held_out else None
        return runner.batch_count, observer.on_cpu(0), earlier, (attention.peaks, attention.partners)

    counts, by_rank, earlier, peaks = zip(*runner.on_every_rank(run), strict=True)
    if not any(counts):
        raise ValueError("calibration gave no batches. If it is an exhausted generator, pass a new one, or a list.")
    overflowed = _overflowed(by_rank)
    if overflowed and must_be_finite:
        first = next(layer for layer in layers if layer.name == overflowed[0])
        raise ValueError(
            f"{first.label} was given inf or NaN during calibration.\n"
            "Remove the batch that holds or causes it, or run the model in bf16 or fp32."
        )
    layers = [layer for layer in layers if layer.name not in overflowed]
    inputs, rare_experts = _merge_ranks(runner, layers, by_rank)
    reached = {layer.name for _, readers in inputs for layer in readers}
    uncalled = [layer for layer in layers if layer.name not in reached]
    if must_reach and uncalled:
        _check_read(runner, uncalled)
    kept = [part or whole for part, whole in zip(earlier, by_rank, strict=True)]
    before_held_out = _merge_ranks(runner, layers, kept)[0] if any(earlier) else []
    return Observation(inputs, attention.merge(peaks), rare_experts, before_held_out, overflowed)


def unused_layers(runner: ModelRunner, uncalled: Sequence[LinearLayer]) -> list[LinearLayer]:
    """Those of these layers whose weights the model does not compute with, as Mamba does with `dt_proj.weight`."""

    def run() -> set[str]:
        with _WeightReads(uncalled) as reads:
            runner.call(runner.recent)
        return reads.names

    read = set().union(*runner.on_every_rank(run)) if uncalled else set()
    return [layer for layer in uncalled if layer.name not in read]


def _check_read(runner: ModelRunner, uncalled: Sequence[LinearLayer]) -> None:
    unused = [layer.label for layer in unused_layers(runner, uncalled)]
    if unused:
        them = "it" if len(unused) == 1 else "them"
        raise ValueError(
            f"{', '.join(unused)} saw no input during calibration.\n"
            f"Calibrate on data that reaches {them}, or list {them} in skip=."
        )


def _overflowed(by_rank: Sequence[Any]) -> list[str]:
    seen = (item for statistics, *_ in by_rank for item in statistics.items())
    return list(dict.fromkeys(key[0] for key, fields in seen if not all(field.isfinite().all() for field in fields)))


def _merge_ranks(
    runner: ModelRunner, layers: Sequence[LinearLayer], by_rank: Sequence[Any]
) -> tuple[list[ObservedInput], dict[str, int]]:
    """Merge the ranks' statistics, and group the layers that were reached by their ranges. Also return rare experts.

    Equal ranges identify a shared input however the model is wrapped or sharded, even if its readers run far apart.
    """
    tokens = sum((Counter(counts) for _, counts, _ in by_rank), Counter[str]())
    pools = {name: pool for *_, readers in by_rank for name, pool in readers.items()}
    listed = {layer.name: each.name for each in listed_experts(runner.model, layers) for layer in each.layers}
    rare_experts: dict[str, int] = {}

    def parts(layer: LinearLayer, expert: int | None) -> list[InputStatistics]:
        name = listed.get(layer.name) if expert is None else stacked_name(layer, expert)
        keys = [(layer.name, expert, False)]
        if name is not None and tokens[name] < FEW_TOKENS:
            rare_experts[name] = tokens[name]
            keys.append((layer.name, expert, True))
        found = (InputStatistics(*seen[key]) for key in keys for seen, *_ in by_rank if key in seen)
        return list({_ranges(each): each for each in found}.values())  # tensor-parallel ranks see the same tokens

    pooled = defaultdict(list)
    inputs: dict[Any, ObservedInput] = {}
    for layer in layers:
        if layer.experts and layer.stack and not layer.stack.reads_tokens:
            by_expert = [parts(layer, expert) for expert in range(layer.experts.count)]
            every = [part for own in by_expert for part in own]
            if every:
                inputs[layer.name] = ObservedInput([merged(own or every) for own in by_expert], [layer])
        else:
            pooled[layer.name in pools, pools.get(layer.name, layer.name)].append(layer)
    for readers in pooled.values():
        every = [part for layer in readers for part in parts(layer, None)]
        if every:
            statistics = merged(every)
            inputs.setdefault(_ranges(statistics), ObservedInput(statistics, [])).layers.extend(readers)
    return list(inputs.values()), rare_experts


def _ranges(statistics: InputStatistics) -> bytes:
    return torch.cat([statistics.low, statistics.high]).numpy().tobytes()


def merged(parts: Iterable[InputStatistics]) -> InputStatistics:
    return functools.reduce(InputStatistics.merge, parts)
