"""Planning the fused Adam step: all tensors of a kind go in one launch, which makes one pass over memory."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...adam import AdamOptions
from ...blocks import matrix_shape
from ...optim import Launch, StepOperands, step_contiguously
from ..simd.memory import FLOAT_KINDS
from .adam_kernel import Entry, kernel

_TASK_ELEMENTS = 1 << 16


def adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> None:
    step_contiguously(plan_adam_step, batch, options)


def plan_adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> Launch:
    kinds = defaultdict(list)
    for index, tensors in enumerate(batch):
        formats = bool(tensors.scales), len(tensors.moments) == 3, bool(tensors.corrections)
        if tensors.param.numel():
            kinds[FLOAT_KINDS[tensors.param.dtype], FLOAT_KINDS[tensors.grad.dtype], *formats].append(index)
    plans = [
        (kind, np.array(indices), *_table([batch[index] for index in indices], options.block_size))
        for kind, indices in kinds.items()
    ]

    def launch(grads: np.ndarray, options: AdamOptions) -> None:
        lr, rate = float(options.lr), options.weight_decay
        decay, l2 = (1 - lr * rate, 0.0) if options.decoupled_weight_decay else (1.0, rate)
        for kind, indices, table, tasks, elements in plans:
            table["grad"] = grads[indices]
            kernel(*kind, l2 != 0)(
                elements // _TASK_ELEMENTS,
                *(table.ctypes.data, tasks, options.block_size, options.stochastic_round),
                *(lr, options.beta1, options.beta2, options.eps, decay, l2, -1.0 if options.maximize else 1.0),
            )

    return launch


def _table(batch: Sequence[StepOperands], block_size: int) -> tuple[np.ndarray, int, int]:
    """An entry for each tensor, and the numbers of tasks and of elements in them."""
    entries, tasks, elements = [], 0, 0
    for param, _, step, moments, scales, corrections, seed, first_index, index_stride in batch:
        rows, columns = matrix_shape(param.shape)
        elements += rows * columns
        if not scales and index_stride == columns:
            rows, columns = 1, rows * columns  # without scales, nothing marks the end of a row
        blocks_per_row = -(-columns // block_size)
        blocks_per_task = _TASK_ELEMENTS // min(columns, block_size)
        first_task, tasks = tasks, tasks + -(-rows * blocks_per_row // blocks_per_task)
        state = [0] * 8
        for start, tensors in ((0, moments), (3, scales), (6, corrections)):
            for slot, tensor in enumerate(tensors, start):
                state[slot] = tensor.data_ptr()
        entries.append(
            (
                *(param.data_ptr(), 0, step.data_ptr(), seed, first_index, index_stride),
                *(columns, blocks_per_row, rows * blocks_per_row, blocks_per_task, first_task, tasks, *state),
            )
        )
    return np.array(entries, dtype=np.dtype(Entry)), tasks, elements
