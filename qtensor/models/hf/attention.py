"""The attention functions of transformers' layers, and watching what they are given."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn


@contextlib.contextmanager
def watch_attention(
    layers: Mapping[str, Any], callback: Callable[[str, Tensor, Tensor, Tensor], None]
) -> Iterator[None]:
    """Call `callback(name, query, key, value)` whenever one of these named layers calls its attention function.

    The layers keep their implementation, since some build a sparse mask only under the names that they know.
    Meanwhile the function that transformers resolves is wrapped, and the calls of other layers pass through.
    """
    if not layers:  # this needs no transformers
        yield
        return
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    names = {layer: name for name, layer in layers.items()}
    resolve = ALL_ATTENTION_FUNCTIONS.get_interface

    def attend(function: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if layer in names:
            states = [*args, *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)]
            callback(names[layer], *states[:3])
        return function(layer, *args, **kwargs)

    def resolve_watched(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functools.partial(attend, resolve(*args, **kwargs))

    try:
        vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = resolve_watched
        yield
    finally:
        vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = resolve


def attention_implementation(layer: Any) -> str:
    return layer.config._attn_implementation or "eager"


def eager_attention(layer: nn.Module) -> Any:
    """The eager attention function, which each model defines in its own file."""
    files = (sys.modules[cls.__module__] for cls in type(layer).__mro__)
    return next(file.eager_attention_forward for file in files if hasattr(file, "eager_attention_forward"))


def is_config(value: Any) -> bool:
    return hasattr(value, "_attn_implementation")


def plain_config(config: Any) -> Any:
    """Copy a config, and make it select PyTorch's own attention and experts, and no cache."""
    config = copy.deepcopy(config)
    config._attn_implementation = "sdpa" if config._attn_implementation == "sdpa" else "eager"
    config._experts_implementation = "eager"
    config.use_cache = False
    return config
