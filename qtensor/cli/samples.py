"""Token sequences for calibration and for evaluation. A chat counts as the text that the model would see."""

import inspect
import math
import random
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .documents import Chat, Document, text_parts, with_parsed_arguments
from .drawing import MIN_SEQUENCE_LENGTH, draw_evenly

_CALIBRATED_PER_HELD_OUT = 4
_PREVIEW_CHARS = 300
_MAX_REFUSED_SHARE = 0.1


class Samples(NamedTuple):
    calibration: list[Tensor]  # each [1, length]
    held_out: list[Tensor]


def sequences_needed(count: int) -> int:
    """How many sequences `count` for calibration make with those that are held out."""
    return count + math.ceil(count / _CALIBRATED_PER_HELD_OUT)


def make_samples(documents: list[Document], tokenizer: Any, count: int, length: int, source: Path) -> Samples:
    """Cut up to `count` calibration sequences, and held-out ones, from all over the documents. None overlap.

    A short text gives fewer and shorter sequences. Token ids need no tokenizer.
    """
    wanted = sequences_needed(count)
    documents = draw_evenly(_rendered(documents, tokenizer, source), wanted, length)
    bos, tokens, beginnings = _join(documents, tokenizer)
    if len(tokens) < 2 * MIN_SEQUENCE_LENGTH:
        raise ValueError(f"{source} has {len(tokens)} tokens, too few to calibrate on. Give some thousands of words.")
    fewest = min(wanted, _CALIBRATED_PER_HELD_OUT + 1)
    width = min(length - len(bos), max(MIN_SEQUENCE_LENGTH, len(tokens) // fewest))
    starts = _starts(len(tokens), min(wanted, len(tokens) // width), width, beginnings)
    sequences = [torch.tensor([bos + tokens[start : start + width]]) for start in starts]

    spare = max(len(sequences) - count, math.ceil(len(sequences) / (_CALIBRATED_PER_HELD_OUT + 1)))
    held_out = [(2 * number + 1) * len(sequences) // (2 * spare) for number in range(spare)]
    rest = [sequence for index, sequence in enumerate(sequences) if index not in held_out]
    # `quantize_` checks its scales on the last batches, so those span the file too.
    passes = range(_CALIBRATED_PER_HELD_OUT)
    calibration = [sequence for first in passes for sequence in rest[first :: len(passes)]]
    return Samples(calibration, [sequences[index] for index in held_out])


def preview(samples: Samples, tokenizer: Any) -> str:
    """Return the start of the first sample as the model sees it, with line breaks and control codes escaped."""
    ids = samples.calibration[0][0].tolist()
    text = " ".join(map(str, ids)) if tokenizer is None else tokenizer.decode(ids)
    return f"{text[:_PREVIEW_CHARS]!r}..." if len(text) > _PREVIEW_CHARS else repr(text)


def _join(documents: list[Document], tokenizer: Any) -> tuple[list[int], list[int], list[int]]:
    """Return the tokens that begin a sequence, those of all documents, and where each document begins in them."""
    bos, eos = [], []
    if tokenizer is not None:  # a model that expects a BOS token gives it huge activations, which calibration must see
        bos = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens: list[int] = []
    beginnings = []
    for document in documents:
        ids: Any = document
        if isinstance(document, str):
            text = document.encode(errors="replace").decode()  # tokenizers refuse half of a surrogate pair
            ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if tokens and tokens[-1:] != eos:
            tokens += eos
        beginnings.append(len(tokens))
        tokens += ids[len(bos) :] if ids[: len(bos)] == bos else ids
    return bos, tokens, beginnings


def _starts(total: int, count: int, width: int, beginnings: list[int]) -> Iterator[int]:
    """Place a sequence at random in each of `count` equal shares. It moves to a document's beginning if one is near."""
    rng = random.Random(0)
    for number in range(count):
        first, last = number * total // count, (number + 1) * total // count - width
        start = rng.randint(first, last)
        near = [each for each in beginnings if max(first, start - width) <= each <= min(last, start + width)]
        yield min(near, key=lambda each: abs(each - start), default=start)


def _rendered(documents: list[Document], tokenizer: Any, source: Path) -> Iterator[Document]:
    """Turn chats into text. Large sets have a few that a strict template refuses, which are left out."""
    errors = []
    for document in documents:
        try:
            yield render(document, tokenizer, source) if isinstance(document, Chat) else document
        except ValueError as error:
            errors.append(error)
    if len(errors) > _MAX_REFUSED_SHARE * len(documents):
        raise errors[0]
    if errors:
        warnings.warn(f"{len(errors)} of {len(documents)} drawn chats are left out. {errors[0]}", stacklevel=1)


def render(chat: Chat, tokenizer: Any, source: Path) -> str:
    """Pass the whole chat to the model's template, in another form only if the template cannot take the given one."""
    flat = [message | {"content": "".join(text_parts(message.get("content")))} for message in chat.messages]
    if not tokenizer.chat_template:
        if chat.options or any(message.keys() - {"role", "content"} for message in flat):
            warnings.warn(
                f"The model has no chat template, so of the chats in {source} only 'content' is used.", stacklevel=1
            )
        return "\n".join(message["content"] for message in flat)
    # A record may set the template's variables, but not replace the template or the kind of result.
    reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
    options = {name: value for name, value in chat.options.items() if name not in reserved}
    texts, errors = [], []
    forms = [chat.messages, flat, with_parsed_arguments(chat.messages), with_parsed_arguments(flat)]
    for messages in (form for index, form in enumerate(forms) if form not in forms[:index]):
        try:
            texts.append(tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            errors.append(error)
    if not texts:
        raise ValueError(f"The model's chat template refuses a chat in {source}: {errors[0]}") from errors[0]
    text = min(texts, key=lambda text: _faults(text, chat))
    contents = [message["content"].strip() for message in flat if message["content"].strip()]
    if not text.strip() or (contents and flat == chat.messages and not any(part[-20:] in text for part in contents)):
        roles = ", ".join(dict.fromkeys(message["role"] for message in flat))
        raise ValueError(
            f"The model's chat template leaves out all the text of a chat in {source}, whose roles are {roles}. "
            "Use the roles and the kind of content that the template expects."
        )
    return text


def _faults(text: str, chat: Chat) -> int:
    """Count the contents that a template dropped, or printed as Python objects."""
    contents = [message.get("content") for message in chat.messages]
    dropped = sum(part.strip() not in text for content in contents for part in text_parts(content))
    return dropped + sum(text.count(str(content)) for content in contents if not isinstance(content, str))
