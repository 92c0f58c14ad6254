"""Token sequences for calibration and for evaluation. A chat counts as the text that the model would see."""

import inspect
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .documents import Chat, Document, text_parts, with_parsed_arguments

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
