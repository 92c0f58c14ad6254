"""Appending tokens to a layer's cached codes without copying those that are there.

A view takes the host as long as a launch, so a decoding step makes none. It names its tokens with a `Span`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.attention import Int8States
from ..ops.attention import plan_append
from ..ops.launch_cache import LaunchCache
from .kv_cache import CacheScales

KEYS, VALUES = 0, 1

_TOKENS = 2  # the dimension
_MIN_SPARE_TOKENS = 128  # new buffers need new launches, which take the host as long as a dozen steps
_SPARE_SHARE = 16  # so a token is copied about this many times in all, and not once for each later token


class CodeBuffers:
    """The codes of keys and of values, with room for more tokens. No token is ever overwritten.

    Attributes:
        states: The whole buffers with their scales, at `KEYS` and `VALUES`.
        tensors: All four, whose addresses the launches hold.
        filled: The number of tokens that have been written.
    """

    def __init__(self, keys: Tensor, values: Tensor, scales: CacheScales, capacity: int) -> None:
        with torch.inference_mode(False):  # so that any mode may write to them
            key_codes, value_codes = (
                each.new_empty((*each.shape[:_TOKENS], capacity, each.shape[3]), dtype=torch.int8)
                for each in (keys, values)
            )
        self.states = Int8States(key_codes, scales.key), Int8States(value_codes, scales.value)
        self.tensors = key_codes, scales.key, value_codes, scales.value
        self.scales, self.capacity, self.filled = scales, capacity, 0
        self.launches = LaunchCache()
        self.rows, self.head_sizes = keys.shape[:_TOKENS], (keys.shape[3], values.shape[3])


class Span(NamedTuple):
    """Consecutive tokens of some buffers."""

    buffers: CodeBuffers
    start: int
    stop: int

    @staticmethod
    def with_room(codes: Any, keys: Tensor, values: Tensor, scales: CacheScales) -> "Span":
        """Copy a pair of codes to new buffers, which have room for these keys and values, and more."""
        scales.check(keys, values)
        old = codes[KEYS].shape[_TOKENS] if codes[KEYS].numel() else 0
        if old and codes[KEYS].shape[0] != keys.shape[0]:
            raise ValueError(
                f"The cache holds a batch of {len(codes[KEYS])}, not {len(keys)}. Make one for each batch."
            )
        buffers = CodeBuffers(keys, values, scales, _capacity_for(old + keys.shape[_TOKENS]))
        span, buffers.filled = Span(buffers, 0, old), old
        for part in (KEYS, VALUES) if old else ():
            span.view(part).copy_(codes[part])
        return span

    def view(self, part: int) -> Tensor:
        return self.buffers.states[part].codes.narrow(_TOKENS, self.start, self.stop - self.start)

    def append(self, keys: Tensor, values: Tensor, scales: CacheScales) -> "Span | None":
        """Return this span with the codes of new keys and values, or None if they need other buffers."""
        (buffers, start, stop), shape = self, keys.shape
        end = stop + shape[_TOKENS]
        is_oversized = start and buffers.capacity > _capacity_for(end - start)  # as a long prompt leaves a window's
        if stop != buffers.filled or end > buffers.capacity or is_oversized or scales is not buffers.scales:
            return None
        launch = buffers.launches.get("append", None, buffers.tensors, (keys, values))
        if launch is None:
            scales.check(keys, values)
            if shape[:_TOKENS] != buffers.rows:
                return None
            launch = plan_append(keys, values, *buffers.states)
            buffers.launches.put("append", None, buffers.tensors, (keys, values), launch)
        launch(keys, values, stop)
        buffers.filled = end
        return Span(buffers, start, end)

    def last(self, tokens: int) -> "Span":
        buffers, start, stop = self
        return self if stop - start <= tokens else Span(buffers, stop - tokens, stop)


def _capacity_for(tokens: int) -> int:
    return tokens + max(_MIN_SPARE_TOKENS, tokens // _SPARE_SHARE)
