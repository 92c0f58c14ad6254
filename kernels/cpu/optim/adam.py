"""Planning the fused Adam step: one launch for all tensors of a kernel variant, and one pass over memory."""

from collections.abc import Sequence
from typing import Any

from ...adam import AdamOptions
from ...commands import run_whole
from ...optim import Launch, StepOperands, contiguous_commands
from ..simd.memory import DTYPE_IDS
from ..simd.runtime import Kernel
from .adam_kernel import AdamJob, kernel
from .step_loop import plan_step


def adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> None:
    run_whole(contiguous_commands(plan_adam_step, batch, options))


def plan_adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> Launch:
    return plan_step(batch, options.block_size, _variant_of, _configure)


def _configure(variant: Any, options: AdamOptions) -> tuple[Kernel, Any, Sequence[float]]:
    lr, rate, sign = float(options.lr), options.weight_decay, -1.0 if options.maximize else 1.0
    decay, l2 = (1 - lr * rate, 0.0) if options.decoupled_weight_decay else (1.0, rate)
    return kernel(*variant, l2 != 0), AdamJob, (lr, options.beta1, options.beta2, options.eps, decay, l2, sign)


def _variant_of(tensors: StepOperands) -> tuple[int, int, bool, bool, bool]:
    """The leading arguments of `kernel`."""
    param, grad, _, moments, scales, corrections, *_ = tensors
    return DTYPE_IDS[param.dtype], DTYPE_IDS[grad.dtype], bool(scales), len(moments) == 3, bool(corrections)
