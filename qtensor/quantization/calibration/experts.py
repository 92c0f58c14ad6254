"""Watching the inputs of experts, and lending tokens to those that the router passes over.

An expert's first matmul reads the block's tokens, which all experts have in common. Its later ones read channels of
its own, about which the other experts say nothing. So an expert that has had few tokens is also run on theirs.
"""

import contextlib
import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..._compat import tree_leaves, tree_map_only
from ...models.adapters import is_peft
from ...models.expert_matmuls import ExpertMatmul, ExpertMatmuls
from ...models.experts import StackedExperts, stand_in
from ...models.routing import expert_lists
from ...tensors.base import as_dense
from ..selection import LinearLayer
from .runner import ModelRunner, evenly_spaced, gathered, whole_stand_in

FEW_TOKENS = 256  # an expert with fewer is rare
_LENT_TOKENS = 128  # of each batch


class ExpertWatcher:
    """Reports the inputs of stacked experts, and counts the tokens of all experts, also those in a `ModuleList`.

    A stack's module runs a second time, as a stand-in without padding, hooks or sharding. An expert borrows from each
    batch until it has had `FEW_TOKENS` on this rank. So one that is rare over all ranks has borrowed from every batch,
    however the batches were split.

    Attributes:
        tokens: The number of tokens that each expert was routed, by its name.
        is_lending: Whether the inputs that are being reported come from lent tokens.
        token_readers: For each listed layer that reads the block's tokens, a name that it shares with its counterparts.
        weights: The float and the present values of each stack that is being reported, gathered from all ranks.
    """

    def __init__(
        self,
        runner: ModelRunner,
        layers: Sequence[LinearLayer],
        record: Callable[[LinearLayer, Tensor, int], None],
        *,
        lend: bool = False,
        float_weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.tokens, self.is_lending, self.token_readers = Counter[str](), False, dict[str, str]()
        self._runner, self._layers, self._record, self._lend = runner, layers, record, lend
        self.weights: dict[str, tuple[Tensor, Tensor]] = {}
        self._float_weights = float_weights or {}
        self._listed = listed_experts(runner.model, layers) if lend else {}
        self._samples: dict[nn.Module, list[Tensor]] = defaultdict(list)  # of this batch, by list
        self._expert_input = torch.empty(0)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        stacks: dict[StackedExperts, dict[str, LinearLayer]] = defaultdict(dict)
        for layer in self._layers:
            if layer.experts:
                stacks[layer.experts][layer.path] = layer
        with contextlib.ExitStack() as hooks:

            def before(module: nn.Module, hook: Callable, *bound: Any) -> None:
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(hook, *bound), with_kwargs=True))

            for experts, layers in stacks.items():
                before(experts.module, self._replay, experts, layers)
            for name, (container, expert, own) in self._listed.items():
                before(expert, self._enter_listed, name, container)
                for layer in own:
                    before(layer.modules[0], self._note_reader, layer, name)
            hooks.enter_context(self._runner.after_each_batch(self._lend_to_listed))
            hooks.callback(self.weights.clear)
            yield

    def _replay(self, experts: StackedExperts, layers: dict[str, LinearLayer], module: Any, *call: Any) -> None:
        self.weights.clear()
        _drop_adapters(whole := whole_stand_in(module))
        for path, layer in layers.items():
            weight = whole.get_parameter(path)
            floats = gathered(self._float_weights[layer.name]) if self._float_weights else as_dense(weight)
            floats = floats.to(weight.device)
            self.weights[layer.name] = floats, weight
            setattr(whole.get_submodule(path.rpartition(".")[0]), layer.attribute, nn.Parameter(floats, False))
        args, kwargs = tree_map_only(Tensor, lambda tensor: gathered(tensor).clone(), call)
        if experts.convention.is_per_token:
            args, kwargs = self._without_padding(args, kwargs)
        if not (hidden := _first_float(args, kwargs)).numel():
            return
        sample = evenly_spaced(_nonzero_rows(hidden.reshape(-1, hidden.shape[-1])), _LENT_TOKENS).clone()
        counted = next(iter(layers.values()))

        def record(matmul: ExpertMatmul) -> None:
            if layers[matmul.name] is counted:
                self.tokens[stacked_name(counted, matmul.expert)] += len(_nonzero_rows(matmul.rows))
            self._record(layers[matmul.name], matmul.rows, matmul.expert)

        _run(whole, layers, record, args, kwargs)
        for expert in range(experts.count) if self._lend and len(sample) else ():
            if self.tokens[stacked_name(counted, expert)] < FEW_TOKENS:
                self._lend_to_stacked(experts, whole, layers, expert, sample)

    def _lend_to_stacked(
        self, experts: StackedExperts, whole: nn.Module, layers: dict[str, LinearLayer], expert: int, rows: Tensor
    ) -> None:
        """Run a stand-in whose every expert is this one, so that it does not matter where the rows are routed."""

        def repeated(tensor: Tensor) -> Tensor:
            has_experts = tensor.shape[:1] == (experts.count,) and tensor.is_floating_point()
            return tensor[expert].expand_as(tensor) if has_experts else tensor

        def record(matmul: ExpertMatmul) -> None:
            self._record(layers[matmul.name], matmul.rows, expert)

        with self._lending():
            _run(stand_in(whole, repeated), layers, record, experts.convention.arguments(rows, experts.count), {})

    def _without_padding(self, args: Any, kwargs: Any) -> Any:
        tokens = _first_float(args, kwargs).shape[:-1]
        if (mask := self._runner.token_mask(tokens)) is None:
            return args, kwargs

        def select(tensor: Tensor) -> Tensor:
            if tensor.shape[: len(tokens)] != tokens:
                return tensor
            rows = tensor.flatten(0, len(tokens) - 1)[mask.to(tensor.device)]
            return rows.view((1,) * (len(tokens) - 1) + rows.shape)

        return tree_map_only(Tensor, select, (args, kwargs))

    def _enter_listed(self, name: str, container: nn.Module, expert: nn.Module, *call: Any) -> None:
        self._expert_input = rows = self._runner.token_rows(_first_float(*call))
        if not self.is_lending:
            self.tokens[name] += len(rows)
            self._samples[container].append(evenly_spaced(rows, _LENT_TOKENS).clone())

    def _note_reader(self, layer: LinearLayer, expert_name: str, module: nn.Module, *call: Any) -> None:
        rows = self._runner.token_rows(_first_float(*call))
        if rows.any() and torch.equal(rows, self._expert_input):
            self.token_readers[layer.name] = expert_name.rpartition(".")[0] + layer.name.removeprefix(expert_name)

    def _lend_to_listed(self) -> None:
        samples = {each: evenly_spaced(torch.cat(rows), _LENT_TOKENS) for each, rows in self._samples.items()}
        self._samples.clear()
        for name, (container, expert, _) in self._listed.items():
            if self.tokens[name] < FEW_TOKENS and len(samples.get(container, ())) and _takes_tokens_alone(expert):
                with self._lending():
                    expert(samples[container].clone())

    @contextlib.contextmanager
    def _lending(self) -> Iterator[None]:
        self.is_lending = True
        try:
            yield
        finally:
            self.is_lending = False


def stacked_name(layer: LinearLayer, expert: int) -> str:
    """The name that one of a stack's experts would have in a `ModuleList`."""
    return f"{layer.name.removesuffix(layer.path)}{expert}"


def listed_experts(
    model: nn.Module, layers: Sequence[LinearLayer]
) -> dict[str, tuple[nn.Module, nn.Module, list[LinearLayer]]]:
    """The experts that are modules and hold some of these layers, by name: each one's list, itself and its layers."""
    if not (by_module := {layer.modules[0]: layer for layer in layers if layer.is_listed}):
        return {}
    names, found = {module: name for name, module in model.named_modules()}, {}
    for container in expert_lists(model):
        for expert in container.children():
            if own := [by_module[module] for module in expert.modules() if module in by_module]:
                found[names[expert]] = container, expert, own
    return found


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


def _first_float(args: Any, kwargs: Any) -> Tensor:
    """The hidden states among a call's arguments."""
    floats = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return floats[0] if args else max(floats, key=torch.numel)


def _nonzero_rows(rows: Tensor) -> Tensor:
    """Llama 4 gives every expert every token, and zeroes those that are routed elsewhere."""
    return rows[rows.any(dim=1)]


def _takes_tokens_alone(expert: nn.Module) -> bool:
    others = list(inspect.signature(expert.forward).parameters.values())[1:]
    return all(
        each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in others
    )
