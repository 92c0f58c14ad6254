"""The Python time of experts and of the int8 cache on the Triton backend, with the launcher stubbed. It needs no GPU.

    python -m benchmarks.decoding_launch

The baseline is a dense int8 layer on the same backend. A call of experts is one matmul. The cache's time is for
`update` and attention, over 256 steps after a prompt of as many tokens, so it includes moving to larger buffers.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MistralConfig, MistralForCausalLM
from triton.backends.compiler import GPUTarget

import qtensor
from qtensor import Int8Weight
from qtensor.tensors.int8.expert_ops import routed_linear

from . import common
from .common import Row
from .gpu import stub_driver

_EXPERTS_TARGET, _CACHE_TARGET = 3, 4
_PROMPT = 256


@torch.no_grad()
def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    full, sliding = _cache_layer(None), _cache_layer(_PROMPT)  # calibrating needs kernels that run
    stub_driver.install(GPUTarget("cuda", 90, 32), lambda source, metadata: lambda *arguments: None)
    calls, rounds = (2, 1) if options.toy else (256, 101)
    x, layer, experts = torch.randn(1, 16), *(Int8Weight.from_float(torch.randn(*e, 16, 16)) for e in ((), (8,)))
    ids, offsets = torch.tensor([5, 2]), torch.ones(8, dtype=torch.int32)
    padding = [torch.ones(1, 1, 1, _PROMPT + 1 + step, dtype=torch.bool) for step in range(calls)]
    cases = {
        "experts that take ids": (partial(_repeat, calls, partial(routed_linear, x, ids, experts)), _EXPERTS_TARGET),
        "F.grouped_mm": (partial(_repeat, calls, partial(F.grouped_mm, x, experts.mT, offs=offsets)), _EXPERTS_TARGET),
        "the cache": (partial(_decode, full, [None] * calls), _CACHE_TARGET),
        "the cache, with padding": (partial(_decode, full, padding), _CACHE_TARGET),
        "the cache, with a full window": (partial(_decode, sliding, [None] * calls), _CACHE_TARGET),
    }
    for name, (action, target) in cases.items():
        samples = common.interleave([action, partial(_repeat, calls, partial(F.linear, x, layer))], rounds)
        ours, baseline = (1e6 * statistics.median(seconds) / calls for seconds in samples)
        yield Row.ratio(f"Python time / a dense Triton layer's, {name}", ours, baseline, "µs", target)


def _repeat(calls: int, action: Callable[[], object]) -> float:
    def repeat() -> None:
        for _ in range(calls):
            action()

    return common.seconds(repeat)


def _cache_layer(window: int | None) -> Any:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = MistralForCausalLM(MistralConfig(vocab_size=32, num_hidden_layers=1, sliding_window=window, **sizes))
    qtensor.quantize_(model, qtensor.Int8StaticConfig([torch.arange(32)[None]], kv_cache=True, skip=["*"]))
    return qtensor.Int8KVCache(model).layers[0]


def _decode(layer: Any, masks: Sequence[Tensor | None]) -> float:
    prompt, token = ([torch.empty(1, 1, length, 16) for _ in range(2)] for length in (_PROMPT, 1))
    query = torch.empty(1, 2, 1, 16)
    layer.is_initialized = False
    layer.update(*prompt)

    def steps() -> None:
        for mask in masks:
            keys, values = layer.update(*token)
            F.scaled_dot_product_attention(query, keys, values, attn_mask=mask, enable_gqa=True)

    return common.seconds(steps)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
