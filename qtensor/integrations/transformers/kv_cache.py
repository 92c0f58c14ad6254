"""The int8 KV cache as a transformers `Cache`. Importing this registers the attention function `int8_cache`."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ...attention.cached_states import CachedStates, attend, dequantize
from ...attention.code_buffers import KEYS, VALUES, Span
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


def _codes_attribute(part: int) -> Any:
    """A layer's `keys` or `values`. Whoever crops, reorders or moves them sets this, and so lets go of the buffers."""

    def read(layer: "_Int8Layer") -> Any:
        return layer._codes[part] if layer._span is None else layer._span.view(part)

    def write(layer: "_Int8Layer", codes: Any) -> None:
        layer._codes, layer._span = (codes, layer.values) if part == KEYS else (layer.keys, codes), None

    return property(read, write)


class _Int8Layer(DynamicLayer):
    """A cache layer that holds int8 codes. The base class crops and reorders any dtype."""

    scales: CacheScales
    defers_dequantizing: bool
    float_dtype = torch.float32  # of the states that it was last given

    keys, values = _codes_attribute(KEYS), _codes_attribute(VALUES)
    _span: Span | None = None  # where the codes are, unless they were set since the last update
    _codes: tuple[Any, Any] = None, None  # as they were set

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        super().lazy_initialization(key_states.to(torch.int8), value_states.to(torch.int8))

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        scales, key_dtype, value_dtype = self.scales, key_states.dtype, value_states.dtype
        self.float_dtype = key_dtype
        if is_traced() or type(key_states) is not Tensor or key_dtype not in FLOAT_DTYPES:
            scales.check(key_states, value_states)
            codes = quantize_states(key_states, scales.key), quantize_states(value_states, scales.value)
            keys, values = super().update(*codes, *args, **kwargs)
        else:
            span = self._append(key_states, value_states)
            if self.defers_dequantizing:
                return CachedStates(span, KEYS, key_dtype), CachedStates(span, VALUES, value_dtype)
            keys, values = span.view(KEYS), span.view(VALUES)
        return dequantize(keys, scales.key, key_dtype), dequantize(values, scales.value, value_dtype)

    def _append(self, keys: Tensor, values: Tensor) -> Span:
        """Do what the base class's `update` does, without its copy."""
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        span = None if self._span is None else self._span.append(keys, values, self.scales)
        if span is None:
            span = Span.with_room((self.keys, self.values), keys, values, self.scales).append(keys, values, self.scales)
            assert span is not None
            self._codes = None, None
        self._span = span
        return span


class _Int8SlidingLayer(_Int8Layer, DynamicSlidingWindowLayer):
    """A sliding-window cache layer that holds int8 codes."""

    def _append(self, keys: Tensor, values: Tensor) -> Span:
        span, past, new = super()._append(keys, values), self.sliding_window - 1, keys.shape[2]
        self.cumulative_length += new
        if self.record_past:  # speculative decoding will crop
            return span.last(past + new)
        self._span = span.last(past)
        return span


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
