"""Stepping some parameters of one group, by a cached launch plan where possible."""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._compat import dtensor_spec, foreach_add_, local_tensor
from ..distributed.dtensor import shard_like
from ..kernels.optim import Launch, StepOperands
from ..ops.fused_step import FusedStep
from ..ops.launch_cache import is_traced
from ..tensors.blockwise.state import OptimState8bit
from . import checks
from .state import State, StateSpec


class _GroupLaunch(NamedTuple):
    by_device: list[tuple[np.ndarray, Launch]]  # each with the positions of its gradients
    host_counts: list[ctypes.c_float]  # adding to a scalar tensor takes 20 times as long


def prepare_step(
    optimizer: Any, group: dict[str, Any], first_index: int, chosen: Sequence[int], spec: StateSpec, options: Any
) -> Callable[[], None]:
    """Check the chosen parameters that have gradients, create their state, and return a function that steps them.

    A parameter's index in the optimizer seeds its rounding noise. `first_index` is that of the group's first one.
    """
    indices = [index for index in chosen if group["params"][index - first_index].grad is not None]
    if not indices:
        return lambda: None
    params, state = [group["params"][index - first_index] for index in indices], optimizer.state
    settings, written, grads = _dependencies(params, state, (spec, indices))
    if (launch := optimizer._launches.get(chosen[0], settings, written, grads)) is None:
        names, batch = group.get("param_names"), []
        for index, param in zip(indices, params, strict=True):
            name = names[index - first_index] if names else index
            checks.check_parameter(param, name)
            checks.check_gradient(param.grad, name)
            spec.conform(state[param], param)
            batch.append(spec.operands(param, shard_like(param.grad, param), state[param], seed=index))
        settings, written, grads = _dependencies(params, state, (spec, indices))
        if (launch := _plan(optimizer._fused_step, batch, grads, options)) is None:
            return functools.partial(_step_through_the_op, optimizer._fused_step, params, batch, options)
        optimizer._launches.put(chosen[0], settings, written, grads, launch)

    def step() -> None:
        for count in launch.host_counts:
            count.value += 1
        if not launch.host_counts:
            foreach_add_([state[param]["step"] for param in params], 1)
        addresses = np.array([*map(Tensor.data_ptr, grads)])
        for positions, device_launch in launch.by_device:
            device_launch(addresses[positions], options)
        torch.autograd.graph.increment_version([*written, *(param for param in params if type(param) is DTensor)])

    return step


def _step_through_the_op(op: FusedStep, params: list[Tensor], batch: Sequence[StepOperands], options: Any) -> None:
    kinds = defaultdict(list)
    for operands in batch:
        kinds[operands.param.device, len(operands.scales), len(operands.corrections)].append(operands)
    for alike in kinds.values():
        foreach_add_([operands.step for operands in alike], 1)
        op(alike, options)
    torch.autograd.graph.increment_version(params)


def _plan(op: FusedStep, batch: Sequence[StepOperands], grads: list[Tensor], options: Any) -> _GroupLaunch | None:
    # A gradient that had to be redistributed or waited for cannot be found by its address.
    if is_traced() or any(
        type(grad) is not Tensor or each.grad is not grad for each, grad in zip(batch, grads, strict=True)
    ):
        return None
    by_device, launches = defaultdict(list), []
    for position, operands in enumerate(batch):
        by_device[operands.param.device].append(position)
    for positions in by_device.values():
        if (launch := op.plan([batch[position] for position in positions], options)) is None:
            return None
        launches.append((np.array(positions), launch))
    on_host = all(operands.step.is_cpu for operands in batch)
    return _GroupLaunch(launches, [ctypes.c_float.from_address(each.step.data_ptr()) for each in batch if on_host])


def _dependencies(
    params: list[Any], state: dict[Tensor, State], key: object
) -> tuple[list, list[Tensor], list[Tensor]]:
    """The settings, the written tensors and the gradients that a launch relies on. This runs on every step."""
    settings, written, grads = [key], [], []
    for param in params:
        shard, grad = param, param.grad
        if type(param) is DTensor and type(grad) is DTensor:
            settings += dtensor_spec(param).placements, dtensor_spec(grad).placements
            shard, grad = local_tensor(param), local_tensor(grad)
        written.append(shard)
        grads.append(grad)
        for value in state.get(param, {}).values():
            value = local_tensor(value) if type(value) is DTensor else value
            if type(value) is OptimState8bit:
                settings += value._format, value._view
                written += value.codes, value.scale
            elif isinstance(value, Tensor):
                written.append(value)
    return settings, written, grads
