"""The accuracy of quantized models, relative to the float models.

    python -m benchmarks.accuracy --calibration FILE --evaluation FILE

KL is the mean KL(float ‖ quantized) per token, in nats. Models are fp32 with a float head, calibrated on the first
32 × 256 tokens of one text and evaluated on the first 32 × 256 of the other, and on 8 × 256 of Python source code.
"""

import argparse
import copy
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig, quantize_

from . import common, peers
from .common import Row

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT2 = "openai-community/gpt2"


class Evaluator:
    """Measures KL to a float model. It keeps the last hidden states, which are 85 times smaller than the logits."""

    def __init__(self, model: Any, rows: Tensor) -> None:
        self.head, self.batches = model.get_output_embeddings(), rows.split(4)
        self.states = [model.base_model(batch).last_hidden_state for batch in self.batches]

    def kl(self, model: Any, cache: Callable[[], Any] = lambda: None) -> float:
        total = 0.0
        for batch, states in zip(self.batches, self.states, strict=True):
            ours = model(batch, cache=cache()).logits.log_softmax(dim=-1)
            total += F.kl_div(ours, self.head(states).log_softmax(dim=-1), reduction="sum", log_target=True).item()
        return total / sum(batch.numel() for batch in self.batches)


def modified_copy(model: Any, change: Callable[..., object], *args: Any) -> Any:
    change(duplicate := copy.deepcopy(model), *args)
    return duplicate


def language_model(options: argparse.Namespace, name: str) -> Iterator[Row]:
    is_main, label = name == common.MODEL, name.split("/")[1]
    model = common.language_model(options.toy, name)
    calibration, evaluation = (common.token_rows(text, 32, options.toy, name) for text in common.texts(options))
    batches, evaluator = list(calibration.split(4)), Evaluator(model, evaluation)
    source = inspect.getsource(textwrap) + inspect.getsource(inspect)
    on_code = Evaluator(model, common.token_rows(source, 8, options.toy, name))

    theirs = {}
    if is_main and not options.no_peers:
        # This gives the same integers. Without VNNI, torch._int_mm takes 16 times as long as a float matmul.
        with mock.patch("torch._int_mm", lambda left, right: (left.double() @ right.double()).int()):
            theirs["torchao static"] = evaluator.kl(modified_copy(model, peers.torchao_static_, batches))
            theirs["torchao dynamic"] = evaluator.kl(modified_copy(model, peers.torchao_dynamic_))
    recipes: list[tuple[str, dict[str, Any], float, float | None]] = [
        ("default", {}, 0.030 if is_main else 0.06, 0.06),
        ("rotate=True", {"rotate": True}, 0.007 if is_main else 0.015, 0.015),
    ]
    if is_main:
        recipes.append(("dynamic_fraction=0.1", {"dynamic_fraction": 0.1}, 0.020, None))
    for recipe, settings, target, code_target in recipes:
        quantized = modified_copy(model, quantize_, Int8StaticConfig(batches, **settings))
        yield Row(f"{label} KL, {recipe}", evaluator.kl(quantized), target, {} if settings else theirs)
        yield Row(f"{label} KL on source code, {recipe}", on_code.kl(quantized), code_target)
    if is_main:
        yield Row(f"{label} KL, Int8DynamicConfig", evaluator.kl(modified_copy(model, quantize_, Int8DynamicConfig())))

    cached = modified_copy(model, quantize_, Int8StaticConfig(batches, kv_cache=True, skip=["*"]))
    yield Row(f"{label} KL, int8 KV cache alone", evaluator.kl(cached, lambda: qtensor.Int8KVCache(cached)), 0.010)
    if is_main:
        cached(evaluation[:1], cache=(cache := qtensor.Int8KVCache(cached)))
        in_bf16 = sum(2 * (layer.keys.numel() + layer.values.numel()) for layer in cache.layers)
        yield Row(f"{label} int8 KV cache bytes / bf16's, 256 tokens", cache.nbytes / in_bf16, 0.52)


def classifier(options: argparse.Namespace) -> Iterator[Row]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(CLASSIFIER),
        AutoTokenizer.from_pretrained(CLASSIFIER),
    )

    def batches(text: str, count: int) -> list[Any]:
        sentences = [sentence for sentence in text.split(". ") if len(sentence) > 30][:count]
        padded = {"padding": True, "truncation": True, "max_length": 48, "return_tensors": "pt"}
        return [tokenizer(sentences[start : start + 32], **padded) for start in range(0, len(sentences), 32)]

    calibration, evaluation = map(batches, common.texts(options), (128, 512))
    quantized = modified_copy(model, quantize_, Int8StaticConfig(calibration))
    ours, theirs = (
        torch.cat([run(**batch).logits.argmax(dim=1) for batch in evaluation]) for run in (quantized, model)
    )
    yield Row(
        f"DistilBERT SST-2: labels that differ from float, % of {len(ours)}",
        100 * (ours != theirs).float().mean().item(),
    )


@torch.no_grad()
def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    yield from language_model(options, common.MODEL)
    if not options.toy:
        yield from language_model(options, GPT2)
        yield from classifier(options)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
