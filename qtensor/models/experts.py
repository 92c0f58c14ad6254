"""Finding the experts that a model stacks in 3-D weights.

Shapes cannot tell `[E, out, in]` from `[E, in, out]`, nor an expert from any other 3-D parameter. So the module is
run on a few made-up tokens, without its weights, to see what it does with them.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import own_parameters
from .dry_run import dry_run_modes
from .expert_matmuls import ExpertMatmul, ExpertMatmuls, UnsupportedUse
from .probing import copy_module, tensors_in

_NOT_MATMULS = (nn.Conv1d, nn.ConvTranspose1d, nn.Bilinear, nn.utils.parametrize.ParametrizationList)


class Convention(NamedTuple):
    """One way in which modules take their tokens."""

    arguments: Callable[[Tensor, int], tuple[Any, ...]]  # from `[tokens, hidden]` rows and the number of experts
    is_per_token: bool  # the arguments' leading dimensions are the batch's tokens


def _ids(rows: Tensor) -> Tensor:
    return rows.new_zeros((len(rows), 1), dtype=torch.int64)


def _split_evenly(rows: Tensor, experts: int) -> Tensor:
    """An equal share of the rows for each expert, with repeats to fill the shares."""
    return rows[torch.arange(-(-len(rows) // experts) * experts) % len(rows)].unflatten(0, (experts, -1))


def _counts(rows: Tensor, experts: int) -> list[int]:
    return [len(rows)] + [0] * (experts - 1)


_ROUTED = (
    Convention(lambda x, _: (x, _ids(x), torch.ones_like(x[:, :1])), True),  # transformers'
    Convention(lambda x, _: (x, torch.ones_like(x[:, :1]), _ids(x)), True),
    Convention(lambda x, _: (x, _ids(x)), True),
    Convention(lambda x, _: (x, _ids(x)[:, 0]), True),
)
_UNROUTED = (
    Convention(lambda x, _: (x[None],), True),  # a block with its own router
    Convention(lambda x, _: (x,), True),
    Convention(lambda x, experts: (_split_evenly(x, experts),), False),  # Llama 4's
)
_SORTED = (
    Convention(lambda x, experts: (x, _counts(x, experts)), False),
    Convention(lambda x, experts: (x, torch.tensor(_counts(x, experts), device=x.device)), False),
    Convention(lambda x, experts: (x, x.new_full((experts,), len(x), dtype=torch.int32)), False),  # offsets
)


class StackedWeight(NamedTuple):
    transposed: bool  # it is [E, in, out]
    reads_tokens: bool  # its input is the tokens, and not the output of another of the experts' matmuls


@dataclass(eq=False)
class StackedExperts:
    """A module that runs experts from 3-D weights, which are its own or its children's.

    Attributes:
        module: The module.
        convention: How it can be called.
        count: The number of experts.
        weights: Its expert weights, by name within it.
    """

    module: nn.Module = field(repr=False)
    convention: Convention
    count: int
    weights: dict[str, StackedWeight]


def find_stacked_experts(model: nn.Module) -> dict[tuple[nn.Module, str], tuple[StackedExperts, str] | str]:
    """Examine each 3-D parameter that might hold experts. This reads no weight, so the model may be on meta.

    Returns:
        By module and attribute: the experts and the weight's name among them, or why it is no expert weight.
    """
    parents = {child: module for module in model.modules() for child in module.children()}
    found: dict[tuple[nn.Module, str], tuple[StackedExperts, str] | str] = {}
    for owner in model.modules():
        attributes = [name for name in _stacks(owner) if (owner, name) not in found]
        if not attributes:
            continue
        reason = "3-D, and its module could not be run on made-up tokens to see whether it holds experts"
        for module, convention in _callers(owner, parents.get(owner)):
            try:
                experts = _probe(module, convention, getattr(owner, attributes[0]))
            except UnsupportedUse as use:
                reason = f"3-D, and goes into {use}, which is no matmul of one expert"
                continue
            if experts:
                for name in experts.weights:
                    path, _, attribute = name.rpartition(".")
                    found.setdefault((module.get_submodule(path), attribute), (experts, name))
                reason = "3-D, but its module ran without it"
                break
        found |= {(owner, name): reason for name in attributes if (owner, name) not in found}
    return found


def _stacks(module: nn.Module) -> dict[str, Tensor]:
    parameters = {} if isinstance(module, _NOT_MATMULS) else own_parameters(module)
    tensors = {name: each for name, each in parameters.items() if each is not None and not nn.parameter.is_lazy(each)}
    return {name: each for name, each in tensors.items() if each.ndim == 3 and min(each.shape) > 1}


def _callers(owner: nn.Module, parent: nn.Module | None) -> Iterator[tuple[nn.Module, Convention]]:
    """The ways to reach a module's weights. One that holds a single matmul is best run together with its siblings."""
    yield from ((owner, convention) for convention in _ROUTED + _UNROUTED)
    if parent is not None:
        yield from ((parent, convention) for convention in _ROUTED + _UNROUTED + _SORTED)
    yield from ((owner, convention) for convention in _SORTED)


@dry_run_modes()
def _probe(module: nn.Module, convention: Convention, like: Tensor) -> StackedExperts | None:
    """Run the module dry, at each width that its tokens might have, and find its stacks as long as `like`."""
    owners = {"": module} | {f"{name}.": child for name, child in module.named_children()}
    weights = {prefix + name: weight for prefix, owner in owners.items() for name, weight in _stacks(owner).items()}
    count = len(like)
    names = [name for name, weight in weights.items() if len(weight) == count]
    tokens = 5 if count == 3 else 3  # odd, and no multiple of the experts, so that no convention fits by chance
    for width in dict.fromkeys(size for name in names for size in weights[name].shape[1:]):
        matmuls: list[ExpertMatmul] = []
        try:
            arguments = convention.arguments(torch.ones(tokens, width, dtype=like.dtype), count)
            inspect.signature(type(module).forward).bind(module, *arguments)
            copy = copy_module(module, _without_values)
            watching = ExpertMatmuls({name: copy.get_parameter(name) for name in weights}, matmuls.append, dry=True)
            with warnings.catch_warnings(action="ignore"), watching:
                output = copy.forward(*arguments)
        except UnsupportedUse:
            raise
        except Exception:  # whatever a module raises on arguments that are not its own
            continue
        matmuls = [matmul for matmul in matmuls if matmul.name in names]
        # A module that reshapes its input may run on the wrong width. It then neither multiplies nor returns that.
        rows = [matmul.rows for matmul in matmuls if not matmul.rows.isnan().any()]
        if matmuls and any(each.shape[-1:] == (width,) for each in tensors_in((rows, output))):
            return StackedExperts(module, convention, count, _stacked_weights(matmuls, weights))
    return None


def _stacked_weights(matmuls: list[ExpertMatmul], weights: dict[str, Tensor]) -> dict[str, StackedWeight]:
    found: dict[str, StackedWeight] = {}
    for name, _, rows, transposed in matmuls:
        seen = found.setdefault(name, StackedWeight(transposed, not rows.isnan().any()))
        if seen.transposed != transposed or rows.shape[1] != weights[name].shape[1 if transposed else 2]:
            raise UnsupportedUse("a matmul over its other dimension, or over part of one")
    return found


def _without_values(tensor: Tensor) -> Tensor:
    """A tensor of this shape that costs no memory. A stack keeps its matrices' strides, and is never read."""
    if tensor.ndim == 3 and min(tensor.shape) > 1:
        return torch.empty(tensor.shape[1:], dtype=tensor.dtype).expand(tensor.shape)
    return torch.zeros(tensor.shape if tensor.ndim < 2 else (), dtype=tensor.dtype).expand(tensor.shape)
