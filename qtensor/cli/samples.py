"""From documents to windows of tokens: some to calibrate on, and others to judge by."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from ..attention.scales import KEY_SCALE
from .text_files import Document

_CALIBRATED_PER_HELD_OUT = 4
_SHORTEST_WINDOW = 8
_LONGEST_TOKEN = 32  # characters, generously: it bounds how much of a long text is tokenized


class Samples(NamedTuple):
    calibration: list[Tensor]  # each [1, length]
    held_out: list[Tensor]


def make_samples(documents: list[Document], tokenizer: Any, count: int, length: int, source: Path) -> Samples:
    """Up to `count` windows for calibration, and the text after them held out. Little text gives fewer and shorter."""
    wanted = count + math.ceil(count / _CALIBRATED_PER_HELD_OUT)
    # A model that expects a first token gives it huge activations, which calibration must see.
    first = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    tokens: list[int] = []
    for document in documents:
        text = _text(document, tokenizer, source)[: wanted * length * _LONGEST_TOKEN]
        own = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        tokens += own[len(first) :] if own[: len(first)] == first else own
        if len(tokens) >= wanted * length:
            break
        tokens += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if len(tokens) < 2 * _SHORTEST_WINDOW:
        raise ValueError(f"{source} has {len(tokens)} tokens, too few to calibrate on. Give some thousands of words.")
    width = min(length - len(first), max(_SHORTEST_WINDOW, len(tokens) // (_CALIBRATED_PER_HELD_OUT + 1)))
    starts = range(0, len(tokens) - width + 1, width)[:wanted]
    windows = [torch.tensor([first + tokens[start : start + width]]) for start in starts]
    calibrated = min(count, len(windows) - math.ceil(len(windows) / (_CALIBRATED_PER_HELD_OUT + 1)))
    return Samples(windows[:calibrated], windows[calibrated:])


@torch.no_grad()
def perplexity(model: Any, windows: list[Tensor], description: str) -> float:
    """Through the int8 cache, if the model has scales for one."""
    from ..attention.kv_cache import Int8KVCache, cache_keyword  # it imports transformers

    has_cache_scales = any(name.endswith(f".{KEY_SCALE}") for name, _ in model.named_buffers())
    losses = []
    for window in tqdm(windows, description, leave=False, unit="batch"):
        window = window.to(model.device)
        cache = {cache_keyword(model): Int8KVCache(model)} if has_cache_scales else {}
        losses.append(F.cross_entropy(model(window, **cache).logits[0, :-1].float(), window[0, 1:]))
    return float(torch.stack(losses).mean().exp())


def _text(document: Document, tokenizer: Any, source: Path) -> str:
    if isinstance(document, str):
        text = document
    elif not tokenizer.chat_template:
        text = "\n".join(message["content"] for message in document)
    else:
        try:
            text = tokenizer.apply_chat_template(document, tokenize=False)
        except Exception as error:  # a template raises what it likes
            raise ValueError(f"The model's chat template refuses a chat in {source}: {error}") from error
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair, which tokenizers refuse
