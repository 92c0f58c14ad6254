"""Running a module of stacked experts that do not fit in memory, a group of experts at a time.

An expert's output for a token does not depend on any other expert. So a copy of the module that holds one group can
compute that group's share, with the model's own code.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._compat import TO_COPY, make_wrapper_subclass
from .experts import StackedExperts
from .probing import copy_module

TOKENS_AT_ONCE = 8192  # calls wait until they have this many, since every turn reads all of the experts


class LazyStack(Tensor):
    """A 3-D weight that has a shape and a dtype, but holds no values. No op computes with it.

    Attributes:
        groups: The ranges of experts that are held at a time.
        read: Gives the weights of one of those, as a plain tensor or an `Int8Weight`.
    """

    groups: Sequence[range]
    read: Callable[[range], Tensor]

    def __new__(cls, like: Tensor, groups: Sequence[range], read: Callable[[range], Tensor]) -> Self:
        stack = make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        stack.groups, stack.read = groups, read
        return stack

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op not in (torch.ops.aten.detach.default, TO_COPY):
            raise NotImplementedError(f"The model gives all of a block's experts to {op} at once. Add --in-memory.")
        [stack], kwargs = args, kwargs or {}
        like = op(torch.empty(0, dtype=stack.dtype, device=stack.device), **kwargs).new_empty(()).expand(stack.shape)
        return cls(like, stack.groups, lambda group: stack.read(group).to(like))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyStack({list(self.shape)}, in {len(self.groups)} groups)"


class RoutedCall(NamedTuple):
    """The arguments of transformers' experts. Llama 4's take only the first, and give each expert an equal share."""

    hidden: Tensor  # [tokens, hidden]
    ids: Tensor  # [tokens, top k]
    weights: Tensor  # [tokens, top k]

    @classmethod
    def of(cls, module: nn.Module, args: Any, kwargs: Any) -> Self:
        hidden, *routing = inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:]
        if routing:
            return cls(hidden, *routing)
        count = groups_of(module)[-1].stop
        ids = torch.arange(count, device=hidden.device).repeat_interleave(len(hidden) // count)[:, None]
        return cls(hidden, ids, hidden.new_ones(ids.shape))

    def arguments(self, module: nn.Module) -> Sequence[Tensor]:
        return self[: _argument_count(module)]

    def is_routed_to(self, group: range) -> Tensor:
        return (self.ids >= group.start) & (self.ids < group.stop)

    def share_of(self, group: range) -> "RoutedCall":
        """The call for which a group's module gives one unweighted row for each token that is routed to an expert."""
        tokens, choices = self.is_routed_to(group).nonzero(as_tuple=True)
        ids = self.ids[tokens, choices, None] - group.start
        return RoutedCall(self.hidden[tokens], ids, self.weights.new_ones(ids.shape))


def can_be_grouped(experts: StackedExperts) -> bool:
    """Whether a module takes a `RoutedCall`, and has no tensor that its experts share."""
    module = experts.module
    is_routed = hasattr(module, "has_gate") and _argument_count(module) == 3  # transformers' interface sets that
    tensors = (*module.parameters(), *module.buffers())
    is_per_expert = all(each.ndim > 1 and len(each) == getattr(module, "num_experts", None) for each in tensors)
    return (is_routed or sees_every_token(experts)) and is_per_expert


def sees_every_token(experts: StackedExperts) -> bool:
    """Whether the module is given a copy of all tokens for each expert, as in Llama 4."""
    return not experts.convention.is_per_token and _argument_count(experts.module) == 1


def groups_of(module: nn.Module) -> Sequence[range]:
    """The groups in which a module's experts are read. There are none if it holds them all."""
    return next((weight.groups for weight in module.parameters() if isinstance(weight, LazyStack)), ())


def in_groups(weight: Tensor) -> Iterable[Tensor]:
    """A weight's values: a group of experts at a time if it is lazy, and else whole."""
    return map(weight.read, weight.groups) if isinstance(weight, LazyStack) else [weight]


def read_group(tensor: Tensor, group: range) -> Tensor:
    return tensor.read(group) if isinstance(tensor, LazyStack) else tensor[group.start : group.stop]


def group_module(module: nn.Module, group: range) -> nn.Module:
    """A copy of the module that holds these experts, and numbers them from zero."""
    copy: Any = copy_module(module, lambda tensor: read_group(tensor, group))
    copy.num_experts = len(group)
    return copy


def run_in_groups(module: nn.Module, calls: Sequence[RoutedCall]) -> list[Tensor]:
    """Return the module's output for each call. Each expert is read once, and the sums are those of `grouped_mm`."""
    rows = [call.hidden.new_zeros(*call.ids.shape, call.hidden.shape[1]) for call in calls]
    for group in groups_of(module):
        if any(call.is_routed_to(group).any() for call in calls):
            _fill(rows, group_module(module, group), group, calls)
    return [(own * call.weights[..., None]).sum(dim=1).to(own.dtype) for own, call in zip(rows, calls, strict=True)]


def _fill(rows: Sequence[Tensor], module: nn.Module, group: range, calls: Sequence[RoutedCall]) -> None:
    for own, call in zip(rows, calls, strict=True):
        share = call.share_of(group)
        if len(share.ids):
            own[call.is_routed_to(group)] = module(*share.arguments(module))


def _argument_count(module: nn.Module) -> int:
    return len(inspect.signature(type(module).forward).parameters) - 1
