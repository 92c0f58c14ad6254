"""Wrapping a function of a library that has no hook for what qtensor needs, without importing that library."""

import functools
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import wrapt

Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


def wraps(target: str) -> Callable[[Wrapper], Wrapper]:
    """Turn calls of `module:function` or `module:Class.method` into `wrapper(original, *args, **kwargs)`.

    This takes effect when the module is imported, or now if it has been. Wrap a method, or a function in the module
    that calls it: a name that was imported earlier, with `from module import function`, would keep the original.
    """
    module_name, _, name = target.partition(":")

    def register(wrapper: Wrapper) -> Wrapper:
        wrapt.register_post_import_hook(lambda module: wrap(module, name, wrapper), module_name)
        return wrapper

    return register


def wrap(owner: ModuleType | type, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a function now. If the library has renamed it, only the feature that needs it is lost."""

    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return wrapped

    try:
        wrapt.wrap_object(owner, name, replace)  # type: ignore[arg-type]
    except AttributeError:
        logging.getLogger(__name__).warning(
            "%s has no %s, which qtensor wraps, so the two may not work together there. Upgrade both.",
            owner.__name__,
            name,
        )
