"""The attention functions of transformers' layers, and watching what they are given."""

import contextlib
import copy
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_EAGER = "eager_attention_forward"  # each model defines it in its own file
_watches: dict[object, Mapping[nn.Module, Callable[..., None]]] = {}  # the callbacks of each watch, in any thread
_originals: dict[tuple[Any, str], Any] = {}  # what is wrapped until the last watch ends, by owner and name
_lock = threading.Lock()


@contextlib.contextmanager
def watch_attention(
    layers: Mapping[str, Any], callback: Callable[[str, Tensor, Tensor, Tensor], None]
) -> Iterator[None]:
    """Call `callback(name, query, key, value)` whenever one of these named layers calls its attention function.

    The layers keep their implementation, since some build a sparse mask only under the names that they know. So each
    way to that function is wrapped: remote code often indexes the interface, and calls its eager function directly.
    """
    if not layers:  # this needs no transformers
        yield
        return
    from transformers import AttentionInterface

    places = {(file, _EAGER) for layer in layers.values() for file in _files_with_eager(layer)}
    places |= {(AttentionInterface, "get_interface"), (AttentionInterface, "__getitem__")}
    watch = object()
    try:
        with _lock:
            _watches[watch] = {layer: functools.partial(callback, name) for name, layer in layers.items()}
            for owner, name in places - _originals.keys():
                _originals[owner, name] = original = getattr(owner, name)
                setattr(owner, name, _watched(original) if name == _EAGER else _watched_lookup(original))
        yield
    finally:
        with _lock:
            _watches.pop(watch, None)
            while _originals and not _watches:
                (owner, name), original = _originals.popitem()
                setattr(owner, name, original)


def _watched_lookup(lookup: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _watched(lookup(*args, **kwargs))


def _watched(function: Any) -> Any:
    if function is None or getattr(function, "func", None) is _attend:
        return function
    return functools.partial(_attend, function)


def _attend(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    layer, *states = *args, *(kwargs[name] for name in ("module", "query", "key", "value") if name in kwargs)
    for callbacks in list(_watches.values()):
        if layer in callbacks:
            callbacks[layer](*states[:3])
    return function(*args, **kwargs)


def _files_with_eager(layer: nn.Module) -> list[Any]:
    files = (sys.modules.get(cls.__module__) for cls in type(layer).__mro__)
    return [file for file in files if hasattr(file, _EAGER)]


def attention_implementation(layer: Any) -> str:
    return layer.config._attn_implementation or "eager"


def eager_attention(layer: nn.Module) -> Any:
    return getattr(_files_with_eager(layer)[0], _EAGER)


def is_config(value: Any) -> bool:
    return hasattr(value, "_attn_implementation")


def plain_config(config: Any) -> Any:
    """Copy a config, and make it select PyTorch's own attention and experts, and no cache."""
    config = copy.deepcopy(config)
    config._attn_implementation = "sdpa" if config._attn_implementation == "sdpa" else "eager"
    config._experts_implementation = "eager"
    config.use_cache = False
    return config
