"""Finding the tensors of a model and its optimizers, under the names that `get_state_dict` gives them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..._compat import is_fsdp1
from ...optim.base import parameters_of
from ..lineage import restored_names
from .digests import ShardDigests
from .frozen import FrozenParameters
from .model_parts import ModelParts, ModelTensor
from .optimizer_state import create_state, needs_state
from .tensor_metadata import StateKey, fqn, plain_tensors
from .wrapped_optimizers import fusable_optimizer


class StateTensor(NamedTuple):
    """A tensor that belongs in the buffer."""

    key: StateKey
    tensor: Tensor
    volatile: bool  # something other than a step of these optimizers may change it


class TrainingState:
    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        include_model: bool,
        trainable_only: bool,
    ) -> None:
        self.parts = ModelParts(model)
        self.include_model = include_model
        self.optimizers = [fusable_optimizer(optimizer) for optimizer in optimizers]
        self._parameter_names: dict[int, str] = {}  # by id, as of the last call of `tensors`
        self.pinned: set[StateKey] = set()  # the model's tensors that stay out of the buffer, as of that call too
        self._frozen = FrozenParameters() if trainable_only else None
        self._left_out: dict[str, Tensor] = {}  # as of the last call of `tensors`

    def tensors(self) -> list[StateTensor]:
        """Collect the tensors anew, since any may have been replaced, and create missing optimizer state."""
        entries = self.parts.tensors()
        self._parameter_names = _names_by_id(entries, self.optimizers)
        owned = {entry.name: entry for entry in entries}.values()
        stepped = self._stepped_parameters()
        if self._frozen:
            changing = {id(tensor) for _, tensor, volatile, _ in owned if volatile}
            candidates = {name: tensor for name, tensor, _, _ in owned if id(tensor) not in changing}
            self.always_save(restored_names(self.parts))
            self._left_out = self._frozen.select(candidates, self.optimizers)
        tensors = [
            StateTensor(("model", name), tensor, volatile or (tensor.requires_grad and id(tensor) not in stepped))
            for name, tensor, volatile, _ in owned
            if name not in self._left_out
        ]
        for optimizer in self.optimizers:
            if missing := [param for param in parameters_of(optimizer) if needs_state(optimizer, param)]:
                check_fusable(tensors)
                create_state(optimizer, missing)
        # FSDP2 pins the shards that it offloads. If they moved, it would pin copies, and go on gathering the originals.
        self.pinned = {key for key, tensor, _ in tensors if self.include_model and _is_pinned(tensor)}
        tensors = [each for each in tensors if self.include_model and each.key not in self.pinned]
        for optimizer in self.optimizers:
            for param in parameters_of(optimizer):
                prefix = "optim", "state", self._parameter_names[id(param)]
                for key, value in optimizer.state.get(param, {}).items():
                    if isinstance(value, Tensor):
                        tensors.append(StateTensor((*prefix, key), value, False))
        return tensors

    def always_save(self, names: Iterable[str]) -> None:
        """Keep these parameters in checkpoints in spite of `trainable_only`."""
        if self._frozen:
            self._frozen.saved.update(names)

    def save_written_base(self) -> bool:
        """Read the parameters that are left out, and save from now on those that have changed. Return if any has."""
        return bool(self._frozen and self._frozen.save_written(self._left_out))

    def base_digests(self) -> dict[str, ShardDigests] | None:
        """Describe the parameters that are left out. None without `trainable_only`."""
        return {name: self._frozen.digests[name] for name in self._left_out} if self._frozen else None

    def state_dict(self) -> dict[str, Any]:
        """Build what `get_state_dict` returns, in a fraction of its time, and with the live tensors in it."""
        model = {name: value for name, value in self.parts.state_dict().items() if name not in self._left_out}
        state: dict[str, Any] = {}
        others: dict[str, Any] = {}
        groups = []
        for optimizer in self.optimizers:
            saved = optimizer.state_dict()
            names = [self._parameter_names[id(param)] for param in parameters_of(optimizer)]
            named = {names[key] if isinstance(key, int) else key: value for key, value in saved["state"].items()}
            _merge(state, named)
            _merge(others, {key: value for key, value in saved.items() if key not in ("state", "param_groups")})
            groups += [group | {"params": [names[key] for key in group["params"]]} for group in saved["param_groups"]]
        if not self.optimizers:
            return {"model": model}
        return {"model": model, "optim": {"state": state, "param_groups": groups} | others}

    def names_that_must_agree(self) -> frozenset[str]:
        """The parameters that ranks must not differ in. Declared replicas may: by rounding, or under local SGD."""
        parameters = dict(self.parts.named_parameters())
        is_ddp = any(isinstance(module, DistributedDataParallel) for module in self.parts.modules())
        if is_ddp or any(isinstance(param, DTensor) for param in parameters.values()):
            return frozenset()
        return frozenset(parameters)

    def aliases(self) -> list[Tensor]:
        """Return what must move with any tensor that it overlaps: FSDP2's padded shards, and left-out parameters."""
        if not self.include_model:
            return []
        sharded = (module for module in self.parts.modules() if isinstance(module, FSDPModule))
        tensors = [shard for module in sharded for shard in _detach_fsdp2_shards(module)]
        tensors += [param for param in self._left_out.values() if not _why_not_fusable(param)]
        return [leaf for tensor in tensors for _, leaf in plain_tensors(tensor)]

    def _stepped_parameters(self) -> set[int]:
        """Return the ids of the optimizers' parameters, checking that each has a name and one optimizer."""
        stepped: set[int] = set()
        for optimizer in self.optimizers:
            params = parameters_of(optimizer)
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


def check_fusable(tensors: Sequence[StateTensor]) -> None:
    """Raise, naming the tensor, if one cannot be copied as plain bytes."""
    for key, tensor, _ in tensors:
        if reason := _why_not_fusable(tensor):
            raise ValueError(f"{fqn(key)} {reason}.")


def _why_not_fusable(tensor: Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "has no shape yet. Run a forward pass first"
    if is_fsdp1(tensor):
        return "belongs to FullyShardedDataParallel (FSDP1), which moves its own memory. Use fully_shard instead"
    if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements):
        return "is a Partial DTensor. Redistribute it to Shard or Replicate"
    for _, leaf in plain_tensors(tensor):
        if leaf.is_meta:
            return "is on the meta device and has no values. Materialize it first, with to_empty() for example"
        if leaf.is_mps:
            return "is on MPS, whose storages cannot be sliced. Save it with torch.distributed.checkpoint instead"
        is_dense = leaf.layout == torch.strided and not (leaf.is_quantized or leaf.is_nested)
        if not is_dense or leaf.is_conj() or leaf.is_neg() or (leaf.numel() and not leaf.data_ptr()):
            return "is not stored as plain dense memory. Convert it, or keep it out of the state dict"
    return None


def _is_pinned(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor):
        return False
    return any(leaf.is_cpu and leaf.layout == torch.strided and leaf.is_pinned() for _, leaf in plain_tensors(tensor))


def _names_by_id(entries: Sequence[ModelTensor], optimizers: Sequence[Optimizer]) -> dict[int, str]:
    """Give each tensor its first name. One that parts share is named as in the part that its optimizer belongs to."""
    by_part: dict[int, dict[int, str]] = {}
    for entry in entries:
        by_part.setdefault(entry.part, {}).setdefault(id(entry.tensor), entry.name)
    names = {key: name for part in reversed(by_part.values()) for key, name in part.items()}
    for optimizer in optimizers if len(by_part) > 1 else ():
        stepped = set(map(id, parameters_of(optimizer)))
        if home := next((part for part in by_part.values() if stepped <= part.keys()), None):
            names |= {key: home[key] for key in stepped}
    return names


def _merge(merged: dict[str, Any], entries: dict[str, Any]) -> None:
    for key, value in entries.items():
        known = merged.setdefault(key, value)
        if known is not value and not (isinstance(known, int | float | str) and known == value):
            raise ValueError(
                f"Two optimizers keep different state under the key {key!r}, and a checkpoint holds one. "
                "Fuse one of them, and pass the other's state_dict() in extra."
            )


def _detach_fsdp2_shards(module: Any) -> list[Tensor]:
    """The padded shards that an `FSDPModule` all-gathers from, detached in place so that they keep no base alive."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]  # 2.11
    params = [param for group in groups if group for param in group.fsdp_params]
    for param in params:
        param._sharded_param_data = param._sharded_param_data.detach()
    return [param._sharded_param_data for param in params]
