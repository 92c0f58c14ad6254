"""Kernels that treat each row of a matrix on its own."""

from typing import Any

from ..simd.runtime import Kernel, claim_task

TASK_ELEMENTS = 1 << 14


def row_kernel(name: str, process_row: Any, job_type: Any) -> Kernel:
    """Build the kernel that calls `process_row(job, row)` for each of `job.rows` rows of `job.K` elements."""

    def each_row(job: Any) -> None:
        height = TASK_ELEMENTS // job.K + 1
        while True:
            first_row = claim_task(job) * height
            if first_row >= job.rows:
                return
            for row in range(first_row, min(first_row + height, job.rows)):
                process_row(job, row)

    return Kernel(each_row, job_type, f"_{name}")
