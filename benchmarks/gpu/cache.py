"""One layer's decoding step on the KV cache, with Llama-3-8B's heads: appending a token, and attending to all.

The layer has a sliding window, so that it holds as many tokens however often it is timed.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, MistralConfig, MistralForCausalLM

import qtensor

from .tasks import Implementation, Task, Trial, relative_error

_GROUP = 4  # query heads for each key's
_PEAK = 5.0  # that no normal sample is likely to pass


def tasks(heads: int, head_dim: int, shapes: list[tuple[int, int]], device: str) -> list[Task]:
    def task(batch: int, length: int) -> Task:
        set_up = partial(_set_up, (batch, heads // _GROUP, length, head_dim), device)
        ours, baseline = (
            Implementation("qtensor", partial(set_up, True)),
            Implementation("bf16", partial(set_up, False)),
        )
        return Task(f"cache, {batch}×{length} tokens", [ours, baseline], {"bf16": 1.0})

    return [task(*shape) for shape in shapes]


@torch.no_grad()
def _set_up(shape: tuple[int, int, int, int], device: str, quantized: bool) -> Trial:
    batch, kv_heads, length, head_dim = shape
    keys, values = torch.randn(2, *shape, dtype=torch.bfloat16, device=device)
    query = torch.randn(batch, _GROUP * kv_heads, 1, head_dim, dtype=torch.bfloat16, device=device)
    heads = {"num_attention_heads": _GROUP * kv_heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    sizes = {"vocab_size": 16, "hidden_size": 128, "intermediate_size": 16, "num_hidden_layers": 1}
    config = MistralConfig(sliding_window=length, **heads, **sizes)
    layer = (_int8_cache(config, device) if quantized else DynamicCache(config=config)).layers[0]
    layer.update(keys[:, :, :-1], values[:, :, :-1])
    token = keys[:, :, -1:].contiguous(), values[:, :, -1:].contiguous()

    def step() -> Tensor:
        all_keys, all_values = layer.update(*token)
        return F.scaled_dot_product_attention(query, all_keys, all_values, enable_gqa=True)

    expected = F.scaled_dot_product_attention(query, keys, values, enable_gqa=True)
    return Trial(step, relative_error(step(), expected), layer.keys.nbytes + layer.values.nbytes)


def _int8_cache(config: Any, device: str) -> Any:
    model = MistralForCausalLM(config).to(device)
    qtensor.quantize_(model, qtensor.Int8StaticConfig([torch.arange(8)[None]], kv_cache=True, skip=["*"]))
    attention = model.model.layers[0].self_attn
    for scale in (attention.key_scale, attention.value_scale):
        scale.fill_(_PEAK / 127)
    return qtensor.Int8KVCache(model)
