"""The pointer table that makes a fused step a multi-tensor kernel: a row of int64 fields for each parameter."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import triton
import triton.language as tl

from ..optim import INDEX_STRIDE, SEED_STRIDE, HostCounts, StepOperands
from .runtime import ceil_div

FIRST_PROGRAM, ROWS, COLUMNS, BLOCKS, NOISE, ROW_NOISE, STEP, STEP_ADDRESS, PARAM, GRAD = map(tl.constexpr, range(10))
MOMENTS, SCALES, CORRECTIONS, _FIELDS = map(tl.constexpr, (10, 13, 16, 18))  # three, three and two addresses

_UINT32 = 0xFFFF_FFFF

# Every replay of a CUDA graph reads its tables from the host again, and nothing tells us when a graph is gone.
_captured_tables: list[Tensor] = []


class TensorTable:
    """The table for one launch, kept on the host between steps."""

    def __init__(self, batch: Sequence[StepOperands], width: int, blocks_per_program: int) -> None:
        entries, self.programs, self._device = [], 0, batch[0].param.device
        for tensors in batch:
            _, _, step, *_, seed, first_index, index_stride = tensors
            rows, columns = tensors.kernel_shape()
            blocks = rows * ceil_div(columns, width)
            noise = (seed * SEED_STRIDE + first_index * INDEX_STRIDE) & _UINT32, (index_stride * INDEX_STRIDE) & _UINT32
            count = 0, 0 if step is None or step.is_cpu else step.data_ptr()
            state = tensors.state_addresses()
            entries.append((self.programs, rows, columns, blocks, *noise, *count, 0, 0, *state))
            self.programs += ceil_div(blocks, blocks_per_program)
        self._entries = np.array(entries, dtype=np.int64)
        on_host = {i: each.step for i, each in enumerate(batch) if each.step is not None and each.step.is_cpu}
        self._counted_on_host = np.array(list(on_host), dtype=np.int64)
        self._host_counts = HostCounts([*on_host.values()]) if on_host else None

    def send(self, params: np.ndarray, grads: np.ndarray) -> Tensor:
        """Fill in this step's addresses and step counts, and start copying the table to the parameters' device."""
        self._entries[:, PARAM.value], self._entries[:, GRAD.value] = params, grads
        if self._host_counts:
            self._entries[self._counted_on_host, STEP.value] = self._host_counts.read()
        table = torch.from_numpy(self._entries)
        return _send(table, self._device, bool(self._host_counts)) if self._device.type == "cuda" else table


def _send(table: Tensor, device: torch.device, has_host_counts: bool) -> Tensor:
    with torch.cuda.device(device):
        capturing = torch.cuda.is_current_stream_capturing()
        if capturing and has_host_counts:
            raise RuntimeError(
                "The Adam step cannot be captured in a CUDA graph while its step counts are on the CPU: "
                "every replay would repeat this count. Create the optimizer with capturable=True."
            )
        pinned = table.pin_memory()  # a copy from pageable memory may wait for the stream
        if capturing:
            _captured_tables.append(pinned)
        return pinned.to(device, non_blocking=True)


@triton.jit
def find_entry(table: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """Find the row of the parameter that this program steps, by binary search."""
    low, high = entries * 0, entries
    while high - low > 1:
        middle = (low + high) // 2
        started = tl.load(table + middle * _FIELDS + FIRST_PROGRAM) <= tl.program_id(0)
        low, high = tl.where(started, middle, low), tl.where(started, high, middle)
    return table + low * _FIELDS


@triton.jit
def pointer_at(field: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(field).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def step_count(entry: tl.tensor) -> tl.tensor:
    step = tl.load(entry + STEP).to(tl.float32)
    if tl.load(entry + STEP_ADDRESS) != 0:
        step = tl.load(pointer_at(entry + STEP_ADDRESS, tl.float32, False))
    return step
