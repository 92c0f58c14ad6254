"""The accuracy of quantized models, relative to the float models.

    python -m benchmarks.accuracy --calibration FILE --evaluation FILE [--only PART ...]

KL is the mean KL(float ‖ quantized) per token, in nats. For a model without logits, the figure is the mean relative
error of its last hidden states. Models are fp32, and benchmarks/subjects.py has their inputs. whisper-tiny needs the
program espeak-ng. llm-compressor is run if it is installed, and may need an environment of its own: use --only peers.
"""

import argparse
import copy
import importlib.util
import inspect
import shutil
import textwrap
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig, quantize_
from qtensor.attention.kv_cache import cache_keyword

from . import common, peers, subjects
from .common import Row
from .subjects import SUBJECTS, Batches, Subject

MAIN = "SmolLM2-135M"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PARTS = ["peers", *SUBJECTS, "kv-cache", "classifier"]

RECIPES: dict[str, Callable[[Batches], Any]] = {
    "per-token, rotated": lambda batches: Int8DynamicConfig(calibration=batches),
    "per-token, rotated, int8 head": lambda batches: Int8DynamicConfig(calibration=batches, quantize_head=True),
    "per-token": lambda batches: Int8DynamicConfig(calibration=batches, rotate=False),
    "random tokens, rotated": lambda _: Int8DynamicConfig(calibration="random"),
    "static": Int8StaticConfig,
    "static, rotated": lambda batches: Int8StaticConfig(batches, rotate=True),
    "static, dynamic_fraction=0.1": lambda batches: Int8StaticConfig(batches, dynamic_fraction=0.1),
    "uncalibrated": lambda _: Int8DynamicConfig(rotate=False),
    "uncalibrated, rotated": lambda _: Int8DynamicConfig(),
}
TARGETS = {
    MAIN: {"per-token": 0.008, "static": 0.020, "static, rotated": 0.007, "static, dynamic_fraction=0.1": 0.020},
    "gpt2": {"static": 0.06, "static, rotated": 0.015},
}
TARGETS_OVER_BF16 = {"per-token, rotated": 1.0, "per-token, rotated, int8 head": 1.5}
TARGETS_ON_CODE = {"static": 0.06, "static, rotated": 0.015}


class Evaluator:
    """Measures the distance to a float model. It keeps the head's inputs, which are far smaller than the logits."""

    def __init__(self, model: Any, batches: Batches) -> None:
        self.head, self.batches, self.states = model.get_output_embeddings(), batches, list[Tensor]()
        if self.head is None:
            self.states = [model(**batch).last_hidden_state for batch in batches]
            return
        with self.head.register_forward_pre_hook(lambda _, args: self.states.append(args[0])):
            for batch in batches:
                model(**batch)

    def distance(self, model: Any, options: Callable[[], dict[str, Any]] = dict) -> float:
        distances = []
        for batch, states in zip(self.batches, self.states, strict=True):
            output = model(**batch, **options())
            if self.head is None:
                own = (output.last_hidden_state - states).norm(dim=-1) / states.norm(dim=-1)
            else:
                ours, exact = (logits.float().log_softmax(dim=-1) for logits in (output.logits, self.head(states)))
                own = F.kl_div(ours, exact, reduction="none", log_target=True).sum(dim=-1)
            mask = batch.get("decoder_attention_mask" if "decoder_input_ids" in batch else "attention_mask")
            distances.append(own.flatten() if mask is None else own[mask.bool()])
        return torch.cat(distances).mean().item()


def modified_copy(model: Any, change: Callable[..., object], *args: Any) -> Any:
    change(duplicate := copy.deepcopy(model), *args)
    return duplicate


def recipes(options: argparse.Namespace, name: str, subject: Subject, theirs: dict[str, float]) -> Iterator[Row]:
    model, calibration, evaluation = subject
    evaluator, on_code, figures = Evaluator(model, evaluation), None, {}
    label = f"{name} {'output error' if evaluator.head is None else 'KL'}"
    if name == MAIN:
        source = common.token_rows(inspect.getsource(textwrap) + inspect.getsource(inspect), 8, options.toy)
        on_code = Evaluator(model, [{"input_ids": ids} for ids in source.split(4)])
        yield Row(f"{label}, bf16 and not quantized", in_bf16 := evaluator.distance(copy.deepcopy(model).bfloat16()))
    for recipe in options.recipes:
        report = quantize_(quantized := copy.deepcopy(model), RECIPES[recipe](calibration))
        figure = figures[recipe] = evaluator.distance(quantized)
        yield Row(f"{label}, {recipe}", figure, TARGETS.get(name, {}).get(recipe), theirs if len(figures) == 1 else {})
        own = report.output_error if report.kl is None else report.kl
        if own is not None and not recipe.startswith("random"):  # that one's is of other tokens
            yield Row(f"{name} report's is off by, {recipe}", max(own / figure, figure / own), 2, {"report": own})
        if on_code and recipe in TARGETS_OVER_BF16:
            yield Row(f"{label} / bf16's, {recipe}", figure / in_bf16, TARGETS_OVER_BF16[recipe])
        if on_code and recipe in TARGETS_ON_CODE:
            yield Row(f"{label} on source code, {recipe}", on_code.distance(quantized), TARGETS_ON_CODE[recipe])
    for recipe, figure in figures.items():
        if f"{recipe}, rotated" in figures:
            yield Row(f"{label} rotated / not, {recipe}", figures[f"{recipe}, rotated"] / figure, 1.5)


def torchao_in_floats() -> Any:
    """This gives the same integers. Without VNNI, torch._int_mm takes 16 times as long as a float matmul."""
    return mock.patch("torch._int_mm", lambda left, right: (left.double() @ right.double()).int())


def other_libraries(subject: Subject) -> Iterator[tuple[str, float]]:
    model, calibration, evaluation = subject
    evaluator, batches = Evaluator(model, evaluation), [batch["input_ids"] for batch in calibration]
    theirs: dict[str, Callable[[Any], object]] = {}
    if importlib.util.find_spec("llmcompressor") and model.name_or_path:  # it reads the model's folder
        theirs["llm-compressor, per-token"] = lambda copy: peers.llm_compressor_(copy, batches)
    theirs["torchao static"] = lambda copy: peers.torchao_static_(copy, batches)
    theirs["torchao dynamic"] = peers.torchao_dynamic_
    with torchao_in_floats():
        for label, change in theirs.items():
            yield label, evaluator.distance(modified_copy(model, change))


def kv_cache(name: str, subject: Subject) -> Iterator[Row]:
    model, calibration, evaluation = subject
    cached = modified_copy(model, quantize_, Int8StaticConfig(calibration, kv_cache=True, skip=["*"]))
    figure = Evaluator(model, evaluation).distance(cached, lambda: {cache_keyword(cached): qtensor.Int8KVCache(cached)})
    yield Row(f"{name} KL, int8 KV cache alone", figure, 0.010)
    cache = qtensor.Int8KVCache(cached)
    cached(evaluation[0]["input_ids"][:1], **{cache_keyword(cached): cache})
    in_bf16 = sum(2 * (layer.keys.numel() + layer.values.numel()) for layer in cache.layers)
    yield Row(f"{name} int8 KV cache bytes / bf16's, 256 tokens", cache.nbytes / in_bf16, 0.52)


def classifier(options: argparse.Namespace) -> Iterator[Row]:
    from transformers import AutoModelForSequenceClassification

    model, texts = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER), common.texts(options)
    calibration, evaluation = (
        subjects.padded(CLASSIFIER, each, 32) for each in map(subjects.sentences, texts, (128, 512))
    )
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
    theirs: dict[str, float] = {}
    for part in options.only or (["peers", MAIN, "kv-cache"] if options.toy else PARTS):
        if part == "whisper-tiny" and not shutil.which("espeak-ng"):
            print("whisper-tiny is left out: install espeak-ng to speak its inputs.")
        elif part in SUBJECTS:
            yield from recipes(options, part, SUBJECTS[part](options), theirs if part == MAIN else {})
        elif part == "peers" and not options.no_peers:
            for label, figure in other_libraries(SUBJECTS[MAIN](options)):
                theirs[label] = figure
                yield Row(f"{label}: {MAIN} KL", figure)
        elif part == "kv-cache":
            yield from kv_cache(MAIN, subjects.decoder(options, common.MODEL, (32, 32)))
        elif part == "classifier":
            yield from classifier(options)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument(
        "--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), metavar="NAME", help="only these"
    )
    common.run(benchmark, parser)
