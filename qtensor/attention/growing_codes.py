"""Appending tokens to cached codes without copying those that are there."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_TOKENS = 2  # the dimension
_MIN_SPARE_TOKENS = 16
_SPARE_SHARE = 16  # so a token is copied about this many times in all, and not once for each later token


class GrowingCodes:
    """Hands out views of a buffer that has room for more tokens. Only those views keep it alive.

    No token is ever overwritten, so every view keeps its values. Whoever crops, reorders or moves the cache replaces
    its view, and the next `append` then starts a new buffer.
    """

    def __init__(self) -> None:
        self._last_view: Callable[[], Tensor | None] = lambda: None
        self._capacity = self._spare = 0  # in tokens

    def append(self, cached: Tensor, levels: Tensor) -> Tensor:
        """Return `cat([cached, levels])` as int8. It copies `cached` unless that is the last view handed out."""
        batch, heads, new, head_size = levels.shape
        old = cached.shape[_TOKENS] if cached.numel() else 0
        capacity = old + new + max(_MIN_SPARE_TOKENS, (old + new) // _SPARE_SHARE)
        if old and cached.shape[0] != batch:
            raise ValueError(f"The cache holds a batch of {len(cached)}, not {batch}. Make one for each batch.")
        is_reusable = old and cached is self._last_view() and new <= self._spare and self._capacity <= capacity
        if not is_reusable or (cached.is_inference() and not torch.is_inference_mode_enabled()):
            buffer = levels.new_empty((batch, heads, capacity, head_size), dtype=torch.int8)
            if old:
                buffer.narrow(_TOKENS, 0, old).copy_(cached)
            cached = buffer
            self._capacity = capacity
            self._spare = capacity - old
        view = cached.as_strided((batch, heads, old + new, head_size), cached.stride())
        view.narrow(_TOKENS, old, new).copy_(levels)
        self._last_view = weakref.ref(view)
        self._spare -= new
        return view

    def keep_last(self, view: Tensor, tokens: int) -> Tensor:
        """Return at most that many tokens, from the end of the view that `append` has just given."""
        view = view[:, :, max(view.shape[_TOKENS] - tokens, 0) :]
        self._last_view = weakref.ref(view)
        return view

    def __reduce__(self) -> Any:
        return GrowingCodes, ()
