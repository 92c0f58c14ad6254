"""What the two kernels of the int8 product share: their job, its first phase, and how outputs are stored.

One launch does a whole layer. Its threads first bring each token's codes into a workspace, then wait for one another,
and then multiply, a strip of weight rows at a time. A quad is four codes, which fill one lane.
"""

from collections.abc import Callable
from typing import Any

from numba import float32, int8

from ..simd.memory import load, load_float, read, store, store_float, write
from ..simd.runtime import advance, counted, inline, job_type, yield_core
from ..simd.target import LANES
from ..simd.vectors import Vec, to_float
from .activations import QUANTIZER_FIELDS, quantize_row

# If `x_scale` is given, `x` holds codes already.
Job = job_type(
    *QUANTIZER_FIELDS,
    *("x_scale", "tokens", "weight", "scale", "channels", "bias", "bias_kind", "output_kind"),
    *("threads", "token_bytes", "strips_offset", "remainders_offset", "workspace", "output"),
    counters=("claimed_tokens", "ready_tokens", "claimed_strips"),
)

# A token's place in the workspace starts with a header of 32-bit fields. Its codes follow, padded to whole vectors.
SCALE, SHIFT, OFFSET, REMAINDERS = range(4)
HEADER_BYTES = VECTOR_BYTES = 4 * LANES

_CLAIMED_ELEMENTS = 1 << 12
_PATIENT_SPINS = 1 << 16  # after these, the awaited thread is probably waiting for a core


@inline
def padded_depth(depth: int) -> int:
    return -(-depth // VECTOR_BYTES) * VECTOR_BYTES


@inline
def token_at(job: Any, token: int) -> int:
    return job.workspace + token * job.token_bytes


@inline
def _fetch_token(job: Any, token: int) -> None:
    header = token_at(job, token)
    if not job.x_scale:
        write(float32, header, SCALE, quantize_row(job, token, header + HEADER_BYTES))
        return
    write(float32, header, SCALE, read(float32, job.x_scale, token))
    for k in range(0, job.depth, LANES):
        store(int8, header + HEADER_BYTES, k, LANES, load(int8, job.x, token * job.depth + k, job.depth - k))


def token_preparer(finish: Callable[[Any, int], None]) -> Any:
    """The first phase, which calls `finish` with the job and each token whose codes have arrived."""

    def prepare_tokens(job: Any) -> None:
        count = _CLAIMED_ELEMENTS // job.depth + 1
        while True:
            first = advance(job, "claimed_tokens", count)
            if first >= job.tokens:
                return
            end = min(first + count, job.tokens)
            for token in range(first, end):
                _fetch_token(job, token)
                finish(job, token)
            advance(job, "ready_tokens", end - first)

    return inline(prepare_tokens)


@inline
def wait_for_tokens(job: Any) -> None:
    """A thread waits only once every token is claimed, so those it waits for have started."""
    spins = 0
    while counted(job, "ready_tokens") < job.tokens:
        spins += 1
        if spins > _PATIENT_SPINS:
            yield_core()


@inline
def store_outputs(job: Any, token: int, channel: int, sums: Vec) -> None:
    count, token_scale = job.channels - channel, read(float32, token_at(job, token), SCALE)
    values = to_float(sums) * (load(float32, job.scale, channel, count) * token_scale)
    if job.bias:
        values = values + load_float(job.bias_kind, job.bias, channel, count)
    store_float(job.output_kind, job.output, token * job.channels + channel, count, values)
