"""The memory and the disk that a run needs, from the shapes of the model's tensors."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .quality import COMPARED_TOKENS, TextBatch, predicted_ids
from .schedule import Schedule, Step
from .streamed_model import StreamedModel

_BYTES_PER_ACTIVATION = 12  # a layer's widest input or output, and the copies that statistics and losses make of it
_STACKING_COPIES = 2  # experts are read one by one, stacked, and joined with another stack
_STORED_ACTIVATIONS = 2  # a block's input and its output


class RunFootprint(NamedTuple):
    """Estimates in bytes. The memory is what the largest step takes, beyond the interpreter and its libraries."""

    memory: int
    largest_step: str
    disk: int


def estimate_footprint(
    source: StreamedModel, schedule: Schedule, int8: Collection[str], batches: Sequence[TextBatch], max_part_size: int
) -> RunFootprint:
    """Estimate a pass that writes the tensors with the keys `int8` as int8, and runs `batches`."""
    specs = source.meta_model.specs
    tokens = len(predicted_ids(batches[0])) if batches else 0

    def written(keys: Collection[str]) -> int:
        return sum(int8_bytes(specs[key].shape) if key in int8 else specs[key].nbytes for key in keys)

    def memory(step: Step) -> int:
        held = [specs[key] for key in {*step.reads, *schedule.resident}]
        stacking = _STACKING_COPIES * max((spec.nbytes for spec in held if len(spec.shape) == 3), default=0)
        widest = max((size for key in step.reads for size in specs[key].shape), default=0) if step.calls else 0
        working = written([key for key in step.writes if key in int8]) + _BYTES_PER_ACTIVATION * tokens * widest
        return sum(spec.nbytes for spec in held) + max(stacking, working)

    output = written(specs)
    disk = output + min(output, max_part_size + max(written(step.writes) for step in schedule.steps))
    if batches:
        embedding = source.model.get_input_embeddings().weight
        vocabulary, hidden = embedding.shape
        all_tokens = tokens * len(batches)
        values = _STORED_ACTIVATIONS * all_tokens * hidden + min(all_tokens, COMPARED_TOKENS) * vocabulary
        disk += values * embedding.itemsize
    largest = max(schedule.steps, key=memory)
    return RunFootprint(memory(largest), largest.name, disk)


def int8_bytes(shape: Sequence[int]) -> int:
    """The size of an int8 weight: its codes, and an fp32 factor for each row and each column."""
    return math.prod(shape) + 4 * math.prod(shape[:-2]) * sum(shape[-2:])
