"""Token sequences for calibration and for evaluation."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .chats import render
from .documents import Document

_CALIBRATED_PER_HELD_OUT = 4
_MIN_SEQUENCE_LENGTH = 8
_PREVIEW_CHARS = 300
_MAX_TOKEN_CHARS = 32  # a generous bound, which limits how much of a long text is tokenized


class Samples(NamedTuple):
    calibration: list[Tensor]  # each [1, length]
    held_out: list[Tensor]


def make_samples(documents: list[Document], tokenizer: Any, count: int, length: int, source: Path) -> Samples:
    """Cut up to `count` calibration sequences, then held-out ones. A short text gives fewer and shorter sequences."""
    wanted = count + math.ceil(count / _CALIBRATED_PER_HELD_OUT)
    # A model that expects a BOS token gives it huge activations, which calibration must see.
    bos = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    tokens: list[int] = []
    for document in documents:
        text = _text(document, tokenizer, source)[: wanted * length * _MAX_TOKEN_CHARS]
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        tokens += ids[len(bos) :] if ids[: len(bos)] == bos else ids
        if len(tokens) >= wanted * length:
            break
        tokens += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if len(tokens) < 2 * _MIN_SEQUENCE_LENGTH:
        raise ValueError(f"{source} has {len(tokens)} tokens, too few to calibrate on. Give some thousands of words.")
    fewest = min(wanted, _CALIBRATED_PER_HELD_OUT + 1)
    width = min(length - len(bos), max(_MIN_SEQUENCE_LENGTH, len(tokens) // fewest))
    starts = range(0, len(tokens) - width + 1, width)[:wanted]
    sequences = [torch.tensor([bos + tokens[start : start + width]]) for start in starts]
    calibrated = min(count, len(sequences) - math.ceil(len(sequences) / (_CALIBRATED_PER_HELD_OUT + 1)))
    return Samples(sequences[:calibrated], sequences[calibrated:])


def preview(samples: Samples, tokenizer: Any) -> str:
    """Return the start of the first sample as the model sees it, with line breaks and control codes escaped."""
    text = tokenizer.decode(samples.calibration[0][0])
    return f"{text[:_PREVIEW_CHARS]!r}..." if len(text) > _PREVIEW_CHARS else repr(text)


def _text(document: Document, tokenizer: Any, source: Path) -> str:
    text = document if isinstance(document, str) else render(document, tokenizer, source)
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair, which tokenizers refuse
