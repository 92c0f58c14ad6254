"""Wrapping a function of a library that has no hook for what qtensor needs, without importing that library."""

import functools
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import wrapt

Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


def wraps(target: str, *, optional: bool = False) -> Callable[[Wrapper], Wrapper]:
    """Turn calls of `module:function` or `module:Class.method` into `wrapper(original, *args, **kwargs)`.

    This takes effect when the module is imported, or now if it has been. Wrap a method, or a function in the module
    that calls it: a name that was imported earlier, with `from module import function`, would keep the original.
    A function that is `optional` may be missing without a word.
    """
    module_name, _, name = target.partition(":")

    def register(wrapper: Wrapper) -> Wrapper:
        wrapt.register_post_import_hook(lambda module: wrap(module, name, wrapper, optional=optional), module_name)
        return wrapper

    return register


def wrap(owner: ModuleType | type, name: str, wrapper: Callable[..., Any], *, optional: bool = False) -> None:
    """Wrap a function now. If the library has renamed it, only the feature that needs it is lost."""

    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return wrapped

    try:
        wrapt.wrap_object(owner, name, replace)  # type: ignore[arg-type]
    except AttributeError:
        if not optional:
            message = "%s has no %s, which qtensor wraps, so the two may not work together there. Upgrade both."
            logging.getLogger(__name__).warning(message, owner.__name__, name)


def for_each_subclass(base: Any, action: Callable[..., object]) -> None:
    """Call `action` with a class and with each of its subclasses, including those that are defined later."""
    own = vars(base).get("__init_subclass__")

    def init_subclass(subclass: type, **options: Any) -> None:
        original = own.__get__(None, subclass) if own else super(base, subclass).__init_subclass__
        original(**options)
        action(subclass)

    base.__init_subclass__ = classmethod(init_subclass)
    classes = [base]
    for each in classes:
        action(each)
        classes += [subclass for subclass in each.__subclasses__() if subclass not in classes]
