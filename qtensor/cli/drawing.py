"""Drawing documents evenly from a stream of unknown length, in bounded memory."""

import random
import re
from collections.abc import Iterable, Iterator

from .documents import CHARS_PER_TOKEN, Document, size_of

MIN_SEQUENCE_LENGTH = 8  # which a short text is not cut below

_MARGIN = 4  # how many times the wanted tokens are kept, since their number is only estimated
_MIN_PIECE_CHARS = 4096
_MAX_KEPT_CHARS = 64 * 2**20  # only chats, which are not cut, can come near it


def draw_evenly(documents: Iterable[Document], sequences: int, length: int) -> list[Document]:
    """Return ample documents for that many sequences of `length` tokens, in order. Long ones are cut into pieces first.

    One piece is drawn at random from each run of `stride`. When half of those would do, the stride doubles.
    """
    rng = random.Random(0)
    sequence_chars = _MARGIN * CHARS_PER_TOKEN * max(length, MIN_SEQUENCE_LENGTH)
    enough = sequences * sequence_chars
    pieces = (piece for each in documents for piece in _pieces(each, max(_MIN_PIECE_CHARS, sequence_chars)))
    kept: list[Document] = []
    size, stride, chosen = 0, 1, 1
    for number, piece in enumerate(pieces, 1):
        if number == chosen:
            kept.append(piece)
            size += size_of(piece)
        if number % stride:
            continue
        half_would_do = size >= 2 * enough and (len(kept) >= 4 * sequences or size > _MAX_KEPT_CHARS)
        if half_would_do and len(kept) % 2 == 0:
            kept = [rng.choice(pair) for pair in zip(kept[::2], kept[1::2], strict=True)]
            size = sum(map(size_of, kept))
            stride *= 2
        chosen = number + rng.randint(1, stride)
    return kept


def _pieces(document: Document, chars: int) -> Iterator[Document]:
    if isinstance(document, list):
        tokens = chars // CHARS_PER_TOKEN
        yield from (document[start : start + tokens] for start in range(0, len(document), tokens))
    elif isinstance(document, str) and len(document) > chars:
        yield from re.findall(rf"(?s).{{1,{chars}}}\S{{0,64}}", document)  # to the end of a word
    else:
        yield document
