"""Declaring that code computes new values for int8 weights from their present ones, as an adapter's merge does."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

is_merging = ContextVar("is_merging", default=False)


@contextlib.contextmanager
def merging() -> Iterator[None]:
    """In this block `copy_` of floats is dithered, as `add_` is, and `x @ weight.T` multiplies by the float values."""
    token = is_merging.set(True)
    try:
        yield
    finally:
        is_merging.reset(token)
