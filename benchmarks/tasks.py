"""An embedder, a reranker and a classifier through `qtensor quantize`, opened by the library that their users use.

    python -m benchmarks.tasks [--evaluation FILE]

Each is compared with its float model on the first sentences of the text. The libraries open a compressed-tensors
folder with float inputs, so `benchmarks.serving` has the figures for an engine.
"""

import argparse
import contextlib
import io
import itertools
import re
import string
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import Tensor
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer, pipeline

from qtensor import cli

from . import common
from .common import Row

SENTENCES = 200


class Task(NamedTuple):
    model: str
    inputs: Callable[[str], list[Any]]  # drawn from a text
    run: Callable[[str, list[Any]], Tensor]  # opens a folder or a hub name
    measure: str
    distance: Callable[[Tensor, Tensor], float]
    target: float | None = None

    @property
    def name(self) -> str:
        return self.model.partition("/")[2]


def sentences(text: str) -> list[str]:
    found = (" ".join(sentence.split()) for sentence in re.split(r"(?<=[.?!])\s", text))
    return [sentence for sentence in found if 20 <= len(sentence) <= 300][:SENTENCES]


def pairs(text: str) -> list[tuple[str, str]]:
    """Take the start of a sentence as the query, and as the passage in turn that sentence and the next."""
    neighbours = itertools.pairwise(sentences(text))
    return [(" ".join(both[0].split()[:6]), both[number % 2]) for number, both in enumerate(neighbours)]


def embed(model: str, inputs: list[Any]) -> Tensor:
    return SentenceTransformer(model, device="cpu").encode(inputs, convert_to_tensor=True)


def rerank(model: str, inputs: list[Any]) -> Tensor:
    return CrossEncoder(model, device="cpu").predict(inputs, convert_to_tensor=True)


def classify(model: str, inputs: list[Any]) -> Tensor:
    """Return the probability of the first label."""
    classifier: Any = pipeline("text-classification", model, device="cpu")
    first = classifier.model.config.id2label[0]
    results = classifier(inputs, top_k=None, batch_size=16)
    return torch.tensor([each["score"] for labels in results for each in labels if each["label"] == first])


def cosine_gap(actual: Tensor, exact: Tensor) -> float:
    return 1 - torch.cosine_similarity(actual, exact).min().item()


def score_error(actual: Tensor, exact: Tensor) -> float:
    return ((actual - exact).square().mean().sqrt() / exact.std()).item()


def mean_error(actual: Tensor, exact: Tensor) -> float:
    return (actual - exact).abs().mean().item()


EMBEDDER = Task("sentence-transformers/all-MiniLM-L6-v2", sentences, embed, "1 - lowest cosine", cosine_gap, 0.005)
RERANKER = Task("cross-encoder/ms-marco-MiniLM-L6-v2", pairs, rerank, "error / spread of scores", score_error)
CLASSIFIER = Task(
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english", sentences, classify, "probability's error", mean_error
)


def quantize(model: str | Path, output: Path, *flags: str) -> Path:
    with contextlib.redirect_stdout(io.StringIO()):
        status = cli.main(["quantize", str(model), "-o", str(output), *flags])
    if status:
        raise SystemExit(status)
    return output


def save_toy(task: Task, folder: Path) -> Path:
    """Save a BERT of one block, whose tokens are letters."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens += [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = BertConfig(vocab_size=len(tokens), num_labels=1 if task is RERANKER else 2, **sizes)
    (BertModel if task is EMBEDDER else BertForSequenceClassification)(config).save_pretrained(folder)
    BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    return folder


def main(options: argparse.Namespace) -> Iterator[Row]:
    for task in (EMBEDDER, RERANKER, CLASSIFIER):
        inputs = task.inputs(common.texts(options)[1])[: 8 if options.toy else None]
        with tempfile.TemporaryDirectory() as folder:
            source = save_toy(task, Path(folder, "float")) if options.toy else task.model
            exact = task.run(str(source), inputs)
            for label, flags in {"no options": [], "compressed-tensors": ["--format=compressed-tensors"]}.items():
                actual = task.run(str(quantize(source, Path(folder, label), *flags)), inputs)
                yield Row(f"{task.name}, {label}: {task.measure}", task.distance(actual, exact), task.target)


if __name__ == "__main__":
    common.run(main, common.parser(__doc__))
