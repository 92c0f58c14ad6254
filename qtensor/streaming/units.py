"""Units: the modules that are loaded and run as a whole. They are a model's blocks, and the layers around those."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

from torch import nn

from .._compat import own_modules
from ..models.module_view import is_block_list

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)

# What a call returned, and the items that it set in each argument that is a dict, as Gemma 4's blocks do.
CallResult = tuple[Any, dict[int | str, dict[Any, Any]]]


class NotStreamableError(ValueError):
    """The work cannot be done block by block. The message is a clause that gives the reason."""


class Unit(NamedTuple):
    name: str
    is_block: bool


def find_units(module: nn.Module, prefix: str = "") -> Iterator[Unit]:
    """Yield the members of each outermost list of blocks, and the largest modules with parameters beside those."""
    is_list = is_block_list(module)
    for name, child in own_modules(module).items():
        if child is None or next(child.parameters(), None) is None:
            continue
        if isinstance(child, _CONTAINERS) or (not is_list and any(map(is_block_list, child.modules()))):
            yield from find_units(child, f"{prefix}{name}.")
        else:
            yield Unit(prefix + name, is_list)


def capture_result(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallResult:
    """Make a call, and return all that `deliver_result` needs to repeat its effects."""
    arguments = _by_place(args, kwargs)
    before = {place: dict(value) for place, value in arguments.items() if isinstance(value, MutableMapping)}
    output = forward(*args, **kwargs)
    return output, {
        place: {key: item for key, item in arguments[place].items() if old.get(key) is not item}
        for place, old in before.items()
    }


def deliver_result(result: CallResult, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    output, updates = result
    for place, items in updates.items():
        _by_place(args, kwargs)[place].update(items)
    return output


def _by_place(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    return dict(enumerate(args)) | kwargs
