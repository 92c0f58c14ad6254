"""Rebuilding each optimizer's state dict by its parameters' names, so that neither order nor split matters."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...distributed.dtensor import local, wrap_like
from ...optim import loading
from ...optim.base import Optimizer8bit, parameters_of
from ...optim.clipping import split_shares
from ...optim.state import CORRECTIONS
from ...tensors.base import as_dense
from ..async_save.conflicts import fingerprint
from ..buffer.model_parts import ModelParts
from ..buffer.tensor_metadata import StateKey, fqn
from .sections import Sections
from .stored import StoredCheckpoint, outline_of

_MEMBERS = ("params", "param_names")
# The options that tell which algorithm a group is of.
_TELLING_OPTIONS = {"alpha", "betas", "dampening", "eps", "lr_decay", "momentum", "momentum_decay", "ns_steps", "rho"}

Source = tuple[str, Any]  # DCP's name for a value, and its outline


class OptimizerLoad:
    """The load of one rank's optimizers. The constructor reads their state into host memory, and changes nothing.

    Args:
        stored: The checkpoint.
        sections: Where its values belong.
        parts: This rank's part of the model.
        names: The keys of the whole model's state dict.
        optimizers: This rank's optimizers.
    """

    def __init__(
        self,
        stored: StoredCheckpoint,
        sections: Sections,
        parts: ModelParts,
        names: Collection[str],
        optimizers: Sequence[Optimizer],
    ) -> None:
        if optimizers and not sections.optimizers:
            raise stored.mismatch("it holds no optimizer", "Pass none, to load the weights alone")
        self._stored, self._optimizers, self._names = stored, optimizers, names
        self._aliases: dict[int, list[str]] = defaultdict(list)  # by id: a tied parameter may be saved under any
        for entry in parts.tensors():
            self._aliases[id(entry.tensor)].append(entry.name)
        params = [param for optimizer in optimizers for param in parameters_of(optimizer)]
        strays = [param for param in params if id(param) not in self._aliases]
        if strays:
            raise stored.mismatch(
                f"an optimizer has a parameter of shape {list(strays[0].shape)} that is not in the model",
                "Register it on the model, or build the optimizer again if the model's parameters have been replaced",
            )
        self.stepped = {name for param in params for name in self._aliases[id(param)]}

        self._options: dict[str, dict[str, Any]] = {}  # by parameter. Those of one numbered group share a dict.
        self._states: dict[str, Source] = {}  # by parameter
        self._shared_state: dict[str, Any] = {}  # the entries of `optimizer.state` that belong to no parameter
        self._others: dict[str, Any] = {}  # beside "state" and "param_groups"
        for root, paths in sections.optimizers.items() if optimizers else ():
            self._add(root, paths)
        self._state_dicts = [self._state_dict(optimizer) for optimizer in optimizers]
        for optimizer, state_dict in zip(optimizers, self._state_dicts, strict=True):
            if isinstance(optimizer, Optimizer8bit):  # or a later one could refuse after an earlier one has loaded
                needs_step = optimizer._fused_step.needs_steps
                loading.check(split_shares(state_dict)[0], optimizer.param_groups, (), optimizer._slots, needs_step)

    @property
    def saved(self) -> Collection[str]:
        """The parameters that the checkpoint has state for."""
        return self._states.keys()

    def apply(self) -> None:
        for optimizer, state_dict in zip(self._optimizers, self._state_dicts, strict=True):
            if not isinstance(optimizer, Optimizer8bit):  # which loads in place by itself
                _reuse_memory(optimizer, state_dict["state"])
            optimizer.load_state_dict(state_dict)

    def _add(self, root: StateKey, paths: list[StateKey]) -> None:
        """Take in one saved state dict, which may join several optimizers'."""
        nested = [self._nested(path[len(root) :]) for path in paths]
        numbered = outline_of(path for path in nested if path[0] == "param_groups" and isinstance(path[1], int))
        outline = outline_of(path for path in nested if path[0] != "param_groups" or isinstance(path[1], str))

        def read(*path: Any, outline: Any) -> Any:
            return self._stored.read_outlined(fqn((*root, *path)), outline)

        groups = read("param_groups", outline=numbered.get("param_groups", []))
        states = outline.pop("state", {})
        renamed = self._names_by_position(root, groups, states)
        for group in groups:
            members = [renamed.get(str(key), key) for key in group.get("params", ())]
            self._options |= dict.fromkeys(members, _options_of(group))
        for name, options in outline.pop("param_groups", {}).items():
            self._options[name] = read("param_groups", name, outline=_options_of(options))
        for key, state in states.items():
            name = renamed.get(key, key)
            if name in self._options:
                self._states[name] = fqn((*root, "state", key)), state
            else:
                self._shared_state[key] = read("state", key, outline=state)
        self._others |= {key: read(key, outline=value) for key, value in outline.items()}

    def _nested(self, path: StateKey) -> StateKey:
        """Split a key that `flatten_optimizer_state_dict` has joined, such as `state.layer.weight.exp_avg`."""
        section, *words = str(path[0]).split(".")
        if section not in ("state", "param_groups") or not words:
            return path
        lengths = (length for length in range(len(words), 0, -1) if ".".join(words[:length]) in self._names)
        length = next(lengths, max(len(words) - 1, 1))
        return section, ".".join(words[:length]), *words[length:], *path[1:]

    def _names_by_position(
        self, root: StateKey, groups: list[dict[str, Any]], states: dict[str, Any]
    ) -> dict[str, str]:
        """Name the numbered parameters of a plain `optimizer.state_dict()`, after the one optimizer that fits it."""
        numbers = [str(key) for group in groups for key in group.get("params", ()) if isinstance(key, int)]
        if not numbers:
            return {}
        names = [name for group in groups for name in group.get("param_names", ())]
        if len(names) == len(numbers) and all(name in self._names for name in names):
            return dict(zip(numbers, names, strict=True))

        def holds(number: str, param: Tensor) -> bool:
            sources = (fqn((*root, "state", number, key)) for key in states.get(number, ()))
            shapes = list(filter(None, (self._stored.shape(name) for name in sources if name in self._stored.paths)))
            return not shapes or any(_broadcasts(shape, param.shape) for shape in shapes)

        fitting = [
            optimizer
            for optimizer in self._optimizers
            if [len(group["params"]) for group in optimizer.param_groups] == [len(group["params"]) for group in groups]
            and not _foreign_options(optimizer.param_groups[0], groups[0])
            and all(map(holds, numbers, parameters_of(optimizer)))
        ]
        if len(fitting) != 1:
            raise self._stored.mismatch(
                f"{fqn(root)} has numbers for its parameters, and {len(fitting)} of the optimizers fit it",
                "Build the optimizer as the saved run did, or give its key to extra, with the optimizer as the value",
            )
        return {number: self._aliases[id(p)][0] for number, p in zip(numbers, parameters_of(fitting[0]), strict=True)}

    def _state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        groups, state = [], {}
        first = 0
        for group in optimizer.param_groups:
            names = [self._saved_name(param) for param in group["params"]]
            options = self._group_options(optimizer, group, [name for name in names if name])
            groups.append(group | options | {"params": list(range(first, first + len(names)))})
            for index, (name, param) in enumerate(zip(names, group["params"], strict=True), first):
                if name in self._states:
                    state[index] = self._read_state(optimizer, name, param)
            first += len(names)
        owned = {key for each in self._optimizers for key in each.state if isinstance(key, str)}
        shared = {key: value for key, value in self._shared_state.items() if key in optimizer.state or key not in owned}
        return self._others | {"state": state | shared, "param_groups": groups}

    def _saved_name(self, param: Tensor) -> str | None:
        aliases = self._aliases[id(param)]
        name = next((alias for alias in aliases if alias in self._options), None)
        if name is None and param.requires_grad:
            raise self._stored.mismatch(f"none of its optimizers has {aliases[0]}")
        return name

    def _group_options(self, optimizer: Optimizer, group: dict[str, Any], names: list[str]) -> dict[str, Any]:
        if not names:
            return {}
        options = self._options[names[0]]
        foreign = _foreign_options(group, options)
        if foreign:
            raise self._stored.mismatch(
                f"{names[0]} was not stepped by a {type(optimizer).__name__}, as the option {min(foreign)} shows"
            )
        for name in names:
            other = self._options[name]
            if other is not options and _fingerprints(other) != _fingerprints(options):
                raise self._stored.mismatch(f"{names[0]} and {name} share a group here, and were saved in two")
        on_device = {
            key for key, value in group.items() if torch.is_tensor(value) and torch.is_tensor(options.get(key))
        }
        return options | {key: options[key].to(group[key].device) for key in on_device}

    def _read_state(self, optimizer: Optimizer, name: str, param: Tensor) -> Any:
        source, outline = self._states[name]
        if not isinstance(outline, dict):
            return self._stored.read_outlined(source, outline)
        own = optimizer.state.get(param, {})
        # What has the parameter's shape is sharded like it. Most optimizers have no state to go by before a step.
        like = {key: own.get(key, param if param.ndim else None) for key in outline}
        state = self._stored.read_outlined(source, outline, like)
        if isinstance(optimizer, Optimizer8bit):
            return state
        return {key: _dense(value) for key, value in state.items() if key not in CORRECTIONS}


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def _foreign_options(group: dict[str, Any], saved: dict[str, Any]) -> set[str]:
    return (group.keys() ^ saved.keys()) & _TELLING_OPTIONS


def _fingerprints(options: dict[str, Any]) -> dict[str, str]:
    return {key: fingerprint(value) for key, value in options.items()}


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) == len(to) and all(size in (1, full) for size, full in zip(shape, to, strict=True))


def _dense(value: Any) -> Any:
    return wrap_like(as_dense(local(value)), value) if isinstance(value, Tensor) else value


def _reuse_memory(optimizer: Optimizer, state: dict[Any, Any]) -> None:
    """Move loaded tensors into the optimizer's own, or `load_state_dict` would hold both on the device."""
    for index, param in enumerate(parameters_of(optimizer)):
        loaded = state.get(index)
        if not isinstance(loaded, dict):
            continue
        for key, own in optimizer.state.get(param, {}).items():
            value: Any = loaded.get(key)
            if type(value) is type(own) and isinstance(own, Tensor) and value.shape == own.shape:
                local(own).copy_(local(value))
                loaded[key] = own
