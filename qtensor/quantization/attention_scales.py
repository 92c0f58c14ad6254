"""Static int8 scales for the queries, keys and values of an attention layer."""

from dataclasses import dataclass, fields

from torch import Tensor, nn

from ..models.offloading import add_buffer

SMALLEST_SCALE = 2.0**-24  # the smallest positive fp16 value; engines cast scales to the dtype that they serve in


@dataclass(eq=False)
class AttentionScales:
    """One layer's scales. They become buffers of the attention module, so they are saved and moved with the model."""

    query_scale: Tensor  # [heads]
    key_scale: Tensor  # [KV heads, head dim], after the rotary embedding
    value_scale: Tensor  # [KV heads, head dim]

    def _apply_to(self, module: nn.Module) -> None:
        for name, scale in vars(self).items():
            add_buffer(module, name, scale)


QUERY_SCALE, KEY_SCALE, VALUE_SCALE = SCALE_NAMES = tuple(field.name for field in fields(AttentionScales))
