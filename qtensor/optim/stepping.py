"""Turning the step of some parameters of one group into commands, by a cached launch plan where possible."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import backend
from .._compat import private
from ..distributed.dtensor import shard_like
from ..kernels.commands import Command, NativeCall
from ..kernels.optim import HostCounts, Launch, StepOperands, addresses_of
from ..ops.fused_step import FusedStep
from ..ops.launch_cache import ALIGNMENT, is_traced
from ..ops.validation import Footprint
from . import checks
from .clipping import GradScaling
from .state import State, StateSpec
from .step_guard import StepGuard, StepTensors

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

    def params(self) -> list[Tensor]:
        params = self.group["params"]
        return params if len(params) == len(self.indices) else [*map(self.param, self.indices)]

    def name(self, index: int) -> str | int:
        names = self.group.get("param_names")
        return names[index - self.first_index] if names else index


class _GroupPlan(NamedTuple):
    settings: object  # all that it relies on besides tensors
    guard: StepGuard
    by_device: list[tuple[np.ndarray, np.ndarray, Launch]]  # each with its parameters' positions and addresses
    host_counts: HostCounts | None  # adding to a scalar tensor takes 100 times as long
    counted: list[int]  # the positions of the step counts in `StepTensors.dense`
    written: Footprint  # sorted
    grads: Footprint

    def commands(self, tensors: StepTensors, options: Any) -> list[Command] | None:
        """Return the commands, or None if a tensor has changed or a gradient lies in memory that the step writes."""
        grads = self.guard.grad_addresses(tensors)
        if grads is None or self.grads.moved_to(grads).count_overlaps(self.written).any():
            return None
        if self.host_counts and _found_inf(options) is None:
            commands = [self.host_counts.increment()]
        else:
            commands = count_step(map(tensors.dense.__getitem__, self.counted), options)
        for positions, params, launch in self.by_device:
            commands += launch(params, grads[positions], options)
        return commands


def prepare_step(optimizer: Any, step: GroupStep) -> list[Command]:
    """Check the parameters, create their state, and return the commands that step them."""
    if step.scalings is not None:
        parts = (step._replace(indices=[index], options=step.options_for(index)) for index in step.indices)
        return [command for part in parts for command in _repeated(optimizer, part) or _planned(optimizer, part)]
    if commands := step.indices and _repeated(optimizer, step):
        return commands
    dense: list[int] = []
    strided: list[int] = []  # one such as a channels_last weight must not cost the others their plan
    for index in step.indices:
        param = step.param(index)
        (dense if param.layout == torch.strided and param.is_contiguous() else strided).append(index)
    parts = (step._replace(indices=indices) for indices in (dense, strided) if indices)
    return [command for part in parts for command in _repeated(optimizer, part) or _planned(optimizer, part)]


def _repeated(optimizer: Any, step: GroupStep) -> list[Command] | None:
    """Return the commands of the last plan for these parameters, if it still holds."""
    plan = optimizer._plans.get(step.indices[0])
    if plan is None or is_traced() or plan.settings != _settings(step):
        return None
    params = step.params()
    tensors = StepTensors.of(params, optimizer.state)
    commands: list[Command] | None = plan.commands(tensors, optimizer._fused_step.validate_options(step.options))
    if commands is not None:
        _mark_written(tensors.shards, params)
    return commands


def _planned(optimizer: Any, step: GroupStep) -> list[Command]:
    """Validate every operand, and make a new plan if the backend and the operands allow one."""
    op, options = optimizer._fused_step, step.options
    batch = _operands(optimizer.state, step)
    stages = [batch]
    if not is_traced():  # fake tensors have no memory to check
        options = op.validate_options(options)
        stages = op.validate(batch, options)
        if len(stages) == 1 and (plan := _plan(op, stages[0], step, optimizer.state)):
            optimizer._plans[step.indices[0]] = plan
            if commands := _repeated(optimizer, step):
                return commands
    _mark_written([each.param for each in batch], step.params())
    return [command for stage in stages for command in _unplanned(op, stage, options)]


def _settings(step: GroupStep) -> object:
    return step.spec, step.indices, step.options.stochastic_round, backend.override()


def operands_by_index(optimizer: Any, step: GroupStep) -> dict[int, StepOperands]:
    """Check the parameters, create their state, and return their operands by index, to be stepped one at a time."""
    batch = _operands(optimizer.state, step)
    op = optimizer._fused_step
    if batch and not is_traced():
        batch = [operands for stage in op.validate(batch, op.validate_options(step.options)) for operands in stage]
    _mark_written([tensor for operands in batch for tensor in operands.written()], step.params())
    return {operands.seed: operands for operands in batch}


def launch_one(optimizer: Any, key: Hashable, operands: StepOperands, options: Any) -> None:
    """Step validated operands now. Their plan outlives the parameter and the gradient, so either may be a temporary."""
    op = optimizer._fused_step
    launch = None
    if not is_traced() and operands.is_contiguous():
        settings = _layout(operands), options.stochastic_round, options.block_size, backend.override()
        planned_for, launch = optimizer._plans.get(key, (None, None))
        if planned_for != settings:
            launch = op.plan([operands], options)
            optimizer._plans[key] = settings, launch
    if launch is None:
        commands = op.commands([operands], options)
    else:
        commands = launch(addresses_of([operands.param]), addresses_of([operands.grad]), options)
    for command in commands:
        command()


def _layout(operands: StepOperands) -> object:
    """All that a plan has taken from validated, contiguous operands."""
    param, grad, step, _, _, _, *noise_keys = operands
    passed = [(each.shape, each.dtype, each.device, each.data_ptr() % ALIGNMENT) for each in (param, grad)]
    count = None if step is None else (step.device, step.data_ptr())
    return passed, count, operands.state_addresses(), noise_keys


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


def _mark_written(written: Sequence[Tensor], params: Sequence[Tensor]) -> None:
    torch.autograd.graph.increment_version(written)
    if written is not params:
        torch.autograd.graph.increment_version([param for param in params if type(param) is DTensor])


def _unplanned(op: FusedStep, batch: Sequence[StepOperands], options: Any) -> list[Command]:
    def kind(each: StepOperands) -> object:
        return each.param.device, each.step is None, len(each.scales), len(each.corrections)

    commands: list[Command] = []
    for positions in _group(batch, kind):
        alike = [batch[position] for position in positions]
        commands += *count_step((each.step for each in alike), options), *op.commands(alike, options)
    return commands


def _plan(op: FusedStep, batch: list[StepOperands], step: GroupStep, state: dict[Tensor, State]) -> _GroupPlan | None:
    tensors = StepTensors.of(step.params(), state)
    # A gradient that had to be redistributed, waited for or copied cannot be found by its address.
    if any(type(grad) is not Tensor or each.grad is not grad for each, grad in zip(batch, tensors.grads, strict=True)):
        return None
    launches = []
    for positions in _group(batch, lambda each: each.param.device):
        alike = [batch[position] for position in positions]
        launch = op.plan(alike, step.options)
        if launch is None:
            return None
        launches.append((np.array(positions), addresses_of([each.param for each in alike]), launch))
    try:
        guard = StepGuard(tensors)
    except RuntimeError:  # other code keeps a tensor with no memory in the state
        return None
    counts = [each.step for each in batch if each.step is not None]
    host_counts = HostCounts(counts) if counts and all(count.is_cpu for count in counts) else None
    position_of = {id(tensor): position for position, tensor in enumerate(tensors.dense)}
    counted = [
        position_of[id(state[param]["step"])]
        for param, each in zip(step.params(), batch, strict=True)
        if each.step is not None
    ]
    written = Footprint.of(tensor for each in batch for tensor in each.written()).sorted()
    return _GroupPlan(_settings(step), guard, launches, host_counts, counted, written, Footprint.of(tensors.grads))


def _group(batch: Sequence[StepOperands], key: Callable[[StepOperands], object]) -> list[list[int]]:
    groups = defaultdict(list)
    for position, operands in enumerate(batch):
        groups[key(operands)].append(position)
    return list(groups.values())
