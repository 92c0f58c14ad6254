"""Upper bounds on the memory and the disk that a run needs, from the shapes of the model's tensors."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..io.safetensors_reader import TensorSpec
from ..io.safetensors_writer import size_of
from ..models.expert_groups import TOKENS_AT_ONCE
from ..quantization.calibration.runner import RECENT_BATCHES
from .quality import COMPARED_TOKENS, TextBatch, predicted_ids
from .schedule import Schedule, Step
from .streamed_model import StreamedModel

_OVERHEAD = 400 * 10**6  # the kernels and their compiler, temporaries of a fixed size, and holes in the heap
_BYTES_PER_ACTIVATION = 16  # a value, and the fp32 copies that statistics, losses and softmax make of it
_BYTES_PER_SAVED_ACTIVATION = 8  # for the backward pass that ranks layers
_BYTES_PER_SOLVED_COLUMN = 24 * 1024  # smoothing works on 1,024 rows, with copies in fp64
_SCAN_CHUNK = 512  # what a chunked state-space scan holds for each token and head
_USUAL_ROUTES = 8  # experts for each token, if the config has another name for that
_STACKING_COPIES = 2  # experts are read one by one, stacked, and joined with another stack
_STORED_ACTIVATIONS = 2  # a block's input and its output


class RunFootprint(NamedTuple):
    """Bounds in bytes. The memory is what the largest step adds to the process."""

    memory: int
    largest_step: str
    disk: int


def estimate_footprint(
    source: StreamedModel, schedule: Schedule, int8: Collection[str], batches: Sequence[TextBatch], max_part_size: int
) -> RunFootprint:
    """Estimate a pass that writes the tensors with the keys `int8` as int8, and runs `batches`."""
    specs = source.meta_model.specs
    lengths = [len(predicted_ids(batch)) for batch in batches]
    bound = _MemoryBound(source)
    vocabulary, hidden = _vocabulary_and_width(source.model.get_submodule(schedule.entry))

    def written(keys: Collection[str]) -> int:
        return sum(int8_bytes(specs[key].shape) if key in int8 else specs[key].nbytes for key in keys)

    def memory(step: Step) -> int:
        quantized = [key for key in step.writes if key in int8]
        held, tokens = {*step.reads, *schedule.resident}, max(lengths) if step.calls else 0
        if step.grouping is None:
            return bound.of(held, quantized, tokens)
        group = {key: _of_experts(specs[key], len(step.grouping.groups[0])) for key in step.grouping.stacks}
        rows = tokens * step.grouping.copies
        # Rows wait for their turn with their outputs. A group is read while the one before, or its int8 form, is held.
        waiting = min(sum(lengths) * step.grouping.copies, TOKENS_AT_ONCE + rows) if rows else 0
        row_bytes = (2 + _routes(source.model.config)) * source.model.dtype.itemsize
        extra = size_of(group) + hidden * (waiting * row_bytes + rows * _BYTES_PER_ACTIVATION)
        return bound.of(held, quantized, tokens, group) + extra

    output = written(specs)
    disk = output + min(output, max_part_size + max(written(step.writes) for step in schedule.steps))
    if batches:
        stored = _STORED_ACTIVATIONS + max(step.grouping.copies if step.grouping else 0 for step in schedule.steps)
        values = stored * sum(lengths) * hidden + min(sum(lengths), COMPARED_TOKENS) * vocabulary
        disk += values * source.model.dtype.itemsize
    largest = max(schedule.steps, key=memory)
    needs = {key: _OVERHEAD + spec.nbytes for key, spec in source.inventory.extras.items()}  # they may be dequantized
    needs[largest.name] = memory(largest)
    name = max(needs, key=needs.__getitem__)
    return RunFootprint(needs[name], name, disk)


def whole_model_memory(source: StreamedModel, int8: Collection[str], tokens: int) -> int:
    """The memory that `quantize_` takes with the whole model, on sequences of `tokens`, which is 0 if it never runs."""
    specs = source.meta_model.specs
    vocabulary, _ = _vocabulary_and_width(source.model)
    logits = _BYTES_PER_ACTIVATION * RECENT_BATCHES * vocabulary
    saved = _BYTES_PER_SAVED_ACTIVATION * sum(sum(specs[key].shape[-2:]) for key in int8)
    return _MemoryBound(source).of(specs, int8, tokens) + size_of(source.inventory.extras) + tokens * (logits + saved)


def int8_bytes(shape: Sequence[int]) -> int:
    """The size of an int8 weight: its codes, and an fp32 factor for each row and each column."""
    return math.prod(shape) + 4 * math.prod(shape[:-2]) * sum(shape[-2:])


class _MemoryBound:
    """Bounds the peak of working on some of a model's tensors."""

    def __init__(self, source: StreamedModel) -> None:
        self._specs, self._config = source.meta_model.specs, source.model.config
        self._vocabulary, _ = _vocabulary_and_width(source.model)
        self._code_copies = 2 if source.reader.is_quantized else 1
        stored = source.reader.files.specs.values()
        self._largest_cast = max((spec.nbytes for spec in stored if spec.dtype != source.model.dtype), default=0)

    def of(
        self, held: Collection[str], int8: Collection[str], tokens: int, parts: Mapping[str, TensorSpec] = {}
    ) -> int:
        """The bytes for reading the tensors `held`, running them on `tokens`, and quantizing those in `int8`.

        Of the stacks in `parts`, only so much is held.
        """
        specs = {key: parts.get(key, self._specs[key]) for key in held}
        shapes = [specs[key].shape for key in int8]
        stacking = _STACKING_COPIES * max((spec.nbytes for spec in specs.values() if len(spec.shape) == 3), default=0)
        codes = self._code_copies * sum(map(int8_bytes, shapes))
        temporaries = [0, *map(int8_bytes, shapes)]  # an export may round a weight again
        if tokens:
            temporaries += [4 * math.prod(shape[-2:]) for shape in shapes]  # a layer's error is measured in fp32
            temporaries += [_BYTES_PER_SOLVED_COLUMN * _input_width(shape, self._vocabulary) for shape in shapes]
        activations = _BYTES_PER_ACTIVATION * tokens * _values_per_token(self._config, specs, tokens)
        cast = min(self._largest_cast, 4 * max((math.prod(spec.shape) for spec in specs.values()), default=0))
        return _OVERHEAD + size_of(specs) + max(cast + stacking, codes + max(temporaries) + activations)


def _input_width(shape: Sequence[int], vocabulary: int) -> int:
    """A bound on a layer's inputs. Either dimension may hold them, but they are never a head's vocabulary."""
    return min(shape[-2:]) if shape[-2] == vocabulary else max(shape[-2:])


def _values_per_token(config: Any, specs: dict[str, Any], tokens: int) -> int:
    """The size of the largest tensor that these weights make, for each token."""
    text = config.get_text_config()
    copies = _routes(config)
    sizes = [max(spec.shape, default=0) * (copies if len(spec.shape) == 3 else 1) for spec in specs.values()]
    for key, spec in specs.items():
        if key.endswith("A_log"):  # a state-space layer: Mamba's has each channel's states, and later ones have heads
            sizes.append(math.prod(spec.shape) * (_SCAN_CHUNK if len(spec.shape) == 1 else 1))
    # SDPA holds no scores, unless it is given a bias for each head, or values of another size than the keys.
    if text._attn_implementation != "sdpa" or config.is_encoder_decoder or hasattr(text, "v_head_dim"):
        heads = getattr(text, "num_attention_heads", 0)
        sizes.append(tokens * (heads if isinstance(heads, int) else 0))
    return max(sizes, default=0)


def _routes(config: Any) -> int:
    routed = getattr(config.get_text_config(), "num_experts_per_tok", None)
    return routed if isinstance(routed, int) else _USUAL_ROUTES


def _of_experts(stack: TensorSpec, count: int) -> TensorSpec:
    return stack._replace(shape=(count, *stack.shape[1:]))


def _vocabulary_and_width(model: Any) -> tuple[int, int]:
    config = model.config.get_text_config()
    return getattr(config, "vocab_size", None) or 0, getattr(config, "hidden_size", None) or 0
