"""What the two kernels of the int8 product share: their job, its first phase, and how outputs are stored.

One launch does a whole layer. Its threads first bring each token's codes into a workspace, then wait for one another,
and then multiply, a strip of weight rows at a time.
"""

from typing import Any

from numba import float32, int8

from .activations import QUANTIZER_FIELDS, quantize_row
from .memory import load, load_float, read, store, store_float, write
from .runtime import advance, counted, inline, job_type
from .simd import Vec, to_float
from .target import LANES

# Depth is counted in quads too: four bytes, one lane. If `x_scale` is given, `x` holds codes already.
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


@inline
def padded_depth(depth: int) -> int:
    return -(-depth // VECTOR_BYTES) * VECTOR_BYTES


@inline
def token_at(job: Any, token: int) -> int:
    return job.workspace + token * job.token_bytes


@inline
def claim_tokens(job: Any) -> range:
    count = _CLAIMED_ELEMENTS // job.depth + 1
    first = advance(job, "claimed_tokens", count)
    return range(first, min(first + count, job.tokens))


@inline
def fetch_token(job: Any, token: int) -> None:
    header = token_at(job, token)
    if not job.x_scale:
        write(float32, header, SCALE, quantize_row(job, token, header + HEADER_BYTES))
        return
    write(float32, header, SCALE, read(float32, job.x_scale, token))
    for k in range(0, job.depth, LANES):
        store(int8, header + HEADER_BYTES, k, LANES, load(int8, job.x, token * job.depth + k, job.depth - k))


@inline
def wait_for_tokens(job: Any) -> None:
    """A thread waits only once every token is claimed, so those it waits for are running."""
    while counted(job, "ready_tokens") < job.tokens:
        pass


@inline
def store_outputs(job: Any, token: int, channel: int, sums: Vec) -> None:
    count, token_scale = job.channels - channel, read(float32, token_at(job, token), SCALE)
    values = to_float(sums) * (load(float32, job.scale, channel, count) * token_scale)
    if job.bias:
        values = values + load_float(job.bias_kind, job.bias, channel, count)
    store_float(job.output_kind, job.output, token * job.channels + channel, count, values)
