"""Steps whose experts are too large to hold: choosing their groups, running them, and quantizing them."""

import contextlib
import hashlib
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.reader import FolderReader
from ..models.expert_groups import (
    TOKENS_AT_ONCE,
    LazyStack,
    RoutedCall,
    can_be_grouped,
    run_in_groups,
    sees_every_token,
)
from ..models.folds import Fold
from ..models.probing import intercept_calls
from ..quantization.calibration.experts import listed_experts
from ..quantization.layer_scales import LayerScales
from ..quantization.selection import LinearLayer, select
from .replay import BatchArchive
from .schedule import ExpertGrouping, Schedule, Step

# Neither depends on the machine, so that a run resumes on any.
LARGEST_WHOLE = 2 * 10**9  # bytes of a step's experts, as floats
GROUP_SIZE = 5 * 10**8


def with_groups(
    schedule: Schedule, layers: Mapping[str, LinearLayer], model: nn.Module, reader: FolderReader, folds: Iterable[Fold]
) -> Schedule:
    """Divide each step's experts into groups, if they are large, all among `layers`, and in one module that allows it.

    Args:
        schedule: The steps.
        layers: The layers that are written as int8, by their weights' keys.
        model: The model, on the meta device.
        reader: Its folder.
        folds: Those of an export. It changes their biases along with a weight's scales, and so needs both at once.
    """
    biases = {fold.bias for fold in folds if fold.bias}
    steps = [step._replace(grouping=_choose_groups(step, layers, model, reader, biases)) for step in schedule.steps]
    return schedule._replace(steps=steps)


def _choose_groups(
    step: Step, layers: Mapping[str, LinearLayer], model: nn.Module, reader: FolderReader, folded: Collection[str]
) -> ExpertGrouping | None:
    stacks = {key: layers[key].weight for key in step.writes if key in layers and layers[key].experts}
    owners, size = {key.rpartition(".")[0] for key in stacks}, sum(stack.nbytes for stack in stacks.values())
    if len(owners) != 1 or size <= LARGEST_WHOLE:
        return None
    [name], experts = owners, layers[min(stacks)].experts
    if experts is None or experts.module is not model.get_submodule(name) or not can_be_grouped(experts):
        return None
    others = {key: each for key, each in experts.module.named_parameters(name) if key not in stacks}
    if any(each.ndim == 3 or key in folded for key, each in others.items()):
        return None
    if not all(reader.can_read_experts(model, key) for key in stacks):
        return None
    # Groups are equal, since a fold takes its factors from its largest reader, which must be the same one for all.
    count = experts.count
    length = max(each for each in range(1, max(1, GROUP_SIZE * count // size) + 1) if count % each == 0)
    groups = [range(start, start + length) for start in range(0, count, length)]
    return ExpertGrouping(name, list(stacks), groups, count if sees_every_token(experts) else 1)


def cut_between_experts(schedule: Schedule, layers: Mapping[str, LinearLayer], model: nn.Module) -> Schedule:
    """Cut steps whose large experts are separate modules into several. The schedule must neither run nor fold."""
    sizes = {  # of each expert, by its first weight
        expert.layers[0].keys[0]: sum(layer.weight.nbytes for layer in expert.layers)
        for expert in listed_experts(model, list(layers.values()))
    }

    def cut(step: Step) -> list[Step]:
        totals = list(itertools.accumulate((sizes.get(key, 0) for key in step.writes), initial=0))
        if totals[-1] <= LARGEST_WHOLE:
            return [step]
        parts = defaultdict(list)
        for key, total in zip(step.writes, totals[1:], strict=True):
            parts[total // GROUP_SIZE].append(key)
        *first, last = (step._replace(reads=keys, writes=keys) for keys in parts.values())
        return [*(part._replace(is_block=False) for part in first), last]

    return schedule._replace(steps=[part for step in schedule.steps for part in cut(step)])


def divisible_stacks(model: nn.Module, reader: FolderReader, folds: Iterable[Fold]) -> dict[str, LinearLayer]:
    """The stacks of an int8 folder that can be exported in groups, by their keys.

    A norm is written with the first group, so the experts that read it must agree on the smoothing that it takes.
    """
    shared = {key for fold in folds if model.get_parameter(fold.producer).ndim < 3 for key in fold.readers}

    def is_divisible(key: str) -> bool:
        smoothing = reader.smoothing_of(model, key) if reader.can_read_experts(model, key) else None
        return smoothing is not None and (key not in shared or bool((smoothing == smoothing[0]).all()))

    layers = select(model, (), False, None, quantize_vision=True, everything=True).layers
    return {layer.keys[0]: layer for layer in layers if layer.experts and is_divisible(layer.keys[0])}


def quantized_lazily(layer: LinearLayer, scales: LayerScales) -> LazyStack:
    """The int8 form of a layer's lazy weight. A group is quantized whenever it is read."""
    floats: Any = layer.weight

    def read(group: range) -> Tensor:
        return _of_group(scales, group).quantize(layer.name, floats.read(group), layer.transposed).detach()

    return LazyStack(floats, floats.groups, read)


def _of_group(scales: LayerScales, group: range) -> LayerScales:
    is_shared = scales.smoothing is None or scales.smoothing.ndim == 1
    return scales if is_shared else LayerScales.stack([scales.of_expert(expert) for expert in group])


class _Postponed(BaseException):
    """Leaves the model's forward. It is no Exception, so that no handler in the model catches it."""


class ExpertRunner:
    """Runs a module of lazy experts whenever the model calls it.

    That reads every expert for each batch, unless `prefetch` has computed the outputs for many batches at once.
    """

    def __init__(self, entry: nn.Module, module: nn.Module, folder: Path) -> None:
        self._entry, self._module, self._folder = entry, module, folder
        self._outputs: BatchArchive | None = None
        self._waiting: dict[str, RoutedCall] | None = None  # while calls are being collected
        self._files = contextlib.ExitStack()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._files, intercept_calls([self._module], self._call_experts):
            yield

    def prefetch(self, run: Callable[[], object]) -> None:
        """Store the experts' outputs, by their present weights, for each call of the model that `run` makes.

        Those calls end at the experts, and return None.
        """
        self._files.close()
        file = self._files.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
        self._outputs = self._files.enter_context(BatchArchive(file, "w"))
        self._waiting = {}
        with intercept_calls([self._entry], self._call_model):
            run()
        self._run_waiting()
        self._waiting = None

    def _call_model(self, _: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        with contextlib.suppress(_Postponed):
            forward(*args, **kwargs)
        if self._waiting and sum(len(call.ids) for call in self._waiting.values()) >= TOKENS_AT_ONCE:
            self._run_waiting()

    def _call_experts(self, module: nn.Module, _: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
        call = RoutedCall.of(module, args, kwargs)
        name = _digest(call)
        if self._outputs is not None and name in self._outputs.namelist():
            if self._waiting is None:
                return self._outputs.get(name, call.hidden.device)
        elif self._waiting is None:
            return run_in_groups(module, [call])[0]
        else:
            self._waiting[name] = call
        raise _Postponed

    @torch.no_grad()
    def _run_waiting(self) -> None:
        assert self._waiting is not None and self._outputs is not None
        for name, output in zip(self._waiting, run_in_groups(self._module, list(self._waiting.values())), strict=True):
            self._outputs.put(name, output)
        self._waiting.clear()


def _digest(call: RoutedCall) -> str:
    digest = hashlib.sha256()
    for tensor in call:
        digest.update(tensor.contiguous().cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()
