"""Pausing the garbage collector in calls that build many objects for each tensor, and keep them all."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def gc_paused(function: Callable[P, T]) -> Callable[P, T]:
    """Keep those objects from setting off full collections, which scan the whole process and free none of them."""

    @functools.wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            gc.disable()
            result = function(*args, **kwargs)
            gc.enable()  # here as well, since an interrupt could skip the other call
        finally:
            gc.enable()
        return result

    return paused
