"""Watching the inputs of experts, and routing extra tokens to those that the router rarely picks.

An expert's first matmul reads the block's tokens, which all experts have in common. Its later ones read channels of
its own, about which the other experts say nothing. So an expert that has had few tokens is also run on theirs.
"""

import contextlib
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..._compat import tree_map_only
from ...models.expert_groups import TOKENS_AT_ONCE, RoutedCall, group_module, groups_of, read_group
from ...models.expert_matmuls import ExpertMatmul, ExpertMatmuls
from ...models.experts import StackedExperts
from ...models.hf.loading import locate_tensor
from ...models.module_view import is_peft
from ...models.probing import copy_module, floats_in, gathered, watch_calls
from ...models.routing import expert_lists
from ...tensors.base import as_dense
from ..selection import LinearLayer
from .apply import WeightReaders
from .runner import ModelRunner, evenly_spaced, gathered_copy

FEW_TOKENS = 256  # an expert with fewer is rare
_EXTRA_TOKENS = 128  # of each batch


class ListedExpert(NamedTuple):
    """An expert that is a module of its own."""

    name: str
    container: nn.Module
    module: nn.Module
    layers: list[LinearLayer]


class ExpertWatcher:
    """Reports the inputs of stacked experts, and counts the tokens of all experts, also those in a `ModuleList`.

    A stack's module runs a second time, as a copy without padding, hooks or sharding. With `route_extra`, an expert
    gets extra tokens from each batch until it has had `FEW_TOKENS` on this rank. So one that is rare over all ranks has
    had some from every batch, however the batches were split.

    Attributes:
        tokens: The number of tokens that the router gave each expert, by its name.
        is_extra: Whether the inputs that are being reported come from extra tokens.
        token_readers: For each listed layer that reads the block's tokens, a name that it shares with its counterparts.
        weights: The float and present values of each stack being reported, by expert, gathered from all ranks.
    """

    def __init__(
        self,
        runner: ModelRunner,
        layers: Sequence[LinearLayer],
        record: Callable[[LinearLayer, Tensor, int], None],
        *,
        route_extra: bool = False,
        float_weights: WeightReaders | None = None,
    ) -> None:
        self.tokens = Counter[str]()
        self.is_extra = False
        self.token_readers: dict[str, str] = {}
        self.weights: dict[str, Sequence[Any]] = {}
        self._runner, self._record, self._route_extra, self._float_weights = runner, record, route_extra, float_weights
        self._stacks: dict[StackedExperts, dict[str, LinearLayer]] = defaultdict(dict)  # each one's layers by path
        for layer in layers:
            if layer.experts:
                self._stacks[layer.experts][layer.path] = layer
        self._listed = listed_experts(runner.model, layers) if route_extra else []
        self._samples: dict[nn.Module, list[Tensor]] = defaultdict(list)  # of this batch, by container
        self._waiting: dict[StackedExperts, list[tuple[RoutedCall, Tensor]]] = defaultdict(list)  # with their samples
        self._expert_input = torch.empty(0)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        readers = [(layer.modules[0], (expert, layer)) for expert in self._listed for layer in expert.layers]
        with (
            watch_calls([(experts.module, experts) for experts in self._stacks], self._run_stack),
            watch_calls([(expert.module, expert) for expert in self._listed], self._enter_listed),
            watch_calls(readers, self._note_reader),
        ):
            yield
        with torch.no_grad():
            for experts in list(self._waiting):
                self._run_waiting(experts)
        self.weights.clear()

    def _run_stack(self, experts: StackedExperts, args: Any, kwargs: Any) -> None:
        copy = None if groups_of(experts.module) else self._float_copy(experts, None)
        args, kwargs = tree_map_only(Tensor, lambda tensor: gathered(tensor).clone(), (args, kwargs))
        if experts.convention.is_per_token:
            args, kwargs = self._without_padding(args, kwargs)
        hidden = _hidden_states(args, kwargs)
        if not hidden.numel():
            return
        sample = evenly_spaced(_nonzero_rows(hidden.reshape(-1, hidden.shape[-1])), _EXTRA_TOKENS).clone()
        if copy is None:
            self._postpone(experts, RoutedCall.of(experts.module, args, kwargs), sample)
        else:
            self._run_routed(experts, copy, range(experts.count), args, kwargs)
            self._run_rare_stacked(experts, copy, range(experts.count), sample)

    def _postpone(self, experts: StackedExperts, call: RoutedCall, sample: Tensor) -> None:
        """Let a call of experts that are read in groups wait for others."""
        for layer in self._reported_at_once(experts):
            for expert in call.ids.unique().tolist():
                self._record(layer, call.share_of(range(expert, expert + 1)).hidden, expert)
        self._waiting[experts].append((call, sample))
        if sum(len(call.ids) for call, _ in self._waiting[experts]) >= TOKENS_AT_ONCE:
            self._run_waiting(experts)

    def _reported_at_once(self, experts: StackedExperts) -> list[LinearLayer]:
        """The tokens' statistics need no weight, and all experts add to them: the sums keep a whole block's order."""
        if self._float_weights or not groups_of(experts.module):
            return []
        return [layer for path, layer in self._stacks[experts].items() if experts.weights[path].reads_tokens]

    def _run_waiting(self, experts: StackedExperts) -> None:
        calls = self._waiting.pop(experts)
        for group in groups_of(experts.module):
            copy = self._float_copy(experts, group)
            for call, sample in calls:
                if call.is_routed_to(group).any():
                    self._run_routed(experts, copy, group, call.share_of(group).arguments(copy), {})
                self._run_rare_stacked(experts, copy, group, sample)
            del copy  # before the next group is read

    def _float_copy(self, experts: StackedExperts, group: range | None) -> nn.Module:
        """Copy a stack's module, or a group of its experts, with float weights, and put them in `weights`."""
        self.weights.clear()
        copy = gathered_copy(experts.module) if group is None else group_module(experts.module, group)
        _drop_adapters(copy)
        for path, layer in self._stacks[experts].items():
            weight = copy.get_parameter(path)
            if self._float_weights:
                floats = gathered(self._float_weights[layer.name]())
                floats = (floats if group is None else read_group(floats, group)).to(weight.device)
            else:
                floats = as_dense(weight)
            both = floats, weight
            self.weights[layer.name] = both if group is None else [dict(zip(group, x, strict=True)) for x in both]
            setattr(*locate_tensor(copy, path), nn.Parameter(floats, False))
        return copy

    def _run_routed(self, experts: StackedExperts, module: nn.Module, group: range, args: Any, kwargs: Any) -> None:
        """Run a copy that holds this group of the experts."""
        layers = self._stacks[experts]
        counted, reported = next(iter(layers.values())), self._reported_at_once(experts)

        def record(matmul: ExpertMatmul) -> None:
            layer, expert = layers[matmul.name], group[matmul.expert]
            if layer is counted:
                self.tokens[stacked_name(counted, expert)] += len(_nonzero_rows(matmul.rows))
            if layer not in reported:
                self._record(layer, matmul.rows, expert)

        _run(module, layers, record, args, kwargs)

    def _run_rare_stacked(self, experts: StackedExperts, module: nn.Module, group: range, rows: Tensor) -> None:
        """For each rare expert, run a copy whose every expert is that one, so that the routing does not matter."""
        layers = self._stacks[experts]
        counted = next(iter(layers.values()))

        def repeated(expert: int, tensor: Tensor) -> Tensor:
            has_experts = tensor.shape[:1] == (len(group),) and tensor.is_floating_point()
            return tensor[expert - group.start].expand(experts.count, *tensor.shape[1:]) if has_experts else tensor

        def record(expert: int, matmul: ExpertMatmul) -> None:
            self._record(layers[matmul.name], matmul.rows, expert)

        self.is_extra = True
        for expert in group:
            if self._route_extra and len(rows) and self.tokens[stacked_name(counted, expert)] < FEW_TOKENS:
                copy = copy_module(module, partial(repeated, expert))
                if len(group) < experts.count:
                    vars(copy)["num_experts"] = experts.count
                _run(copy, layers, partial(record, expert), experts.convention.arguments(rows, experts.count), {})
        self.is_extra = False

    def _without_padding(self, args: Any, kwargs: Any) -> Any:
        tokens = _hidden_states(args, kwargs).shape[:-1]
        mask = self._runner.token_mask(tokens)
        if mask is None:
            return args, kwargs

        def select(tensor: Tensor) -> Tensor:
            if tensor.shape[: len(tokens)] != tokens:
                return tensor
            rows = tensor.flatten(0, len(tokens) - 1)[mask.to(tensor.device)]
            return rows.view((1,) * (len(tokens) - 1) + rows.shape)

        return tree_map_only(Tensor, select, (args, kwargs))

    def _enter_listed(self, expert: ListedExpert, args: Any, kwargs: Any) -> None:
        self._expert_input = rows = self._runner.token_rows(_hidden_states(args, kwargs))
        if not self.is_extra:
            self.tokens[expert.name] += len(rows)
            self._samples[expert.container].append(evenly_spaced(rows, _EXTRA_TOKENS).clone())

    def _note_reader(self, reader: tuple[ListedExpert, LinearLayer], args: Any, kwargs: Any) -> None:
        expert, layer = reader
        rows = self._runner.token_rows(_hidden_states(args, kwargs))
        if rows.any() and torch.equal(rows, self._expert_input):
            self.token_readers[layer.name] = expert.name.rpartition(".")[0] + layer.name.removeprefix(expert.name)

    def run_rare_listed(self) -> None:
        """After a batch, run each rare expert that is a module on some of the tokens of its block."""
        samples = {each: evenly_spaced(torch.cat(rows), _EXTRA_TOKENS) for each, rows in self._samples.items()}
        self._samples.clear()
        self.is_extra = True
        for name, container, module, _ in self._listed:
            if self.tokens[name] < FEW_TOKENS and len(samples.get(container, ())) and _takes_tokens_alone(module):
                module(samples[container].clone())
        self.is_extra = False


def stacked_name(layer: LinearLayer, expert: int) -> str:
    """The name that one of a stack's experts would have in a `ModuleList`."""
    return f"{layer.name.removesuffix(layer.path)}{expert}"


def listed_experts(model: nn.Module, layers: Sequence[LinearLayer]) -> list[ListedExpert]:
    """The experts that are modules and hold some of these layers."""
    by_module = {layer.modules[0]: layer for layer in layers if layer.is_listed}
    if not by_module:
        return []
    names = {module: name for name, module in model.named_modules()}
    found = {}
    for container in expert_lists(model):
        for expert in container.children():
            own = [by_module[module] for module in expert.modules() if module in by_module]
            if own:
                found[expert] = ListedExpert(names[expert], container, expert, own)
    return list(found.values())


def _drop_adapters(copy: nn.Module) -> None:
    """Undo the parametrizations with which PEFT adapts experts during a call. Experts run in int8 only without them."""
    for module in list(filter(parametrize.is_parametrized, copy.modules())):
        lists: Any = module.parametrizations
        if all(is_peft(each) for own in lists.values() for each in own):
            # remove_parametrizations would edit the class, which the copy shares with the running module.
            module.__class__ = parametrize.type_before_parametrizations(module)
            del module.parametrizations
            for name, own in lists.items():
                module.register_parameter(name, own.original)


def _run(module: nn.Module, layers: dict[str, LinearLayer], record: Callable, args: Any, kwargs: Any) -> None:
    with ExpertMatmuls({path: module.get_parameter(path) for path in layers}, record, dry=False):
        module.forward(*args, **kwargs)


def _hidden_states(args: Any, kwargs: Any) -> Tensor:
    floats = floats_in((args, kwargs))
    return floats[0] if args else max(floats, key=torch.numel)


def _nonzero_rows(rows: Tensor) -> Tensor:
    """Llama 4 gives every expert every token, and zeroes those that are routed elsewhere."""
    return rows[rows.any(dim=1)]


def _takes_tokens_alone(expert: nn.Module) -> bool:
    others = list(inspect.signature(expert.forward).parameters.values())[1:]
    required = [each for each in others if each.default is each.empty]
    return all(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in required)
