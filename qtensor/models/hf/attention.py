"""The attention functions of transformers' layers, and watching what they are given."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_WATCHED = "qtensor_watched"  # the attention implementation of a layer that is being watched


@contextlib.contextmanager
def watch_attention(
    layers: Mapping[str, Any], callback: Callable[[str, Tensor, Tensor, Tensor], None]
) -> Iterator[None]:
    """Call `callback(name, query, key, value)` whenever one of these named layers calls its attention function.

    Each layer gets a config of its own that selects the watching function. So the model makes its masks as before,
    and no other layer is affected, even one that shares the config.
    """

    def watch(name: str, layer: Any) -> None:
        from transformers import AttentionInterface  # here, so that watching no layer needs no transformers

        AttentionInterface.register(_WATCHED, _attend_watched)
        config = layer.config
        watched = copy.deepcopy(config)

        def attend(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
            callback(name, query, key, value)
            layer.config = config  # flash attention reads its own name from it
            try:
                return _attention_function(layer)(layer, query, key, value, *args, **kwargs)
            finally:
                layer.config = watched

        watched._attn_implementation = _WATCHED
        watched.qtensor_attend = attend
        undo.callback(setattr, layer, "config", config)
        layer.config = watched

    with contextlib.ExitStack() as undo:
        for name, layer in layers.items():
            watch(name, layer)
        yield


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


def _attend_watched(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return layer.config.qtensor_attend(*args, **kwargs)


def _attention_function(layer: nn.Module) -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS.get_interface(attention_implementation(layer), None) or eager_attention(layer)
