"""Units: the modules that are loaded and run as a whole. They are a model's blocks, and the layers around those."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat import own_modules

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
    is_list = _is_block_list(module)
    for name, child in own_modules(module).items():
        if child is None or next(child.parameters(), None) is None:
            continue
        if isinstance(child, _CONTAINERS) or (not is_list and any(map(_is_block_list, child.modules()))):
            yield from find_units(child, f"{prefix}{name}.")
        else:
            yield Unit(prefix + name, is_list)


@contextlib.contextmanager
def intercepting(modules: Iterable[nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Replace each module's `forward(*args, **kwargs)` with `handler(module, forward, args, kwargs)`."""

    def replace(module: nn.Module) -> None:
        forward = module.forward
        if "forward" in vars(module):
            undo.callback(setattr, module, "forward", forward)
        else:
            undo.callback(delattr, module, "forward")
        module.forward = functools.wraps(forward)(lambda *args, **kwargs: handler(module, forward, args, kwargs))

    with contextlib.ExitStack() as undo:
        for module in dict.fromkeys(modules):
            replace(module)
        yield


def capture_result(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallResult:
    """Make a call, and return all that `deliver_result` needs to stand in for it."""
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


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def _by_place(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    return dict(enumerate(args)) | kwargs


def _is_block_list(module: nn.Module) -> bool:
    """Whether it lists modules that have several weight matrices each, unlike the layers of one MLP."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    return is_list and any(sum(weight.ndim > 1 for weight in child.parameters()) > 1 for child in module.children())
