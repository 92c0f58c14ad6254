"""The op of a fused optimizer step, for any optimizer."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backend import kernel, planner
from ..kernels.blocks import MAX_BLOCK_SIZE, scale_shape
from ..kernels.commands import Command
from ..kernels.optim import Launch, StepOperands, contiguous_commands
from .launch_cache import is_traced
from .library import FLOAT_DTYPES, FP32, INT8, UINT8, check_power_of_two, define
from .validation import Footprint, check_writable, readable

# Each list holds one field of `StepOperands` for all parameters, then the next: all first moments, all second.
_OPERANDS = (
    "Tensor(a!)[] params, Tensor[] grads, Tensor[] steps, Tensor(b!)[] moments, Tensor(c!)[] scales, "
    "Tensor(d!)[] corrections, int[] noise_keys"
)


class FusedStep:
    """Defines `torch.ops.qtensor.<name>`, which runs the kernel of that name.

    Args:
        name: The kernel, a function of a list of `StepOperands` and the options.
        options: The named tuple of hyperparameters, with a `block_size`. Its annotations give the op's schema.
        moment_counts: How many moments a parameter may have.
        needs_steps: Whether each parameter must have a step count.
    """

    def __init__(self, name: str, options: Any, moment_counts: Sequence[int], needs_steps: bool = True) -> None:
        self.needs_steps = needs_steps
        self.can_skip = {"grad_scale", "found_inf"} <= {*options._fields}
        self._name, self._options, self._moment_counts = name, options, moment_counts
        scalars = ", ".join(
            f"Tensor? {field}=None" if kind == Tensor | None else f"{kind.__name__} {field}"
            for field, kind in options.__annotations__.items()
        )
        # It is safe in a CUDA graph only if the step counts are on the device.
        register = define(f"{name}({_OPERANDS}, {scalars}) -> ()", lambda *_: None, torch.Tag.cudagraph_unsafe)
        self._op = register(self._run)

    def validate_options(self, options: Any) -> Any:
        """Validate the options that are tensors. A kernel reads those on the device by their address."""
        return options._make(
            readable(name, each, (1,) * each.ndim, (each.dtype,), each.device) if isinstance(each, Tensor) else each
            for name, each in zip(options._fields, options, strict=True)
        )

    def validate(self, batch: Sequence[StepOperands], options: Any) -> list[list[StepOperands]]:
        """Validate the operands, and split them into stages whose members may be stepped at once.

        A parameter that shares memory with another gets a stage of its own, as in `torch.optim`'s loop.
        """
        batch = [_validate(operands, options.block_size) for operands in batch]
        owners = np.array([position for position, each in enumerate(batch) for _ in each.written()])
        written = Footprint.of(tensor for each in batch for tensor in each.written())
        grads = Footprint.of(each.grad for each in batch)
        is_shared = grads.count_overlaps(written.sorted()) > 0
        is_shared[owners[written.count_overlaps(written.sorted()) + written.count_overlaps(grads.sorted()) > 1]] = True
        alone = [[_separate(each)] for each in itertools.compress(batch, is_shared)]
        return [stage for stage in ([*itertools.compress(batch, ~is_shared)], *alone) if stage]

    def commands(self, batch: Sequence[StepOperands], options: Any) -> list[Command]:
        """Return the commands that step validated parameters, on one device and with the same kinds of state."""
        plan = None if is_traced() else planner(self._name, batch[0].param.device.type)
        if plan:
            return contiguous_commands(plan, batch, options)
        params, grads, steps, moments, scales, corrections, *noise_keys = zip(*batch, strict=True)
        state = [
            [each for field in zip(*kind, strict=True) for each in field] for kind in (moments, scales, corrections)
        ]
        keys = [key for field in noise_keys for key in field]
        counts = [step for step in steps if step is not None]
        return [functools.partial(self._op, params, grads, counts, *state, keys, *options)]

    def plan(self, batch: Sequence[StepOperands], options: Any) -> Launch | None:
        """Plan many steps of validated parameters on one device. Return None if the backend or strides forbid it."""
        plan = planner(self._name, batch[0].param.device.type)
        return plan(batch, options) if plan and all(each.is_contiguous() for each in batch) else None

    def _run(self, *arguments: Any) -> None:
        params, grads, steps, moments, scales, corrections, noise_keys, *scalars = arguments
        count = len(params)
        options = self._options(*scalars)
        if not count:
            return
        check_power_of_two("block_size", options.block_size, MAX_BLOCK_SIZE)
        if (
            not count == len(grads) == len(noise_keys) / 3
            or (len(steps) != count and (steps or self.needs_steps))
            or len(moments) / count not in self._moment_counts
            or len(scales) not in (0, len(moments))
            or len(corrections) not in (0, count, 2 * count)
            or len({param.device for param in params}) > 1
        ):
            raise ValueError(f"{self._name} takes parameters on one device, each with the same kinds of state.")
        batch = []
        for i in range(count):
            state = moments[i::count], scales[i::count], corrections[i::count]
            batch.append(StepOperands(params[i], grads[i], steps[i] if steps else None, *state, *noise_keys[i::count]))
        with torch.no_grad():
            for stage in self.validate(batch, options):
                kernel(self._name, params[0].device.type)(stage, self.validate_options(options))
        torch.autograd.graph.increment_version([*params, *moments, *scales, *corrections])


def _validate(operands: StepOperands, block_size: int) -> StepOperands:
    param, grad, step, moments, scales, corrections, *_ = operands
    shape, device = param.shape, param.device
    check_writable("a parameter", param, shape, FLOAT_DTYPES[1:] if corrections else FLOAT_DTYPES, device)
    if step is not None:
        check_writable("a step count", step, (), FP32, step.device if step.is_cpu else device)
    for name, state, state_shape, dtypes in (
        ("a moment", moments, shape, UINT8 if scales else FP32),
        ("a moment's scale", scales, scale_shape(shape, block_size), FP32),
        ("a correction", corrections, shape, INT8),
    ):
        for tensor in state:
            check_writable(name, tensor, state_shape, dtypes, device)
            if not tensor.is_contiguous():
                raise ValueError(f"{name} of shape {list(tensor.shape)} must be contiguous.")
    return operands._replace(grad=readable("a gradient", grad, shape, FLOAT_DTYPES, device))


def _separate(operands: StepOperands) -> StepOperands:
    """Return operands that share no memory among themselves, by copying the gradient if need be."""
    written = Footprint.of(operands.written())
    if (written.count_overlaps(written.sorted()) > 1).any():
        raise ValueError(
            f"A parameter of shape {list(operands.param.shape)} and its optimizer state share memory. "
            "Give each entry of the state a tensor of its own, with clone()."
        )
    is_aliased = Footprint.of([operands.grad]).count_overlaps(written.sorted()).any()
    return operands._replace(grad=operands.grad.clone()) if is_aliased else operands
