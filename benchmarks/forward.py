"""A forward pass of SmolLM2-135M in int8, compared with bf16 and fp32, and the memory that it keeps.

    python -m benchmarks.forward

Logits are computed for the last token alone, as in generation. Without bf16 instructions, PyTorch's bf16 is slow and
fp32 is the baseline to read.
"""

import argparse
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qtensor import Int8StaticConfig, calibrate, quantize_

from . import common, peers
from .common import Row


def times(models: dict[str, Any], ids: Tensor, rounds: int) -> dict[str, float]:
    calls = {name: functools.partial(model, ids, use_cache=False, logits_to_keep=1) for name, model in models.items()}
    return common.median_times(calls, rounds)


def resident_share(model: Any, measured: Any, ids: Tensor) -> float:
    """The int8 layers' resident bytes over their float size. A packed copy of a weight would show in it."""
    common.release_freed_memory()
    before = common.resident_bytes()
    quantized = copy.deepcopy(model)
    report = quantize_(quantized, measured)
    quantized(ids, use_cache=False)
    common.release_freed_memory()
    float_parts = sum(parameter.nbytes for parameter in model.parameters()) - report.bytes_before
    return (common.resident_bytes() - before - float_parts) / report.bytes_before


def time_to_quantize(model: Any, batches: Sequence[Tensor]) -> Row:
    quantizing = common.seconds(functools.partial(quantize_, copy.deepcopy(model), Int8StaticConfig(batches)))
    float_pass = sum(common.seconds(functools.partial(model, batch)) for batch in batches)
    return Row("Time to quantize / a float pass over its batches", quantizing / float_pass, 30)


@torch.no_grad()
def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    rows = common.token_rows(common.texts(options)[0], 2, options.toy)
    ids, fp32 = rows.view(1, -1), common.language_model(options.toy)
    yield time_to_quantize(fp32, common.token_rows(common.texts(options)[0], 32, options.toy).split(4))
    measured = calibrate(fp32, Int8StaticConfig([rows]))
    models = {
        "fp32": fp32,
        "bf16": copy.deepcopy(fp32).bfloat16(),
        "ours in fp32": copy.deepcopy(fp32),
        "rotated": copy.deepcopy(fp32),
    }
    quantize_(models["ours in fp32"], measured)
    quantize_(models["rotated"], Int8StaticConfig([rows], rotate=True))
    models["ours"] = copy.deepcopy(models["ours in fp32"]).bfloat16()
    if not options.no_peers:
        peers.torchao_static_(models.setdefault("torchao", copy.deepcopy(models["bf16"])), [rows[:1, :64]])

    for length, rounds in [(512, 2), (1, 45)]:
        taken = times(models, ids[:, :length], rounds)
        theirs = {"torchao": taken["torchao"] / taken["bf16"]} if "torchao" in taken else {}
        yield Row(f"Forward time / bf16's, {length} tokens", taken["ours"] / taken["bf16"], 0.83, theirs)
        yield Row(f"Forward time / fp32's, {length} tokens", taken["ours in fp32"] / taken["fp32"])
        taken = times({name: models[name] for name in ("rotated", "ours in fp32")}, ids[:, :length], 3 * rounds)
        yield Row(
            f"Forward time with rotate=True / without, {length} tokens", taken["rotated"] / taken["ours in fp32"], 1.1
        )
    yield Row("Resident bytes of int8 layers / bf16's", resident_share(models["bf16"], measured, ids[:, :16]), 0.55)

    if "torchao" in models:
        for name in ("ours", "torchao"):
            for layer in models[name].model.layers:  # one graph serves them all, and compiles 30 times sooner
                layer.compile(fullgraph=True, dynamic=False)
        for length, rounds in [(512, 2), (1, 45)]:
            taken = times({name: models[name] for name in ("ours", "torchao")}, ids[:, :length], rounds)
            yield Row(f"Compiled forward time / torchao's, {length} tokens", taken["ours"] / taken["torchao"], 0.9)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
