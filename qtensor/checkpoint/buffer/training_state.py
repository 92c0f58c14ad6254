"""Finding the tensors of a model and its optimizers, under the names that `get_state_dict` gives them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import _get_fqns
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..._compat import is_fsdp1
from ...optim.adam import Adam8bit
from .metadata import Key, dotted, leaves


class Holding(NamedTuple):
    """A tensor that belongs in the buffer."""

    key: Key
    tensor: Tensor
    volatile: bool  # something other than a step of these optimizers may change it


class TrainingState:
    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], include_model: bool) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The first argument must be the model, but is a {type(model).__name__}.")
        for optimizer in optimizers:
            if not isinstance(optimizer, Optimizer):
                raise TypeError(
                    f"A {type(optimizer).__name__} is not a torch.optim.Optimizer. Call fuse_(model, *optimizers)."
                )
        self.model, self.optimizers, self._include_model = model, optimizers, include_model
        self._canonical_names: dict[str, str] = {}
        self._parameter_names: dict[int, str] = {}  # by id, as of the last call of holdings

    def holdings(self) -> list[Holding]:
        """Looked up afresh, since any of them may have been replaced. Missing Adam state is created."""
        owned = list(self._model_tensors())
        self._parameter_names = {id(tensor): name for name, tensor, _ in reversed(owned)}
        stepped = self._stepped_parameters()
        holdings = [
            Holding(("model", name), tensor, volatile or (tensor.requires_grad and id(tensor) not in stepped))
            for name, tensor, volatile in owned
        ]
        for optimizer in self.optimizers:
            if lacking := [param for param in _parameters(optimizer) if _lacks_state(optimizer, param)]:
                check(holdings)
                _create_state(optimizer, lacking)
        holdings = holdings if self._include_model else []
        for optimizer in self.optimizers:
            for param in _parameters(optimizer):
                prefix = "optim", "state", self._parameter_names[id(param)]
                for key, value in optimizer.state.get(param, {}).items():
                    if isinstance(value, Tensor):
                        holdings.append(Holding((*prefix, key), value, False))
        return holdings

    def state_dict(self) -> dict[str, Any]:
        """What `get_state_dict` gives, in a fraction of its time, and with the holdings themselves in it."""
        model = {self._canonical(key): value for key, value in self.model.state_dict(keep_vars=True).items()}
        state: dict[str, Any] = {}
        groups = []
        for optimizer in self.optimizers:
            saved = optimizer.state_dict()
            names = [self._parameter_names[id(param)] for param in _parameters(optimizer)]
            state |= {names[key] if isinstance(key, int) else key: value for key, value in saved["state"].items()}
            groups += [group | {"params": [names[key] for key in group["params"]]} for group in saved["param_groups"]]
        return {"model": model} | ({"optim": {"state": state, "param_groups": groups}} if self.optimizers else {})

    def padded_shards(self) -> list[Tensor]:
        """FSDP2 gathers from these aliases of its parameters, so they must move along."""
        shards = []
        for module in self.model.modules() if self._include_model else ():
            if isinstance(module, FSDPModule):
                state: Any = module._get_fsdp_state()
                groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
                for param in (param for group in groups if group for param in group.fsdp_params):
                    param._sharded_param_data = param._sharded_param_data.detach()  # a view would keep its base alive
                    shards += [leaf for _, leaf in leaves(param._sharded_param_data, "")]
        return shards

    def _model_tensors(self) -> Iterator[tuple[str, Tensor, bool]]:
        """With whether a forward pass may change them."""
        for path, module in self.model.named_modules(remove_duplicate=False):
            if isinstance(module, FSDPModule):
                module.reshard()  # a forward pass with no backward leaves the gathered parameters in place
            prefix = f"{path}." if path else ""
            renormalizes = isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None
            for name, param in module._parameters.items():
                if param is not None:
                    yield self._canonical(prefix + name), param, renormalizes
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in module._non_persistent_buffers_set:
                    yield self._canonical(prefix + name), buffer, True

    def _stepped_parameters(self) -> set[int]:
        stepped: set[int] = set()
        for optimizer in self.optimizers:
            params = _parameters(optimizer)
            for param in params:
                if id(param) not in self._parameter_names:
                    raise ValueError(
                        f"{type(optimizer).__name__} has a parameter of shape {list(param.shape)} that is not in the "
                        "model, so it has no name to be saved under. Register it on the model, or build the "
                        "optimizer again if the model's parameters have been replaced."
                    )
                if id(param) in stepped:
                    raise ValueError(
                        f"{self._parameter_names[id(param)]} is in two optimizers, and a checkpoint holds one state "
                        "for each parameter. Give it to one of them."
                    )
            stepped.update(map(id, params))
        return stepped

    def _canonical(self, name: str) -> str:
        """Without what DDP, torch.compile and activation checkpointing add."""
        if name not in self._canonical_names:
            self._canonical_names[name] = min(_get_fqns(self.model, name))
        return self._canonical_names[name]


def check(holdings: Sequence[Holding]) -> None:
    for key, tensor, _ in holdings:
        if problem := _problem(tensor):
            raise ValueError(f"{dotted(key)} {problem}.")


def _problem(tensor: Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "has no shape yet. Run a forward pass first"
    if is_fsdp1(tensor):
        return "belongs to FullyShardedDataParallel (FSDP1), which moves its own memory. Use fully_shard instead"
    if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements):
        return "is a Partial DTensor. Redistribute it to Shard or Replicate"
    for _, leaf in leaves(tensor, ""):
        if leaf.is_meta:
            return "is on the meta device and has no values. Materialize it first, with to_empty() for example"
        is_dense = leaf.layout == torch.strided and not (leaf.is_quantized or leaf.is_nested)
        if not is_dense or leaf.is_conj() or leaf.is_neg() or (leaf.numel() and not leaf.data_ptr()):
            return "is not stored as plain dense memory. Convert it, or keep it out of the state dict"
    return None


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _lacks_state(optimizer: Optimizer, param: Tensor) -> bool:
    """Other optimizers make their state in the first step, where it may depend on the gradient."""
    is_adam = isinstance(optimizer, Adam8bit) or type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_adam and param.requires_grad and not optimizer.state.get(param)


@torch.no_grad()
def _create_state(optimizer: Any, params: Sequence[Tensor]) -> None:
    """Without a step, which would count towards the bias correction."""
    if isinstance(optimizer, Adam8bit):
        optimizer._initialize_state()
        return
    groups = {param: group for group in optimizer.param_groups for param in group["params"]}
    for param in params:
        grad, param.grad = param.grad, torch.zeros_like(param, dtype=getattr(param, "grad_dtype", None))
        try:
            optimizer._init_group(groups[param] | {"params": [param]}, [], [], [], [], [], [])
        finally:
            param.grad = grad
