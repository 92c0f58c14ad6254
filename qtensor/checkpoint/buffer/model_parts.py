"""A model, or the parts of one that a rank holds, under the names that `get_model_state_dict` gives its tensors."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ..._compat import non_persistent_buffers, own_buffers, own_parameters, private

get_fqns = private("torch.distributed.checkpoint.state_dict:_get_fqns")


class ModelTensor(NamedTuple):
    """A parameter or a persistent buffer."""

    name: str
    tensor: Tensor
    volatile: bool  # a forward pass may modify it
    part: int


class ModelParts:
    """Modules that share one namespace, as pipeline stages do. A name in two of them must mean one tensor."""

    def __init__(self, model: nn.Module | Sequence[nn.Module]) -> None:
        self.is_list = isinstance(model, list | tuple)
        self.roots: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        if not self.roots:
            raise ValueError("The list of model parts is empty. Pass this rank's pipeline stages, or the model.")
        for index, part in enumerate(self.roots):
            if isinstance(part, nn.Module):
                continue
            kind = type(part).__name__
            if self.is_list:
                raise TypeError(f"Model part {index} is a {kind}. Pass modules: for a PipelineStage, its submod.")
            raise TypeError(f"The first argument must be the model, or a list of its parts, but is a {kind}.")
        self._canonical = [functools.cache(functools.partial(canonical_name, part)) for part in self.roots]

    def modules(self) -> Iterator[nn.Module]:
        return (module for part in self.roots for module in part.modules())

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        for part, canonical in zip(self.roots, self._canonical, strict=True):
            yield from ((canonical(name), param) for name, param in part.named_parameters())

    def tensors(self) -> list[ModelTensor]:
        """List the parameters and persistent buffers. One that several parts hold is listed for each."""
        tensors = [
            ModelTensor(canonical(name), tensor, volatile, index)
            for index, (part, canonical) in enumerate(zip(self.roots, self._canonical, strict=True))
            for name, tensor, volatile in _own_tensors(part)
        ]
        first: dict[str, ModelTensor] = {}
        for entry in tensors:
            known = first.setdefault(entry.name, entry)
            if known.part != entry.part and known.tensor is not entry.tensor:
                raise _collision(entry.name, known.part, entry.part)
        return tensors

    def state_dict(self) -> dict[str, Any]:
        """Merge the parts' state dicts, with the live tensors in them."""
        merged: dict[str, Any] = {}
        owners: dict[str, int] = {}
        for index, (part, canonical) in enumerate(zip(self.roots, self._canonical, strict=True)):
            for key, value in part.state_dict(keep_vars=True).items():
                name = canonical(key)
                if owners.setdefault(name, index) != index and merged[name] is not value:
                    raise _collision(name, owners[name], index)
                merged[name] = value
        return merged

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Give each part those of `values` that are its own."""
        for part, canonical in zip(self.roots, self._canonical, strict=True):
            state = part.state_dict(keep_vars=True)  # for its keys, and for the modules' versions
            for key in list(state):
                if canonical(key) in values:
                    state[key] = values[canonical(key)]
                else:
                    del state[key]
            part.load_state_dict(state, strict=False)


def canonical_name(model: nn.Module, name: str) -> str:
    """Strip the prefixes that DDP, torch.compile and activation checkpointing add to a tensor's name."""
    return min(get_fqns(model, name))


def _own_tensors(part: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    for path, module in part.named_modules(remove_duplicate=False):
        if isinstance(module, FSDPModule):
            module.reshard()  # a forward pass with no backward leaves the gathered parameters in place
        prefix = f"{path}." if path else ""
        renormalizes = isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None
        for name, param in own_parameters(module).items():
            if param is not None:
                yield prefix + name, param, renormalizes
        for name, buffer in own_buffers(module).items():
            if buffer is not None and name not in non_persistent_buffers(module):
                yield prefix + name, buffer, True


def _collision(name: str, first: int, second: int) -> ValueError:
    return ValueError(
        f"Model parts {first} and {second} each have their own {name}, and a checkpoint keeps one value for a name. "
        "Give each part's layers their names in the whole model, or pass nn.ModuleList(parts) to number them."
    )
