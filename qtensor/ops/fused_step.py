"""The op of a fused optimizer step, for any optimizer."""

from collections.abc import Sequence
from typing import Any

import torch

from ..backend import kernel, planner
from ..kernels.blocks import scale_shape
from ..kernels.optim import Launch, StepOperands
from .blocks import check_block_format
from .library import FLOAT_DTYPES, FP32, INT8, UINT8, check_has_storage, define, expect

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
    """

    def __init__(self, name: str, options: Any, moment_counts: Sequence[int]) -> None:
        self._name, self._options, self._moment_counts = name, options, moment_counts
        scalars = ", ".join(f"{kind.__name__} {field}" for field, kind in options.__annotations__.items())
        # It is safe in a CUDA graph only if the step counts are on the device.
        register = define(f"{name}({_OPERANDS}, {scalars}) -> ()", lambda *_: None, torch.Tag.cudagraph_unsafe)
        self._op = register(self._run)

    def __call__(self, batch: Sequence[StepOperands], options: Any) -> None:
        """Step parameters that are on one device and have the same kinds of state."""
        params, grads, steps, moments, scales, corrections, *noise_keys = zip(*batch, strict=True)
        state = [
            [each for field in zip(*kind, strict=True) for each in field] for kind in (moments, scales, corrections)
        ]
        self._op(params, grads, steps, *state, [key for field in noise_keys for key in field], *options)

    def plan(self, batch: Sequence[StepOperands], options: Any) -> Launch | None:
        """Check parameters on one device once for many steps. Return None if their backend or strides forbid that."""
        plan = planner(self._name, batch[0].param.device.type)
        if plan is None or not all(each.param.is_contiguous() and each.grad.is_contiguous() for each in batch):
            return None
        for operands in batch:
            _check(operands, options.block_size)
        return plan(batch, options)

    def _run(self, *arguments: Any) -> None:
        params, grads, steps, moments, scales, corrections, noise_keys, *scalars = arguments
        count, options = len(params), self._options(*scalars)
        if not count:
            return
        check_block_format("power", options.block_size)
        if (
            not count == len(grads) == len(steps) == len(noise_keys) / 3
            or len(moments) / count not in self._moment_counts
            or len(scales) not in (0, len(moments))
            or len(corrections) not in (0, count, 2 * count)
            or len({param.device for param in params}) > 1
        ):
            raise ValueError(f"{self._name} takes parameters on one device, each with the same kinds of state.")
        batch = []
        for i in range(count):
            state = moments[i::count], scales[i::count], corrections[i::count]
            batch.append(StepOperands(params[i], grads[i], steps[i], *state, *noise_keys[i::count]))
            _check(batch[-1], options.block_size)
        with torch.no_grad():
            kernel(self._name, params[0].device.type)(batch, options)
        torch.autograd.graph.increment_version([*params, *moments, *scales, *corrections])


def _check(operands: StepOperands, block_size: int) -> None:
    param, grad, step, moments, scales, corrections, *_ = operands
    shape, device = param.shape, param.device
    expect("a parameter", param, shape, FLOAT_DTYPES[1:] if corrections else FLOAT_DTYPES, device)
    expect("a gradient", grad, shape, FLOAT_DTYPES, device)
    expect("a step count", step, (), FP32, step.device if step.is_cpu else device)
    check_has_storage("a parameter", param)
    check_has_storage("a gradient", grad)
    for name, state, state_shape, dtypes in (
        ("a moment", moments, shape, UINT8 if scales else FP32),
        ("a moment's scale", scales, scale_shape(shape, block_size), FP32),
        ("a correction", corrections, shape, INT8),
    ):
        for tensor in state:
            check_has_storage(name, tensor)
            expect(name, tensor, state_shape, dtypes, device)
            if not tensor.is_contiguous():
                raise ValueError(f"{name} of shape {list(tensor.shape)} must be contiguous.")
