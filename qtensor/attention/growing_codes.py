"""Appending tokens to a layer's cached codes without copying those that are there."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.attention import Int8States
from ..ops.attention import plan_append
from ..ops.launch_cache import LaunchCache
from .kv_cache import CacheScales

_TOKENS = 2  # the dimension
_MIN_SPARE_TOKENS = 64  # new buffers need new launches, which take the host as long as several steps
_SPARE_SHARE = 16  # so a token is copied about this many times in all, and not once for each later token

Codes = tuple[Tensor, Tensor]  # of the keys and of the values


class GrowingCodes:
    """Hands out views of two buffers that have room for more tokens. Only those views keep them alive.

    No token is ever overwritten, so every view keeps its values. Whoever crops, reorders or moves the cache replaces
    its views, and the next `append` then starts new buffers.

    Attributes:
        launches: Those that were planned for the present buffers.
    """

    def __init__(self) -> None:
        self.launches = LaunchCache()
        self._last_keys: Callable[[], Tensor | None] = lambda: None
        self._last_values = self._last_keys
        self._strides: tuple[tuple[int, ...], ...] = ()
        self._addresses = 0, 0  # of the last views
        self._length = self._spare = self._capacity = 0  # in tokens

    def append(
        self, key_codes: Tensor, value_codes: Tensor, keys: Tensor, values: Tensor, scales: CacheScales
    ) -> Codes:
        """Return the codes with those of new keys and values. It copies them unless they are the last views given."""
        bound, passed = scales[:2], (keys, values)
        launch = self.launches.get("append", None, bound, passed)
        if launch is None or not self._has_room(key_codes, value_codes, keys.shape[_TOKENS]):
            scales.check(keys, values)
            if key_codes.numel() and len(key_codes) != len(keys):
                raise ValueError(
                    f"The cache holds a batch of {len(key_codes)}, not {len(keys)}. Make one for each batch."
                )
            if not self._has_room(key_codes, value_codes, keys.shape[_TOKENS]):
                key_codes, value_codes = self._move(key_codes, value_codes, keys, values)
            launch = None
        batch, heads, new, key_size = keys.shape
        length, (key_strides, value_strides) = self._length + new, self._strides
        key_codes = key_codes.as_strided((batch, heads, length, key_size), key_strides)
        value_codes = value_codes.as_strided((batch, heads, length, value_strides[_TOKENS]), value_strides)
        if launch is None:
            launch = plan_append(keys, values, Int8States(key_codes, scales.key), Int8States(value_codes, scales.value))
            self.launches.put("append", None, bound, passed, launch)
        launch(keys, values, key_codes, value_codes)
        self._spare -= new
        return self._hand_out(key_codes, value_codes, length)

    def keep_last(self, key_codes: Tensor, value_codes: Tensor, tokens: int) -> Codes:
        """Return at most that many tokens, from the end of the views that `append` has just given."""
        first = self._length - tokens
        if first <= 0:
            return key_codes, value_codes
        if self._capacity > _capacity_for(tokens + 1):  # a long prompt's buffers, which the next step is to free
            self._spare = 0
        return self._hand_out(
            key_codes.narrow(_TOKENS, first, tokens), value_codes.narrow(_TOKENS, first, tokens), tokens
        )

    def _hand_out(self, key_codes: Tensor, value_codes: Tensor, length: int) -> Codes:
        self._last_keys, self._last_values = weakref.ref(key_codes), weakref.ref(value_codes)
        self._addresses, self._length = (key_codes.data_ptr(), value_codes.data_ptr()), length
        return key_codes, value_codes

    def _has_room(self, key_codes: Tensor, value_codes: Tensor, new: int) -> bool:
        return (
            key_codes is self._last_keys()
            and value_codes is self._last_values()
            and new <= self._spare
            and (key_codes.data_ptr(), value_codes.data_ptr()) == self._addresses  # `.data` may have been set
            and (torch.is_inference_mode_enabled() or not key_codes.is_inference())
        )

    def _move(self, key_codes: Tensor, value_codes: Tensor, keys: Tensor, values: Tensor) -> Codes:
        """Copy the codes to the start of new buffers, which have room for the new states and more."""
        (batch, heads, new, _), old = keys.shape, key_codes.shape[_TOKENS] if key_codes.numel() else 0
        capacity = _capacity_for(old + new)
        key_buffer, value_buffer = (
            each.new_empty((batch, heads, capacity, each.shape[3]), dtype=torch.int8) for each in (keys, values)
        )
        if old:
            key_buffer.narrow(_TOKENS, 0, old).copy_(key_codes)
            value_buffer.narrow(_TOKENS, 0, old).copy_(value_codes)
        self.launches, self._strides = LaunchCache(), (key_buffer.stride(), value_buffer.stride())
        self._capacity, self._spare = capacity, capacity - old
        return self._hand_out(key_buffer, value_buffer, old)

    def __reduce__(self) -> Any:
        return GrowingCodes, ()


def _capacity_for(tokens: int) -> int:
    return tokens + max(_MIN_SPARE_TOKENS, tokens // _SPARE_SHARE)
