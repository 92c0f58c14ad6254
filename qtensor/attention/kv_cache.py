"""An int8 key-value cache for transformers. Importing this imports transformers."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..integrations.accelerate import resident_buffer
from ..models.module_view import attention_layers, head_mesh
from .scale_files import heads_of_rank
from .scales import KEY_SCALE, SMALLEST_SCALE, VALUE_SCALE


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
            self.layers[attention.layer_idx] = layer

    @property
    def nbytes(self) -> int:
        """The size in bytes of the cached keys and values and their scales."""
        layers = [layer for layer in self.layers if isinstance(layer, _Int8Layer) and layer.is_initialized]
        return sum(tensor.nbytes for layer in layers for tensor in (layer.keys, layer.values, *layer.scales))


def cache_keyword(model: nn.Module) -> str:
    """The name of the model's cache argument. The old name warns, and an old `forward` ignores the new one."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _local_scale(attention: nn.Module, name: str) -> Tensor:
    """The scales of this rank's heads, shaped to broadcast over tokens."""
    scale = resident_buffer(attention, name)
    if (mesh := head_mesh(attention)) is not None:
        scale = scale[heads_of_rank(len(scale), mesh.get_local_rank(), mesh.size())]
    return scale.float().clamp(min=SMALLEST_SCALE)[:, None, :]


class _Int8Layer(DynamicLayer):
    """A cache layer that holds int8 codes. The base class concatenates, crops and reorders any dtype."""

    scales: list[Tensor]  # of keys and of values: [heads, 1, head dim]
    owner: str  # for errors

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        key_scale, value_scale = self.scales
        cached = [list(states.shape[1::2]) for states in (key_states, value_states)]
        if cached != (measured := [list(scale.shape[::2]) for scale in self.scales]):
            raise ValueError(
                f"{self.owner} reshapes its keys and values after the cache: their [heads, head size] are {cached} "
                f"there, and {measured} in attention, where the scales were measured. Use the stock cache."
            )
        codes = _quantize(key_states, key_scale), _quantize(value_states, value_scale)
        keys, values = super().update(*codes, *args, **kwargs)
        return (keys * key_scale).to(key_states.dtype), (values * value_scale).to(value_states.dtype)


class _Int8SlidingLayer(_Int8Layer, DynamicSlidingWindowLayer):
    """A sliding-window cache layer that holds int8 codes."""


def _quantize(states: Tensor, scale: Tensor) -> Tensor:
    return (states.detach() / scale).round_().clamp_(-128, 127).to(torch.int8)
