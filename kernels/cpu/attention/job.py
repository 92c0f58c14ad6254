"""What the phases of attention share.

A row is one query of one head. The tokens are cut into splits of a fixed length, so results do not depend on the number
of threads. In the first phase, each task attends to one split with a few rows that share a KV head, and leaves each row
a partial result: its weighted sum of codes, its largest logit and its sum of weights. The second phase merges those.
"""

from typing import Any

from ..simd.runtime import inline, job_type

SPLIT_TOKENS = 512
BOOL = -1  # a mask's dtype id, beside those of floats
PEAK, TOTAL, STATISTICS = range(3)  # the floats that follow a partial result's weighted sum, and their number

AttentionJob = job_type(
    *("query", "dtype_id", "output", "partials", "sinks"),
    *("B", "H", "L", "kv_heads", "T", "splits"),
    *("keys", "key_scale", "key_size", "key_batch_stride", "key_head_stride", "key_stride"),
    *("values", "value_scale", "value_size", "value_batch_stride", "value_head_stride", "value_stride"),
    *("mask", "mask_dtype_id", "mask_batch_stride", "mask_head_stride", "mask_query_stride"),
    doubles=("scale", "softcap"),
    counters=("finished", "claimed_groups"),
)


@inline
def partial_at(job: Any, row: int, split: int) -> int:
    return job.partials + 4 * (row * job.splits + split) * (job.value_size + STATISTICS)
