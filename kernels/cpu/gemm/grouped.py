"""The grouped int8 GEMM: one launch runs the GEMV or the tiled GEMM for each expert that has tokens.

The first thread to arrive writes a `GemmJob` for each such group. Every thread then goes round all of them, from a
starting point of its own, and claims whatever tasks are left. So a thread mostly works alone, on tokens that are in its
own cache, and helps the others once its share is done.
"""

import ctypes
import functools
from typing import Any

from numba import int32, int64

from ..simd.memory import float_size, read, store_float, write
from ..simd.runtime import Kernel, atomic_add, inline, job_type, struct_reader
from ..simd.target import LANES
from ..simd.vectors import splat
from . import gemv, tiled
from .job import GemmJob, waiter
from .microkernels import RegisterTile
from .saturation import REMAINDER_BYTES_PER_CODE

# `whole` is the address of a GemmJob for all rows and the first expert. The strides are in bytes, between experts.
GroupedJob = job_type(
    *("whole", "offsets", "experts", "weight_stride", "scale_stride", "smoothing_stride", "jobs", "groups"),
    counters=("ready",),
)
_JOB_BYTES = ctypes.sizeof(GemmJob)

_gemm_job = struct_reader(GemmJob)
_wait_for_jobs = waiter("ready")


@inline
def _add_group(job: Any, expert: int, start: int, end: int) -> None:
    for word in range(_JOB_BYTES // 8):
        write(int64, job.jobs + job.groups * _JOB_BYTES, word, read(int64, job.whole, word))
    group = _gemm_job(job.jobs, job.groups)
    job.groups += 1
    group.M = end - start
    group.x += start * group.K * float_size(group.dtype_id)
    group.output += start * group.N * float_size(group.output_dtype_id)
    group.workspace += start * group.token_bytes
    group.remainders_offset += start * group.token_bytes * (REMAINDER_BYTES_PER_CODE - 1)  # from the moved workspace
    group.weight += expert * job.weight_stride
    group.scale += expert * job.scale_stride
    group.smoothing += expert * job.smoothing_stride
    group.input_scale += 4 * expert if group.input_scale else 0
    group.zero_point += 4 * expert if group.zero_point else 0


@inline
def _write_jobs(job: Any, whole: Any) -> None:
    """Write and publish the groups' jobs, and then zero the rows that belong to none."""
    start = 0
    for expert in range(job.experts):
        end = min(read(int32, job.offsets, expert), whole.M)
        if end > start:
            _add_group(job, expert, start, end)
            start = end
    atomic_add(job, "ready", 1)
    size = whole.M * whole.N
    for index in range(start * whole.N, size, LANES):
        store_float(whole.output_dtype_id, whole.output, index, min(size - index, LANES), splat(0.0))


@functools.cache
def kernel(vnni: bool, tile: RegisterTile) -> Kernel:
    run_gemv, run_tiles = gemv.worker(vnni, 1), tiled.worker(tile)

    def grouped_gemm(job: Any) -> None:
        whole, thread = _gemm_job(job.whole, 0), atomic_add(job, "claimed", 1)
        if thread == 0:
            _write_jobs(job, whole)
        _wait_for_jobs(job, 1)
        packed, first = tiled.packing_buffer(whole, thread), thread * job.groups // whole.threads
        for turn in range(job.groups):
            group = _gemm_job(job.jobs, (first + turn) % job.groups)
            if group.M < tiled.MIN_M:
                run_gemv(group)
            else:
                run_tiles(group, packed)

    return Kernel(grouped_gemm, GroupedJob, f"_{vnni:d}_{tile}")
