"""Planning the fused Adam step: one launch for all tensors of a kernel variant, and one pass over memory."""

from collections.abc import Sequence

import numpy as np
import torch

from ...adam import AdamOptions
from ...commands import Command, run_whole
from ...optim import Launch, StepOperands, contiguous_commands, group_by_variant
from ..simd.memory import DTYPE_IDS
from .adam_kernel import AdamJob, TensorEntry, kernel

_TASK_ELEMENTS = 1 << 16


def adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> None:
    run_whole(contiguous_commands(plan_adam_step, batch, options))


def plan_adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> Launch:
    plans = [
        (variant, np.array(indices), *_table([batch[index] for index in indices], options.block_size))
        for variant, indices in group_by_variant(batch, _variant_of).items()
    ]

    def launch(grads: np.ndarray, options: AdamOptions) -> list[Command]:
        if options.grad_scale is not None or options.found_inf is not None:
            raise ValueError("The CPU's Adam step takes no grad_scale or found_inf. Call GradScaler.unscale_ instead.")
        lr, rate, commands = float(options.lr), options.weight_decay, []
        decay, l2 = (1 - lr * rate, 0.0) if options.decoupled_weight_decay else (1.0, rate)
        for variant, indices, table, tasks, elements in plans:
            table["grad"] = grads[indices]
            job = AdamJob(
                *(table.ctypes.data, tasks, options.block_size, options.stochastic_round),
                *(lr, options.beta1, options.beta2, options.eps, decay, l2, -1.0 if options.maximize else 1.0),
            )
            job.table = table  # the job holds only its address
            commands.append(
                kernel(*variant, l2 != 0).command(min(elements // _TASK_ELEMENTS, torch.get_num_threads()), job)
            )
        return commands

    return launch


def _variant_of(tensors: StepOperands) -> tuple[int, int, bool, bool, bool]:
    """The leading arguments of `kernel`."""
    param, grad, _, moments, scales, corrections, *_ = tensors
    return DTYPE_IDS[param.dtype], DTYPE_IDS[grad.dtype], bool(scales), len(moments) == 3, bool(corrections)


def _table(batch: Sequence[StepOperands], block_size: int) -> tuple[np.ndarray, int, int]:
    """Build a `TensorEntry` for each parameter, and count the tasks and elements in all of them."""
    entries, tasks, elements = [], 0, 0
    for tensors in batch:
        param, _, step, *_, seed, first_index, index_stride = tensors
        rows, columns = tensors.kernel_shape()
        elements += rows * columns
        blocks_per_row = -(-columns // block_size)
        blocks_per_task = _TASK_ELEMENTS // min(columns, block_size)
        first_task, tasks = tasks, tasks + -(-rows * blocks_per_row // blocks_per_task)
        operands = param.data_ptr(), 0, step.data_ptr(), seed, first_index, index_stride
        work = columns, blocks_per_row, rows * blocks_per_row, blocks_per_task, first_task, tasks
        entries.append((*operands, *work, *tensors.state_addresses()))
    return np.array(entries, dtype=np.dtype(TensorEntry)), tasks, elements
