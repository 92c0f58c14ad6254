"""The int8 KV cache as a transformers `Cache`. Importing this registers the attention function `int8_cache`."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ...attention.cached_states import CachedStates, attend, dequantize
from ...attention.growing_codes import GrowingCodes
from ...attention.kv_cache import CacheScales, cache_keyword, caching_layers
from ...kernels.reference.attention import quantize_states
from ...models.hf.attention import attention_implementation, eager_attention
from ...models.hf.model import is_pretrained
from ...ops import FLOAT_DTYPES
from ...ops.launch_cache import is_traced
from ..wrapping import wraps

_IMPLEMENTATION = "int8_cache"  # for models that cannot use SDPA
_TAKE_SUBCLASSES = ("sdpa", "eager", _IMPLEMENTATION)  # other attention functions may read raw pointers, or compile
# Models pass these on from their own callers. The mask holds all that they mean to attention.
_IGNORED_TENSORS = ("position_ids", "cache_position")
_renaming = weakref.WeakSet[nn.Module]()  # the models that have the hook `_rename_cache`


class Int8KVCache(DynamicCache):
    """A transformers cache that stores keys and values as int8.

    Pass a new one to each call: `model.generate(..., cache=Int8KVCache(model))`. Before transformers 5.24,
    `generate` takes it only as `past_key_values`.

    Args:
        model: A decoder-only model that was quantized with `kv_cache=True`.
    """

    def __init__(self, model: nn.Module) -> None:
        layers = caching_layers(model)
        super().__init__(config=next(iter(layers.values())).config)
        stock = {name: self.layers[attention.layer_idx] for name, attention in layers.items()}
        kinds = (DynamicLayer, DynamicSlidingWindowLayer)
        others = {name: type(layer).__name__ for name, layer in stock.items() if type(layer) not in kinds}
        if others:
            raise ValueError(
                f"Int8KVCache has no int8 form of {' or '.join(sorted(set(others.values())))}, the kind of cache "
                f"that {', '.join(others)} need. Use the stock cache."
            )
        for name, attention in layers.items():
            is_full = type(stock[name]) is DynamicLayer
            layer = _Int8Layer() if is_full else _Int8SlidingLayer(stock[name].sliding_window)
            layer.scales = CacheScales.of(name, attention)
            layer.defers_dequantizing = attention_implementation(attention) in _TAKE_SUBCLASSES
            self.layers[attention.layer_idx] = layer
        for module in filter(is_pretrained, model.modules()):
            if cache_keyword(module) != "cache" and module not in _renaming:
                module.register_forward_pre_hook(_rename_cache, with_kwargs=True)
                _renaming.add(module)

    @property
    def nbytes(self) -> int:
        """The size in bytes of the cached keys and values and their scales."""
        layers = [layer for layer in self.layers if isinstance(layer, _Int8Layer) and layer.is_initialized]
        return sum(layer.keys.nbytes + layer.values.nbytes + layer.scales.nbytes for layer in layers)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """Give each layer's keys and values as floats. `DynamicCache(cache)` would take codes for values."""
        for layer, (keys, values, *rest) in zip(self.layers, super().__iter__(), strict=True):
            if isinstance(layer, _Int8Layer) and keys is not None and keys.numel():
                keys = dequantize(keys, layer.scales.key, layer.float_dtype)
                values = dequantize(values, layer.scales.value, layer.float_dtype)
            yield keys, values, *rest


def _rename_cache(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """A `forward` that knows only the argument's old name would swallow `cache=`, and make a float cache."""
    if not isinstance(kwargs.get("cache"), Int8KVCache):
        return None
    others = {name: value for name, value in kwargs.items() if name != "cache"}
    return args, others | {"past_key_values": kwargs["cache"]}


class _Int8Layer(DynamicLayer):
    """A cache layer that holds int8 codes. The base class crops and reorders any dtype."""

    keys: Tensor
    values: Tensor
    scales: CacheScales
    defers_dequantizing: bool
    float_dtype = torch.float32  # of the states that it was last given

    @functools.cached_property
    def _growing(self) -> GrowingCodes:
        return GrowingCodes()

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        super().lazy_initialization(key_states.to(torch.int8), value_states.to(torch.int8))

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        (key_scale, value_scale, _), key_dtype, value_dtype = self.scales, key_states.dtype, value_states.dtype
        self.float_dtype = key_dtype
        if is_traced() or type(key_states) is not Tensor or key_dtype not in FLOAT_DTYPES:
            self.scales.check(key_states, value_states)
            codes = quantize_states(key_states, key_scale), quantize_states(value_states, value_scale)
            keys, values = super().update(*codes, *args, **kwargs)
        else:
            keys, values = self._append(key_states, value_states)
            if self.defers_dequantizing:
                launches = self._growing.launches
                keys = CachedStates(keys, key_scale, key_dtype, launches)
                return keys, CachedStates(values, value_scale, value_dtype, launches)
        return dequantize(keys, key_scale, key_dtype), dequantize(values, value_scale, value_dtype)

    def _append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Do what the base class's `update` does, without its copy."""
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        self.keys, self.values = self._growing.append(self.keys, self.values, keys, values, self.scales)
        return self.keys, self.values


class _Int8SlidingLayer(_Int8Layer, DynamicSlidingWindowLayer):
    """A sliding-window cache layer that holds int8 codes."""

    def _append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        past = self.sliding_window - 1
        new = keys.shape[2]
        keys, values = super()._append(keys, values)
        self.cumulative_length += new
        if self.record_past:  # speculative decoding will crop
            return keys[:, :, -past - new :], values[:, :, -past - new :]
        self.keys, self.values = self._growing.keep_last(keys, values, past)
        return keys, values


@wraps("transformers.integrations.sdpa_attention:use_gqa_in_sdpa")
def _keep_heads_grouped(decide: Callable[..., bool], attention_mask: Tensor | None, key: Tensor, value: Tensor) -> bool:
    """Given a mask, the original has the keys repeated for each head, which would dequantize them."""
    return type(key) is type(value) is CachedStates or decide(attention_mask, key, value)


def _attend_from_codes(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Decode from an `Int8KVCache`'s codes. Leave any other call to the model's eager attention function."""
    tensors = {name for name, option in options.items() if isinstance(option, Tensor)}.difference(_IGNORED_TENSORS)
    # An eager function may read these from the module.
    is_told_all = options.get("scaling") is not None and ("s_aux" in options or not hasattr(module, "sinks"))
    if tensors <= {"s_aux"} and is_told_all and not (options.get("dropout") or options.get("output_attentions")):
        softmax = (options.get(name) for name in ("scaling", "softcap", "s_aux"))
        output = attend(query, key, value, attention_mask, *softmax)
        if output is not None:
            return output.transpose(1, 2).contiguous(), None
    return eager_attention(module)(module, query, key, value, attention_mask, **options)


AttentionInterface.register(_IMPLEMENTATION, _attend_from_codes)
AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["eager"])
