"""A debugging mode in which ops may not fall back to dequantizing a whole tensor. The tests of hot paths use it."""

import contextlib
from collections.abc import Iterator
from typing import Any

_enabled = False  # for all threads, because autograd has its own


@contextlib.contextmanager
def strict_mode() -> Iterator[None]:
    """Raise where an op would implicitly dequantize a whole tensor. Calling `dequantize()` stays allowed."""
    global _enabled
    previous, _enabled = _enabled, True
    try:
        yield
    finally:
        _enabled = previous


def check_fallback(op: object, tensor: Any) -> None:
    if _enabled and tensor._dequantizes_everything:
        raise RuntimeError(f"{op} would dequantize all of {tensor!r}, which strict mode forbids. Give it a handler.")
