"""Recording a model's inputs while a pipeline calls it, as calibration batches."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import disable_dynamo, tree_leaves, tree_map_only
from .runner import Batch

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_MIN_BATCHES = 2  # one to calibrate on, and one to hold out


@contextlib.contextmanager
def record_inputs(model: nn.Module, *, max_batches: int = 32, max_bytes: int = 2**30) -> Iterator[list[Any]]:
    """Within this context, keep an even sample of the model's calls, to pass as `calibration=`.

    Run a diffusion pipeline on a few prompts in it, and the sample spans the prompts and the timesteps.

    Args:
        model: The model that will be quantized, such as a pipeline's transformer.
        max_batches: The most calls to keep. Calibration runs the model once on each.
        max_bytes: The most memory that they take, unless two alone take more. They are kept on the CPU.

    Yields:
        A list, which holds the batches once the context has ended.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"record_inputs takes a model, not a {type(model).__name__}. Pass a pipeline's transformer.")
    if max_batches < _MIN_BATCHES:
        raise ValueError(f"max_batches={max_batches!r} leaves nothing to hold out. Use {_MIN_BATCHES} or more.")
    sample = _EvenSample(max_batches, max_bytes)
    batches: list[Any] = []
    with model.register_forward_pre_hook(sample.add, with_kwargs=True, prepend=True):
        try:
            yield batches
        finally:
            batches += sample.kept.values()
    if not batches:
        raise ValueError(f"The {type(model).__name__} was never called. Run the pipeline inside the with block.")


class _EvenSample:
    """Keeps the calls whose index has the smallest multiple of the golden ratio, modulo 1.

    Those are evenly spread, however many follow. Every n-th call would be too, but could always hit the same timestep,
    or only the unconditional half of the guidance.
    """

    def __init__(self, max_batches: int, max_bytes: int) -> None:
        self.kept: dict[float, Batch] = {}  # by that multiple, in the order of the calls
        self._max_batches, self._max_bytes = max_batches, max_bytes
        self._calls, self._threshold = 0, 1.0

    @disable_dynamo
    @torch.inference_mode(False)  # calibration may differentiate the model
    def add(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        rank = self._calls * _GOLDEN_RATIO % 1
        self._calls += 1
        if rank >= self._threshold:
            return
        self.kept[rank] = tree_map_only(Tensor, lambda each: each.detach().to("cpu", copy=True), Batch(args, kwargs))
        while len(self.kept) > self._max_batches or (len(self.kept) > _MIN_BATCHES and self._size > self._max_bytes):
            self._threshold = max(self.kept)
            del self.kept[self._threshold]

    @property
    def _size(self) -> int:
        return sum(leaf.nbytes for leaf in tree_leaves(list(self.kept.values())) if isinstance(leaf, Tensor))
