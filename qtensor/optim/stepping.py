"""Turning the step of some parameters of one group into commands, by a cached launch plan where possible."""

import ctypes
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._compat import dtensor_spec, local_tensor, private
from ..distributed.dtensor import shard_like
from ..kernels.commands import Command, NativeCall
from ..kernels.optim import Launch, StepOperands
from ..ops.fused_step import FusedStep
from ..ops.launch_cache import is_traced, memory_of
from ..ops.validation import Footprint
from ..tensors.blockwise.state import OptimState8bit
from . import checks
from .clipping import GradScaling
from .state import State, StateSpec

foreach_add_ = private("torch:_foreach_add_")


class GroupStep(NamedTuple):
    """The step of those parameters of one group that were chosen and have gradients."""

    group: dict[str, Any]
    first_index: int  # of the group's first parameter. A parameter's index in the optimizer seeds its rounding noise.
    indices: list[int]
    spec: StateSpec
    options: Any  # the kernel's
    scalings: Mapping[int, GradScaling] | None  # by index, in step_in_backward

    def options_for(self, index: int) -> Any:
        return self.options if self.scalings is None else self.options._replace(**self.scalings[index]._asdict())

    def param(self, index: int) -> Any:
        return self.group["params"][index - self.first_index]

    def name(self, index: int) -> str | int:
        names = self.group.get("param_names")
        return names[index - self.first_index] if names else index


class _GroupLaunch(NamedTuple):
    by_device: list[tuple[np.ndarray, Launch]]  # each with the positions of its gradients
    host_counts: list[ctypes.c_float]  # adding to a scalar tensor takes 20 times as long
    counted: list[int]  # the positions of the parameters that have step counts
    written: Footprint  # sorted
    grads: Footprint

    def commands(
        self, params: list[Tensor], state: dict[Tensor, State], grads: list[Tensor], options: Any
    ) -> list[Command] | None:
        """Return the commands for these gradients, or None if one of them lies in memory that the step writes."""
        addresses = np.array([*map(Tensor.data_ptr, grads)])
        if self.grads.moved_to(addresses).count_overlaps(self.written).any():
            return None
        counts = self.host_counts
        if counts and _found_inf(options) is None:
            # Iterators that native code drains, so that an interrupt cannot leave some counts behind.
            values = map(operator.add, map(operator.attrgetter("value"), counts), itertools.repeat(1))
            increments: list[Command] = [NativeCall(deque, map(setattr, counts, itertools.repeat("value"), values), 0)]
        else:
            increments = count_step((state[params[position]]["step"] for position in self.counted), options)
        return [
            *increments,
            *(each for positions, launch in self.by_device for each in launch(addresses[positions], options)),
        ]


def prepare_step(optimizer: Any, step: GroupStep) -> list[Command]:
    """Check the parameters, create their state, and return the commands that step them."""
    if step.scalings is not None:
        parts = (step._replace(indices=[index], options=step.options_for(index)) for index in step.indices)
        return [command for part in parts for command in _prepare(optimizer, part)]
    params = step.group["params"]
    first_index = step.first_index
    dense: list[int] = []
    strided: list[int] = []  # one such as a channels_last weight must not cost the others their plan
    for index in step.indices:
        param = params[index - first_index]
        (dense if param.layout == torch.strided and param.is_contiguous() else strided).append(index)
    parts = (step._replace(indices=indices) for indices in (dense, strided) if indices)
    return [command for part in parts for command in _prepare(optimizer, part)]


def _prepare(optimizer: Any, step: GroupStep) -> list[Command]:
    group, first_index, indices, spec, options, _ = step
    params = [group["params"][index - first_index] for index in indices]
    state = optimizer.state
    op = optimizer._fused_step
    options = options if is_traced() else op.validate_options(options)  # fake tensors have no memory to check
    key = spec, indices, options.stochastic_round
    settings, shards, grads = _dependencies(params, state, key)
    launch = None if is_traced() else optimizer._launches.get(indices[0], settings, shards, grads)
    commands: list[Command] | None = launch.commands(params, state, grads, options) if launch else None
    if commands is None:
        batch = _operands(state, step)
        settings, shards, grads = _dependencies(params, state, key)
        stages = [batch] if is_traced() else op.validate(batch, options)
        if launch := _plan(op, stages, grads, options):
            optimizer._launches.put(indices[0], settings, shards, grads, launch)
            commands = launch.commands(params, state, grads, options)
        if commands is None:
            commands = [command for stage in stages for command in _unplanned(op, stage, options)]
    _mark_written(shards, params)
    return commands


def operands_by_index(optimizer: Any, step: GroupStep) -> dict[int, StepOperands]:
    """Check the parameters, create their state, and return their operands by index, to be stepped one at a time."""
    batch = _operands(optimizer.state, step)
    op = optimizer._fused_step
    if batch and not is_traced():
        batch = [operands for stage in op.validate(batch, op.validate_options(step.options)) for operands in stage]
    _mark_written([tensor for operands in batch for tensor in operands.written()], map(step.param, step.indices))
    return {operands.seed: operands for operands in batch}


def count_step(steps: Iterable[Tensor | None], options: Any) -> list[Command]:
    """Return the commands that count the step, unless it is skipped, which only the device knows."""
    counts = [step for step in steps if step is not None]
    if not counts:
        return []
    found_inf = _found_inf(options)
    if found_inf is None:
        return [NativeCall(foreach_add_, counts, 1)]
    increment = (found_inf == 0).reshape(()).to(counts[0], non_blocking=True)
    # Without alpha, PyTorch picks the overload for a number, and waits for the device to read it.
    return [NativeCall(foreach_add_, counts, increment, alpha=1.0)]


def _found_inf(options: Any) -> Tensor | None:
    return getattr(options, "found_inf", None)


def _operands(state: dict[Tensor, State], step: GroupStep) -> list[StepOperands]:
    batch = []
    for index in step.indices:
        param, name = step.param(index), step.name(index)
        checks.check_parameter(param, name)
        checks.check_gradient(param.grad, name)
        step.spec.conform(state[param], param)
        batch.append(step.spec.operands(param, shard_like(param.grad, param), state[param], seed=index))
    return batch


def _mark_written(written: list[Tensor], params: Iterable[Tensor]) -> None:
    torch.autograd.graph.increment_version([*written, *(param for param in params if type(param) is DTensor)])


def _unplanned(op: FusedStep, batch: Sequence[StepOperands], options: Any) -> list[Command]:
    def kind(each: StepOperands) -> object:
        return each.param.device, each.step is None, len(each.scales), len(each.corrections)

    commands: list[Command] = []
    for positions in _group(batch, kind):
        alike = [batch[position] for position in positions]
        commands += *count_step((each.step for each in alike), options), *op.commands(alike, options)
    return commands


def _plan(op: FusedStep, stages: list[list[StepOperands]], grads: list[Tensor], options: Any) -> _GroupLaunch | None:
    if is_traced() or len(stages) > 1:
        return None
    # A gradient that had to be redistributed, waited for or copied cannot be found by its address.
    batch = stages[0]
    launches = []
    if any(type(grad) is not Tensor or each.grad is not grad for each, grad in zip(batch, grads, strict=True)):
        return None
    for positions in _group(batch, lambda each: each.param.device):
        launch = op.plan([batch[position] for position in positions], options)
        if launch is None:
            return None
        launches.append((np.array(positions), launch))
    steps = {position: each.step for position, each in enumerate(batch) if each.step is not None}
    on_host = all(step.is_cpu for step in steps.values())
    counts = [ctypes.c_float.from_address(step.data_ptr()) for step in steps.values() if on_host]
    footprint = Footprint.of(tensor for each in batch for tensor in each.written()).sorted()
    return _GroupLaunch(launches, counts, list(steps), footprint, Footprint.of(grads))


def _group(batch: Sequence[StepOperands], key: Callable[[StepOperands], object]) -> list[list[int]]:
    groups = defaultdict(list)
    for position, operands in enumerate(batch):
        groups[key(operands)].append(position)
    return list(groups.values())


def _dependencies(
    params: list[Any], state: dict[Tensor, State], key: object
) -> tuple[list, list[Tensor], list[Tensor]]:
    """The settings, the parameters' shards and the gradients that a launch relies on. This runs on every step.

    Most of its time goes to cache misses. So the state, which is five tensors in seven, is not guarded as operands are:
    it must be the same objects, in the same memory.
    """
    settings, shards, grads = [key], [], []
    owned: list[Tensor] = []
    for param in params:
        shard, grad = param, param.grad
        if type(param) is DTensor and type(grad) is DTensor:
            settings += dtensor_spec(param).placements, dtensor_spec(grad).placements
            shard, grad = local_tensor(param), local_tensor(grad)
        shards.append(shard)
        grads.append(grad)
        for value in state.get(param, {}).values():
            value = local_tensor(value) if type(value) is DTensor else value
            if type(value) is OptimState8bit:
                settings += value._format, value._view
                owned += value.codes, value.scale
            elif isinstance(value, Tensor):
                owned.append(value)
    settings += [*map(id, owned)], None if is_traced() else memory_of(owned)
    return settings, shards, grads
