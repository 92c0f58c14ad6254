"""An attention function for models that cannot use SDPA. Importing this registers it with transformers."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ..models.hf.model import eager_attention
from .cached_states import attend

NAME = "int8_cache"

# Models pass these on from their own callers. The mask holds all that they mean to attention.
_IGNORED_TENSORS = ("position_ids", "cache_position")


def int8_cache_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Decode from an `Int8KVCache`'s codes. Leave any other call to the model's eager attention function."""
    tensors = {name for name, option in options.items() if isinstance(option, Tensor)}.difference(_IGNORED_TENSORS)
    # An eager function may read these from the module.
    is_told_all = options.get("scaling") is not None and ("s_aux" in options or not hasattr(module, "sinks"))
    if tensors <= {"s_aux"} and is_told_all and not (options.get("dropout") or options.get("output_attentions")):
        softmax = (options.get(name) for name in ("scaling", "softcap", "s_aux"))
        if (output := attend(query, key, value, attention_mask, *softmax)) is not None:
            return output.transpose(1, 2).contiguous(), None
    return eager_attention(module)(module, query, key, value, attention_mask, **options)


AttentionInterface.register(NAME, int8_cache_attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["eager"])
