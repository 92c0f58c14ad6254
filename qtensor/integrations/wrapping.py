"""Wrapping a function of a library that has no hook for what qtensor needs, without importing that library."""

import functools
import inspect
import logging
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import wrapt

Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


def wraps(target: str, *, in_place: bool = False) -> Callable[[Wrapper], Wrapper]:
    """Turn calls of `module:function` or `module:Class.method` into `wrapper(original, *args, **kwargs)`.

    This takes effect when the module is imported, or now if it has been. A name that was imported earlier, with
    `from module import function`, keeps the original. So wrap a method, or a function in the module that calls it.
    A function that users import themselves is wrapped `in_place`, which every name of it sees.
    """
    module_name, _, name = target.partition(":")

    def register(wrapper: Wrapper) -> Wrapper:
        wrapt.register_post_import_hook(lambda module: wrap(module, name, wrapper, in_place=in_place), module_name)
        return wrapper

    return register


def wrap(owner: ModuleType | type, name: str, wrapper: Callable[..., Any], *, in_place: bool = False) -> None:
    """Wrap a function now. If the library has renamed it, only the feature that needs it is lost."""
    try:
        wrapt.wrap_object(owner, name, _wrap_in_place if in_place else _wrapped, (wrapper,))  # type: ignore[arg-type]
    except AttributeError:
        message = "%s has no %s, which qtensor wraps, so the two may not work together there. Upgrade both."
        logging.getLogger(__name__).warning(message, owner.__name__, name)


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return wrapped


def _wrap_in_place(decorated: Any, wrapper: Callable[..., Any]) -> Any:
    """Move a module-level function's code to a copy, and give the function code that calls the wrapper."""
    function = inspect.unwrap(decorated)
    original = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__

    def forward(*args: Any, _wrapped: Any = _wrapped(original, wrapper), **kwargs: Any) -> Any:  # noqa: B008
        return _wrapped(*args, **kwargs)

    function.__code__, function.__kwdefaults__ = forward.__code__, forward.__kwdefaults__
    original.__annotations__ = function.__annotations__
    function.__wrapped__ = original  # for its signature
    return decorated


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
