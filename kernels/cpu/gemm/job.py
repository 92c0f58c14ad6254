"""What the GEMV and the tiled GEMM share: their job, its first phase, and the epilogue.

One launch runs a whole layer, with M tokens, N output channels and K input features. Its threads first quantize the
tokens into a workspace, or copy them there if `x_scale` says that `x` holds codes already. They then wait for one
another, and multiply one block of weight rows at a time. A dword is four codes, which fill one lane.
"""

from collections.abc import Callable
from typing import Any

from numba import float32, int8

from ..simd.memory import load, load_float, read, store, store_float, write
from ..simd.runtime import atomic_add, atomic_load, inline, job_type, yield_core
from ..simd.target import LANES
from ..simd.vectors import Vec, to_float
from .activations import QUANTIZER_FIELDS, quantize_row
from .reuse import refresh_quantizer, refresh_token

GemmJob = job_type(
    *QUANTIZER_FIELDS,
    *("x_scale", "M", "weight", "scale", "N", "bias", "bias_dtype_id", "output_dtype_id"),
    *("threads", "token_bytes", "packed_offset", "remainders_offset", "workspace", "output"),
    *("kept", "has_kept_quantizer"),  # see reuse.py. `kept` is zero if the job keeps nothing.
    counters=("claimed_tokens", "ready_tokens", "claimed_buffers", "claimed_quantizer", "ready_quantizer"),
)

# A token's slot in the workspace starts with a header of 32-bit fields. Its codes follow, padded to whole vectors.
SCALE = 0  # the first field
HEADER_BYTES = VECTOR_BYTES = 4 * LANES

_TASK_ELEMENTS = 1 << 12
_SPINS_BEFORE_YIELD = 1 << 16  # by then, the awaited thread has probably been descheduled


@inline
def padded_k(K: int) -> int:
    return -(-K // VECTOR_BYTES) * VECTOR_BYTES


@inline
def token_at(job: Any, token: int) -> int:
    return job.workspace + token * job.token_bytes


@inline
def _load_token(job: Any, token: int) -> None:
    header = token_at(job, token)
    if not job.x_scale:
        write(float32, header, SCALE, quantize_row(job, token, header + HEADER_BYTES))
        return
    write(float32, header, SCALE, read(float32, job.x_scale, token))
    for k in range(0, job.K, LANES):
        store(int8, header + HEADER_BYTES, k, LANES, load(int8, job.x, token * job.K + k, job.K - k))


def token_preparer(finish: Callable[[Any, int], None]) -> Any:
    """Build the first phase, which calls `finish(job, token)` once a token's codes are in the workspace."""

    def prepare_tokens(job: Any) -> None:
        if job.kept:
            if atomic_add(job, "claimed_quantizer", 1) == 0:
                job.has_kept_quantizer = refresh_quantizer(job)
                atomic_add(job, "ready_quantizer", 1)
            _wait_for_quantizer(job, 1)
        count = _TASK_ELEMENTS // job.K + 1
        while True:
            first = atomic_add(job, "claimed_tokens", count)
            if first >= job.M:
                return
            end = min(first + count, job.M)
            for token in range(first, end):
                if not (job.kept and refresh_token(job, token) and job.has_kept_quantizer):
                    _load_token(job, token)
                    finish(job, token)
            atomic_add(job, "ready_tokens", end - first)

    return inline(prepare_tokens)


def waiter(counter: str) -> Any:
    """Build a function that spins until a job's counter reaches a count. Running threads must be about to raise it."""

    def wait(job: Any, count: int) -> None:
        spins = 0
        while atomic_load(job, counter) < count:
            spins += 1
            if spins > _SPINS_BEFORE_YIELD:
                yield_core()

    return inline(wait)


_wait_for_quantizer = waiter("ready_quantizer")
wait_for_tokens = waiter("ready_tokens")  # after the first phase, each token is claimed by a running thread


@inline
def store_outputs(job: Any, token: int, channel: int, sums: Vec) -> None:
    """Apply the scales and the bias to a vector of int32 sums, and store it."""
    count, token_scale = job.N - channel, read(float32, token_at(job, token), SCALE)
    values = to_float(sums) * (load(float32, job.scale, channel, count) * token_scale)
    if job.bias:
        values = values + load_float(job.bias_dtype_id, job.bias, channel, count)
    store_float(job.output_dtype_id, job.output, token * job.N + channel, count, values)
