"""A loop that moves the bytes of an 8-bit Adam step on fp32 parameters, with next to no arithmetic."""

from collections.abc import Callable
from typing import Any

import torch
from numba import int32

from qtensor.kernels.cpu.optim.step_loop import PREFETCH_ELEMENTS
from qtensor.kernels.cpu.simd.memory import load, prefetch, store
from qtensor.kernels.cpu.simd.runtime import Kernel, claim_task, inline, job_type
from qtensor.kernels.cpu.simd.target import LANES

_TASK_ELEMENTS = 1 << 16


@inline
def _read(address: int, index: int) -> Any:
    prefetch(address + 4 * (index + PREFETCH_ELEMENTS))
    return load(int32, address, index, LANES)


def _move(job: Any) -> None:
    while True:
        start = claim_task(job) * _TASK_ELEMENTS
        if start >= job.elements:
            return
        for at in range(start, start + _TASK_ELEMENTS, 4 * LANES):
            for index in range(at, at + 4 * LANES, LANES):
                store(int32, job.param, index, LANES, _read(job.param, index) + _read(job.grad, index))
            store(int32, job.first, at // 4, LANES, _read(job.first, at // 4) + 1)
            store(int32, job.second, at // 4, LANES, _read(job.second, at // 4) + 1)


def moving_bytes(elements: int) -> Callable[[], None]:
    elements -= elements % _TASK_ELEMENTS
    tensors = [torch.ones(elements, dtype=dtype) for dtype in (torch.int32, torch.int32, torch.uint8, torch.uint8)]
    kernel = Kernel(_move, job_type("elements", "param", "grad", "first", "second"))
    return lambda: kernel(torch.get_num_threads(), elements, *(tensor.data_ptr() for tensor in tensors))
