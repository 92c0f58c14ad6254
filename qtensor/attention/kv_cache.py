"""What an int8 KV cache needs of a model: the layers that it serves, and the scales that it rounds with."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..models.module_view import attention_layers, head_mesh
from ..models.offloading import execution_device, stored_value
from ..quantization.attention_scales import KEY_SCALE, SMALLEST_SCALE, VALUE_SCALE
from .scale_files import heads_of_rank


class CacheScales(NamedTuple):
    """One layer's fp32 scales for this rank's heads, each `[heads, head dim]`."""

    key: Tensor
    value: Tensor
    label: str  # for errors

    @staticmethod
    def of(name: str, attention: nn.Module) -> "CacheScales":
        label = f"{name}, like any {type(attention).__name__},"
        return CacheScales(_local_scale(attention, KEY_SCALE), _local_scale(attention, VALUE_SCALE), label)

    @property
    def nbytes(self) -> int:
        return self.key.nbytes + self.value.nbytes

    def check(self, keys: Tensor, values: Tensor) -> None:
        """Raise unless these scales fit `[batch, heads, tokens, head dim]` keys and values."""
        if (keys.shape[1::2], values.shape[1::2]) != (self.key.shape, self.value.shape):
            cached = [list(keys.shape[1::2]), list(values.shape[1::2])]
            raise ValueError(
                f"{self.label} reshapes its keys and values after the cache: their [heads, head size] are {cached} "
                f"there, and {[list(self.key.shape), list(self.value.shape)]} in attention, where the scales were "
                "measured. Use the stock cache."
            )


def caching_layers(model: nn.Module) -> dict[str, Any]:
    """The attention layers that write to the cache, by name. Raise unless an int8 cache can serve them."""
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
    latent = [name for name, each in layers.items() if hasattr(each, "expand_kv")]
    if latent:
        raise ValueError(
            f"Int8KVCache cannot serve multi-head latent attention (MLA), which {', '.join(latent)} use: they "
            "cache a compressed latent, and the scales are for the expanded keys and values. Use the stock cache."
        )
    return layers


def cache_keyword(model: nn.Module) -> str:
    """The name of the model's cache argument. The old name warns, and an old `forward` ignores the new one."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _local_scale(attention: nn.Module, name: str) -> Tensor:
    """The scales of this rank's heads."""
    scale = stored_value(attention, name).to(execution_device(attention))
    mesh = head_mesh(attention)
    if mesh is not None:
        scale = scale[heads_of_rank(len(scale), mesh.get_local_rank(), mesh.size())]
    return scale.float().clamp(min=SMALLEST_SCALE)
