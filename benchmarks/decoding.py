"""Decoding and prompts of whole models, against llama.cpp, bf16 and the stock cache.

    python -m benchmarks.decoding [--rows prompt cache 135m 1b] [--eager]

The models have random bf16 weights in the shapes of SmolLM2-135M and Llama-3.2-1B, and decode greedily through
transformers' `generate`. A time for decoding is the median time between two tokens. The rows against llama.cpp need
`pip install gguf llama-cpp-python`, which compiles it for the host.
"""

import argparse
import copy
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig, quantize_
from qtensor.attention.kv_cache import cache_keyword

from . import common, llama_cpp_peer
from .common import Row

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # SIZES, and the vocabulary
    "135M": ((576, 1536, 30, 9, 3), 49_152),
    "1B": ((2048, 8192, 16, 32, 8), 128_256),
    "toy": ((128, 256, 2, 4, 1), 256),
}
PROMPT, SHORT_PROMPT, CONTEXT, NEW_TOKENS = 512, 16, 4096, 33


class Clock:
    """A streamer for `generate` that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def random_model(name: str, options: argparse.Namespace) -> Any:
    sizes, vocabulary = SHAPES["toy" if options.toy else name]
    config = LlamaConfig(**dict(zip(SIZES, sizes, strict=True)), vocab_size=vocabulary, tie_word_embeddings=True)
    config.update({"max_position_embeddings": 2 * CONTEXT, "eos_token_id": None, "pad_token_id": 0})
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def int8_model(name: str, options: argparse.Namespace) -> Any:
    quantize_(model := random_model(name, options), Int8DynamicConfig(quantize_head=True))
    return model


def random_ids(length: int) -> Tensor:
    return torch.randint(1, 256, (1, length), generator=torch.Generator().manual_seed(0))


def token_times(model: Any, length: int = SHORT_PROMPT, **settings: Any) -> list[float]:
    model.generate(random_ids(length), max_new_tokens=NEW_TOKENS, streamer=(clock := Clock()), **settings)
    return clock.times[1:]


def milliseconds_per_token(decoders: dict[str, Callable[[], list[float]]], options: argparse.Namespace) -> Any:
    rounds = common.interleave(list(decoders.values()), 1 if options.toy else 3)
    gaps = ([end - start for times in each for start, end in itertools.pairwise(times)] for each in rounds)
    return {name: 1e3 * statistics.median(each) for name, each in zip(decoders, gaps, strict=True)}


def find_peer(model: Any, options: argparse.Namespace) -> tuple[Any, dict[str, Callable[[], list[float]]]]:
    """llama.cpp on this model, and its decoder by name, if it is there."""
    if options.no_peers or not llama_cpp_peer.is_installed():
        print("llama.cpp is skipped or not installed, so there are no rows against it.")
        return None, {}
    peer = llama_cpp_peer.LlamaCpp(model)
    return peer, {"llama.cpp": functools.partial(peer.token_times, random_ids(SHORT_PROMPT)[0].tolist(), NEW_TOKENS)}


def prompt_rows(options: argparse.Namespace) -> Iterator[Row]:
    """As in benchmarks.forward: static scales, a float head, and logits for the last token alone."""
    bf16, ids = random_model("135M", options), random_ids(PROMPT)
    quantize_(ours := copy.deepcopy(bf16), Int8StaticConfig([ids[:, :64]]))
    calls = {each: functools.partial(each, ids, use_cache=False, logits_to_keep=1) for each in (ours, bf16)}
    taken = common.median_times(calls, 1 if options.toy else 7)
    yield Row.ratio(f"A prompt of {PROMPT} tokens / bf16's, 135M", taken[ours], taken[bf16], "s", 0.75)


def cache_rows(options: argparse.Namespace) -> Iterator[Row]:
    model = random_model("135M", options)
    quantize_(model, Int8StaticConfig([random_ids(64)], kv_cache=True, quantize_head=True))
    states = torch.randn(1, model.config.num_key_value_heads, CONTEXT, model.config.head_dim).bfloat16() / 2

    def decode(make_cache: Callable[[], Any]) -> list[float]:
        cache = make_cache()
        for layer in range(model.config.num_hidden_layers):  # in place of a long prompt
            cache.update(states, states, layer)
        return token_times(model, CONTEXT + 1, **{cache_keyword(model): cache})

    caches = {"int8": functools.partial(qtensor.Int8KVCache, model), "bf16": DynamicCache}
    taken = milliseconds_per_token({name: functools.partial(decode, make) for name, make in caches.items()}, options)
    measure = f"Decoding at {CONTEXT} tokens, int8 cache / bf16 cache, 135M"
    yield Row.ratio(measure, taken["int8"], taken["bf16"], "ms", 0.8)


def decoding_rows(name: str, targets: dict[str, float], options: argparse.Namespace) -> Iterator[Row]:
    model, ids = int8_model(name, options), random_ids(PROMPT)
    peer, decoders = find_peer(model, options)
    decoders["eager"] = functools.partial(token_times, model, disable_compile=True)
    if not (options.eager or options.toy):
        qtensor.compile_generate_(model)
        decoders["compiled"] = functools.partial(token_times, model)
        yield Row(f"Seconds to compile, {name}", common.seconds(decoders["compiled"]))
    taken = milliseconds_per_token(decoders, options)
    for way in sorted(taken.keys() - {"llama.cpp"}):
        if peer:
            yield Row.ratio(
                f"Decoding / llama.cpp's, {name}, {way}", taken[way], taken["llama.cpp"], "ms", targets.get(way)
            )
        else:
            yield Row(f"Milliseconds for a token, {name}, {way}", taken[way])
    if peer and "prompt" in targets:
        calls = {"ours": lambda: model.generate(ids, max_new_tokens=1), "theirs": lambda: peer.prompt(ids[0].tolist())}
        ours, theirs = common.median_times(calls, 2).values()
        yield Row.ratio(f"A prompt of {PROMPT} tokens / llama.cpp's, {name}", ours, theirs, "s", targets["prompt"])


ROWS: dict[str, Callable[[argparse.Namespace], Iterator[Row]]] = {
    "prompt": prompt_rows,
    "cache": cache_rows,
    "135m": functools.partial(decoding_rows, "135M", {"compiled": 1.5}),
    "1b": functools.partial(decoding_rows, "1B", {"eager": 1.1, "compiled": 1.0, "prompt": 0.28}),
}


@torch.no_grad()
def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    for name in options.rows:
        yield from ROWS[name](options)


if __name__ == "__main__":
    arguments = common.parser(__doc__)
    arguments.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="by default all")
    arguments.add_argument("--eager", action="store_true", help="skip compiled decoding, which takes longest")
    common.run(benchmark, arguments)
