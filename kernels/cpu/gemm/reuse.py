"""Quantizing an input once for all the layers that read it, such as q, k and v.

A job may leave its quantized tokens behind, with a copy of all that they were computed from. The next job compares its
own input and quantizer with that copy, bit for bit, and quantizes only the tokens that differ. No address or version
counter is trusted, so it does not matter who has written to what in between.

The kept memory holds the quantizer's scalars, its smoothing, the input, and then the job's workspace.
"""

from typing import Any

from numba import int32

from ..simd.memory import float_size, load, read, scratch, store, write
from ..simd.runtime import inline
from ..simd.target import LANES
from ..simd.vectors import reduce_add, splat
from .activations import zero_point_of

_VECTOR_BYTES = 4 * LANES


def copy_bytes(M: int, K: int, itemsize: int) -> int:
    """The size of the copy, in whole vectors."""
    return _VECTOR_BYTES * (1 + -(-K * (4 + M * itemsize) // _VECTOR_BYTES))


@inline
def _refresh(copy: int, source: int, dwords: int) -> bool:
    """Bring a copy up to date, and return whether it already was."""
    differences = splat(0)
    for dword in range(0, dwords, LANES):
        values = load(int32, source, dword, dwords - dword)
        differences = differences | (values ^ load(int32, copy, dword, dwords - dword))
        store(int32, copy, dword, dwords - dword, values)
    return reduce_add((differences | differences >> 16) & 0xFFFF) == 0


@inline
def refresh_quantizer(job: Any) -> bool:
    """Whether the last job had this one's quantizer, and laid out its workspace alike."""
    scalars, input_scale = scratch(LANES), read(int32, job.input_scale, 0) if job.input_scale else 0
    layout = job.M, job.K, job.dtype_id, job.remainders_offset
    fields = (*layout, job.rotation, min(job.input_scale, 1), input_scale, zero_point_of(job))
    for index, value in enumerate(fields):
        write(int32, scalars, index, value)
    has_same_scalars = _refresh(job.kept, scalars, len(fields))
    return _refresh(job.kept + _VECTOR_BYTES, job.smoothing, job.K) and has_same_scalars


@inline
def refresh_token(job: Any, token: int) -> bool:
    """Whether the last job had the same values for this token."""
    size = job.K * float_size(job.dtype_id)
    return _refresh(job.kept + _VECTOR_BYTES + 4 * job.K + token * size, job.x + token * size, size // 4)
