"""What every fused step shares: a table of tensors, and the threads' loop over the blocks in it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numba import float32, int64

from ...commands import Command
from ...optim import INDEX_STRIDE, SEED_STRIDE, STEP_STRIDE, Launch, StepOperands, group_by_variant
from ..simd.memory import read
from ..simd.runtime import Kernel, claim_task, job_type, struct, struct_reader
from ..simd.vectors import lane_ids

PREFETCH_ELEMENTS = 1024
_TASK_ELEMENTS = 1 << 16
_NO_STEP = np.zeros(1, dtype=np.float32)

TensorEntry = struct(
    *("param", "grad", "step", "seed", "first_index", "index_stride"),
    *("columns", "blocks_per_row", "blocks", "blocks_per_task", "first_task", "end_task"),
    *("first", "second", "largest", "first_scale", "second_scale", "largest_scale", "high", "low"),
)
_entry_at = struct_reader(TensorEntry)


def step_job_type(*hyperparameters: str) -> Any:
    return job_type("entries", "tasks", "block_size", "stochastic_round", doubles=("grad_factor", *hyperparameters))


def plan_step(
    batch: Sequence[StepOperands],
    block_size: int,
    variant_of: Callable[[StepOperands], Hashable],
    configure: Callable[[Any, Any], tuple[Kernel, Any, Sequence[float]]],
) -> Launch:
    """Plan one launch for all tensors of a kernel variant.

    `configure` takes a variant and a step's options, and gives the kernel, its job's type and its hyperparameters.
    """
    plans = [
        (variant, np.array(indices), *_table([batch[index] for index in indices], block_size))
        for variant, indices in group_by_variant(batch, variant_of).items()
    ]

    def launch(params: np.ndarray, grads: np.ndarray, options: Any) -> list[Command]:
        if options.found_inf is not None and options.found_inf:
            return []
        grad_factor = 1.0 if options.grad_scale is None else 1 / float(options.grad_scale)
        commands = []
        for variant, indices, table, tasks, elements in plans:
            table["param"], table["grad"] = params[indices], grads[indices]
            kernel, make_job, hyperparameters = configure(variant, options)
            job = make_job(
                table.ctypes.data, tasks, block_size, options.stochastic_round, grad_factor, *hyperparameters
            )
            job.table = table  # the job holds only its address
            commands.append(kernel.command(min(elements // _TASK_ELEMENTS, torch.get_num_threads()), job))
        return commands

    return launch


def _table(batch: Sequence[StepOperands], block_size: int) -> tuple[np.ndarray, int, int]:
    """Build a `TensorEntry` for each parameter, and count the tasks and elements in all of them."""
    entries, tasks, elements = [], 0, 0
    for tensors in batch:
        _, _, step, *_, seed, first_index, index_stride = tensors
        rows, columns = tensors.kernel_shape()
        elements += rows * columns
        blocks_per_row = -(-columns // block_size)
        blocks_per_task = _TASK_ELEMENTS // min(columns, block_size)
        first_task, tasks = tasks, tasks + -(-rows * blocks_per_row // blocks_per_task)
        count = _NO_STEP.ctypes.data if step is None else step.data_ptr()
        work = columns, blocks_per_row, rows * blocks_per_row, blocks_per_task, first_task, tasks
        entries.append((0, 0, count, seed, first_index, index_stride, *work, *tensors.state_addresses()))
    return np.array(entries, dtype=np.dtype(TensorEntry)), tasks, elements


def block_loop(step_args: Callable[..., Any], step_block: Callable[..., None]) -> Callable[[Any], None]:
    """Build a kernel's function, which calls `step_args` once a task and `step_block` for each of its blocks."""

    def fused_step(job: Any) -> None:
        cursor = 0
        while True:
            task = claim_task(job)
            if task >= job.tasks:
                return
            while task >= _entry_at(job.entries, cursor).end_task:
                cursor += 1
            entry = _entry_at(job.entries, cursor)
            step = read(float32, entry.step, 0)
            args = step_args(job, entry, step)
            noise = lane_ids() * INDEX_STRIDE + (entry.seed * SEED_STRIDE + int64(step) * STEP_STRIDE)
            first_block = (task - entry.first_task) * entry.blocks_per_task
            row, column = first_block // entry.blocks_per_row, first_block % entry.blocks_per_row * job.block_size
            for block in range(first_block, min(first_block + entry.blocks_per_task, entry.blocks)):
                start, width = row * entry.columns + column, min(job.block_size, entry.columns - column)
                index = entry.first_index + row * entry.index_stride + column
                step_block(args, entry, block, start, width, noise + index * INDEX_STRIDE)
                column += width
                if column == entry.columns:
                    row, column = row + 1, 0

    return fused_step
