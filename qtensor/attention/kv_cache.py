"""An int8 key-value cache for transformers. Importing this imports transformers."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..models.hf.model import attention_implementation
from ..models.module_view import attention_layers, head_mesh
from ..models.offloading import resident_buffer
from ..ops.launch_cache import is_traced
from ..quantization.attention_scales import KEY_SCALE, SMALLEST_SCALE, VALUE_SCALE
from . import interface
from .cached_states import CachedStates, dequantize
from .growing_codes import GrowingCodes
from .scale_files import heads_of_rank

_TAKE_SUBCLASSES = ("sdpa", "eager", interface.NAME)  # other attention functions may read raw pointers, or compile


class Int8KVCache(DynamicCache):
    """A transformers cache that stores keys and values as int8.

    Pass a new one to each call: `model.generate(..., cache=Int8KVCache(model))`. Before transformers 5.24, that
    argument is named `past_key_values`.

    Args:
        model: A decoder-only model that was quantized with `Int8StaticConfig(kv_cache=True)`.
    """

    def __init__(self, model: nn.Module) -> None:
        layers = attention_layers(model)
        if not layers or not all(hasattr(layer, KEY_SCALE) for layer in layers.values()):
            raise ValueError("This model has no scales for an int8 cache. Quantize it with kv_cache=True.")
        if len({layer.layer_idx for layer in layers.values()}) < len(layers):
            raise ValueError(
                "Several attention layers share an index in the cache, as an encoder's and a decoder's do, and "
                "Int8KVCache serves decoder-only models. Use the stock cache."
            )
        # Such a layer reads what an earlier one stored.
        layers = {name: each for name, each in layers.items() if not getattr(each, "is_kv_shared_layer", False)}
        if latent := [name for name, each in layers.items() if hasattr(each, "expand_kv")]:
            raise ValueError(
                f"Int8KVCache cannot serve multi-head latent attention (MLA), which {', '.join(latent)} use: they "
                "cache a compressed latent, and the scales are for the expanded keys and values. Use the stock cache."
            )
        super().__init__(config=next(iter(layers.values())).config)
        stock = {name: self.layers[attention.layer_idx] for name, attention in layers.items()}
        kinds = (DynamicLayer, DynamicSlidingWindowLayer)
        if others := {name: type(layer).__name__ for name, layer in stock.items() if type(layer) not in kinds}:
            raise ValueError(
                f"Int8KVCache has no int8 form of {' or '.join(sorted(set(others.values())))}, the kind of cache "
                f"that {', '.join(others)} need. Use the stock cache."
            )
        for name, attention in layers.items():
            is_full = type(stock[name]) is DynamicLayer
            layer = _Int8Layer() if is_full else _Int8SlidingLayer(stock[name].sliding_window)
            layer.scales = [_local_scale(attention, scale) for scale in (KEY_SCALE, VALUE_SCALE)]
            layer.owner = f"{name}, like any {type(attention).__name__},"
            layer.defers_dequantizing = attention_implementation(attention) in _TAKE_SUBCLASSES
            self.layers[attention.layer_idx] = layer

    @property
    def nbytes(self) -> int:
        """The size in bytes of the cached keys and values and their scales."""
        layers = [layer for layer in self.layers if isinstance(layer, _Int8Layer) and layer.is_initialized]
        return sum(tensor.nbytes for layer in layers for tensor in (layer.keys, layer.values, *layer.scales))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """Give each layer's keys and values as floats. `DynamicCache(cache)` would take codes for values."""
        for layer, (keys, values, *rest) in zip(self.layers, super().__iter__(), strict=True):
            if isinstance(layer, _Int8Layer) and keys is not None and keys.numel():
                keys = dequantize(keys, layer.scales[0], layer.float_dtype)
                values = dequantize(values, layer.scales[1], layer.float_dtype)
            yield keys, values, *rest


def cache_keyword(model: nn.Module) -> str:
    """The name of the model's cache argument. The old name warns, and an old `forward` ignores the new one."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _local_scale(attention: nn.Module, name: str) -> Tensor:
    """The scales of this rank's heads."""
    scale = resident_buffer(attention, name)
    if (mesh := head_mesh(attention)) is not None:
        scale = scale[heads_of_rank(len(scale), mesh.get_local_rank(), mesh.size())]
    return scale.float().clamp(min=SMALLEST_SCALE)


class _Int8Layer(DynamicLayer):
    """A cache layer that holds int8 codes. The base class crops and reorders any dtype."""

    scales: list[Tensor]  # of keys and of values: [heads, head dim]
    owner: str  # for errors
    defers_dequantizing: bool
    float_dtype = torch.float32  # of the states that it was last given

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._buffers = GrowingCodes(), GrowingCodes()

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        super().lazy_initialization(key_states.to(torch.int8), value_states.to(torch.int8))

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        key_scale, value_scale = self.scales
        if (key_states.shape[1::2], value_states.shape[1::2]) != (key_scale.shape, value_scale.shape):
            cached = [list(states.shape[1::2]) for states in (key_states, value_states)]
            raise ValueError(
                f"{self.owner} reshapes its keys and values after the cache: their [heads, head size] are {cached} "
                f"there, and {[list(scale.shape) for scale in self.scales]} in attention, where the scales were "
                "measured. Use the stock cache."
            )
        levels = _round(key_states, key_scale), _round(value_states, value_scale)
        self.float_dtype = key_states.dtype
        wrap: Any = dequantize
        if is_traced() or type(key_states) is not Tensor:
            keys, values = super().update(*(each.to(torch.int8) for each in levels), *args, **kwargs)
        else:
            keys, values = self._append(*levels)
            wrap = CachedStates if self.defers_dequantizing else dequantize
        return wrap(keys, key_scale, key_states.dtype), wrap(values, value_scale, value_states.dtype)

    def _append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Do what the base class's `update` does, without its copy."""
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        self.keys: Tensor = self._buffers[0].append(self.keys, keys)
        self.values: Tensor = self._buffers[1].append(self.values, values)
        return self.keys, self.values


class _Int8SlidingLayer(_Int8Layer, DynamicSlidingWindowLayer):
    """A sliding-window cache layer that holds int8 codes."""

    def _append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        past, new = self.sliding_window - 1, keys.shape[2]
        keys, values = super()._append(keys, values)
        self.cumulative_length += new
        if getattr(self, "record_past", False):  # speculative decoding will crop
            return keys[:, :, -past - new :], values[:, :, -past - new :]
        self.keys, self.values = self._buffers[0].keep_last(keys, past), self._buffers[1].keep_last(values, past)
        return keys, values


def _round(states: Tensor, scale: Tensor) -> Tensor:
    return (states.detach() / scale.unsqueeze(1)).round_().clamp_(-128, 127)
