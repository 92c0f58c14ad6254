"""Stepping one group, and repeating that step cheaply for as long as its tensors stay where they are.

Checking a parameter and describing it to the kernel takes some 30 µs, far longer than stepping a small one. So the
planned launches are kept, under a fingerprint of all that they rely on. Nothing here keeps a tensor alive: state
that is offloaded between steps really is freed.
"""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import backend, ops
from ..distributed.dtensor import shard_like
from ..kernels.adam import AdamOptions
from ..kernels.optim import Launch, StepOperands
from ..tensors.blockwise.state import OptimState8bit
from . import checks
from .state import Layout, State, kernel_view


class _Survey(NamedTuple):
    fingerprint: list[Any]
    written: list[Tensor]
    grads: np.ndarray  # their addresses


class _Plan(NamedTuple):
    fingerprint: list[Any]
    launches: list[tuple[np.ndarray, Launch]]  # each with the places of its gradients
    host_counts: list[ctypes.c_float] | None  # adding to a scalar tensor takes 20 times as long


class GroupStepper:
    def __init__(self) -> None:
        self._plan: _Plan | None = None

    def prepare(
        self, group: dict[str, Any], state: dict[Tensor, State], layout: Layout, options: AdamOptions, first_seed: int
    ) -> Callable[[], None]:
        """Check the group and make any state that it lacks. What this returns takes the step."""
        places = [place for place, param in enumerate(group["params"]) if param.grad is not None]
        if not places:
            return lambda: None
        params = [group["params"][place] for place in places]
        settings = layout, first_seed, places, backend.kernel("adam_step", params[0].device.type)
        survey = _survey(params, state, settings) if self._plan else None
        if survey is None or self._plan is None or survey.fingerprint != self._plan.fingerprint:
            names = group.get("param_names") or range(first_seed, first_seed + len(group["params"]))
            batch = [
                _checked_view(param, names[place], state, layout, first_seed + place)
                for place, param in zip(places, params, strict=True)
            ]
            survey = _survey(params, state, settings)
            self._plan = survey and _plan(batch, survey, options)
            if survey is None or self._plan is None:
                return functools.partial(_step_through_the_op, params, batch, options)
        counts = [] if self._plan.host_counts else [state[param]["step"] for param in params]
        return functools.partial(_step_as_planned, self._plan, survey, counts, options)


def _checked_view(param: Any, name: str | int, state: dict[Tensor, State], layout: Layout, seed: int) -> StepOperands:
    checks.check_parameter(param, name)
    checks.check_gradient(param.grad, name)
    layout.conform(state[param], param)
    return kernel_view(param, shard_like(param.grad, param), state[param], layout, seed)


def _step_through_the_op(params: list[Tensor], batch: Sequence[StepOperands], options: AdamOptions) -> None:
    kinds = defaultdict(list)
    for tensors in batch:
        kinds[tensors.param.device, len(tensors.scales), len(tensors.corrections)].append(tensors)
    for alike in kinds.values():
        torch._foreach_add_([tensors.step for tensors in alike], 1)
        ops.adam_step(alike, options)
    torch.autograd.graph.increment_version(params)


def _step_as_planned(plan: _Plan, survey: _Survey, device_counts: list[Tensor], options: AdamOptions) -> None:
    for count in plan.host_counts or ():
        count.value += 1
    if device_counts:
        torch._foreach_add_(device_counts, 1)
    for places, launch in plan.launches:
        launch(survey.grads[places], options)
    torch.autograd.graph.increment_version(survey.written)


def _plan(batch: Sequence[StepOperands], survey: _Survey, options: AdamOptions) -> _Plan | None:
    if [tensors.grad.data_ptr() for tensors in batch] != survey.grads.tolist():  # some had to be redistributed
        return None
    by_device, launches = defaultdict(list), []
    for place, tensors in enumerate(batch):
        by_device[tensors.param.device].append(place)
    for places in by_device.values():
        if (launch := ops.plan_adam_step([batch[place] for place in places], options)) is None:
            return None
        launches.append((np.array(places), launch))
    on_host = all(tensors.step.is_cpu for tensors in batch)
    counts = [ctypes.c_float.from_address(tensors.step.data_ptr()) for tensors in batch] if on_host else None
    return _Plan(survey.fingerprint, launches, counts)


def _survey(params: list[Any], state: dict[Tensor, State], settings: object) -> _Survey | None:
    """None where addresses do not tell the whole story.

    This runs on every step, and its time goes to cache misses, so it reads all that it needs of a tensor at once.
    """
    if ops.is_observed():
        return None
    fingerprint, grads = [settings], []
    written: list[Tensor] = []
    try:
        for param in params:
            shard, grad = param, param.grad
            if type(param) is DTensor and type(grad) is DTensor:
                fingerprint += param._spec.placements, grad._spec.placements
                shard, grad = param._local_tensor, grad._local_tensor
                written.append(param)
            if type(grad) is not Tensor or type(shard) is DTensor:
                return None
            fingerprint += shard.data_ptr(), shard.shape, shard.dtype, shard.is_contiguous()
            fingerprint += grad.get_device(), grad.shape, grad.dtype, grad.is_contiguous()
            grads.append(grad.data_ptr())
            written.append(shard)
            for value in state.get(param, {}).values():
                piece: Any = value._local_tensor if type(value) is DTensor else value
                fingerprint.append(id(piece))  # a view that replaces a piece of state has its address and size
                for tensor in (piece.codes, piece.scale) if type(piece) is OptimState8bit else (piece,):
                    fingerprint += tensor.data_ptr(), tensor.nbytes
                    written.append(tensor)
    except (RuntimeError, AttributeError):  # a sparse gradient, or state that is no tensor
        return None
    addresses = np.array(grads)
    fingerprint += (addresses % 16).tobytes(), (addresses == 0).tobytes()
    return _Survey(fingerprint, written, addresses)
