"""What a record of a calibration file holds: text, token ids, or an OpenAI, ShareGPT, Alpaca or TRL chat."""

import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

CHARS_PER_TOKEN = 4  # about, in English

_DEFAULT_COLUMN = "text"
_IDS_KEY, _MASK_KEY = "input_ids", "attention_mask"
_CHAT_KEYS = ("messages", "conversations", "conversation")
_ALPACA_KEYS = ("instruction", "output")
_COMPLETION_KEYS = ("prompt", "completion")
_TEMPLATE_KEYS = ("tools", "documents", "enable_thinking", "reasoning_effort")
_SPOKEN_KEYS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")  # beside the content
_SHAREGPT_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}


class Record(NamedTuple):
    place: str  # where it stands, for errors
    value: Any


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    options: dict[str, Any]  # for the chat template, such as the tools


Document = str | list[int] | Chat


def size_of(document: Document) -> int:
    """The length in characters, roughly, with the token that ends it."""
    if isinstance(document, Chat):
        return sum(size_of("".join(text_parts(message.get("content")))) for message in document.messages)
    return CHARS_PER_TOKEN + len(document) * (1 if isinstance(document, str) else CHARS_PER_TOKEN)


def folded(name: str) -> str:
    return name.strip().casefold()


def find_columns(source: Path, names: Sequence[str], column: str, advice: str = "") -> dict[int, str]:
    """Return a table's columns that documents are made of, by their index. Of two with one name, the first counts."""
    indices = {folded(name): index for index, name in reversed(list(enumerate(names)))}
    if not has_document(indices, column):
        found = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
        raise ValueError(
            f"{source} has no column {column!r} (its columns: {found}). Name one with --text-column{advice}."
        )
    others = (_IDS_KEY, _MASK_KEY, "input", "system", "history", "functions", "chat_template_kwargs")
    read = {folded(column), *_CHAT_KEYS, *_ALPACA_KEYS, *_COMPLETION_KEYS, *_TEMPLATE_KEYS, *others}
    return {index: names[index] for name, index in indices.items() if name in read}


def has_document(keys: Collection[str], column: str) -> bool:
    """Whether records with these keys can be read. A column that the user named must be there."""
    layouts = (*zip(_CHAT_KEYS), _ALPACA_KEYS, _COMPLETION_KEYS, [_IDS_KEY])
    has_layout = any(all(key in keys for key in layout) for layout in layouts)
    return folded(column) in keys or (has_layout and folded(column) == _DEFAULT_COLUMN)


def is_message(value: Any) -> bool:
    keys = _fields(value).keys()
    return keys >= {"from", "value"} or ("role" in keys and not has_document(keys, _DEFAULT_COLUMN))


def text_parts(content: str | list | None) -> list[str]:
    """Return the texts in a message's content."""
    parts = content if isinstance(content, list) else [content]
    texts = (part if isinstance(part, str) else _fields(part).get("text") for part in parts)
    return [text for text in texts if isinstance(text, str)]


def documents_in(record: Record, column: str) -> Iterator[Document]:
    """Yield the record's documents, by the first layout that fits, unless they are empty."""
    place, value = record
    if not isinstance(value, dict):
        return _documents(value, {}, place, column)
    fields, column = _fields(value), folded(column)
    for key in (column, *_CHAT_KEYS):
        content = _parsed(fields.get(key)) if key in (*_CHAT_KEYS, _IDS_KEY) else fields.get(key)
        if (isinstance(content, list) and content) or (key == column and isinstance(content, str) and content.strip()):
            return _documents(content, fields, place, column)
    if column == _DEFAULT_COLUMN:
        if all(key in fields for key in _ALPACA_KEYS):
            return _chat(_alpaca_messages(fields, place), fields, place)
        if all(key in fields for key in _COMPLETION_KEYS):
            parts = [fields[key] for key in _COMPLETION_KEYS if fields[key]]
            if all(isinstance(part, str) for part in parts):
                return _documents("".join(parts), fields, place, column)
            if all(isinstance(part, list) for part in parts):
                return _documents(list(itertools.chain(*parts)), fields, place, column)
        if isinstance(ids := _parsed(fields.get(_IDS_KEY)), list):
            return _documents(ids, fields, place, column)
    if any(_is_blank(_parsed(fields[key])) for key in (column, *_CHAT_KEYS, _IDS_KEY) if key in fields):
        return iter(())
    raise ValueError(
        f"{place} has no string {column!r}, no list 'messages', 'conversations' or 'input_ids', and no 'instruction' "
        f"with an 'output' (its keys: {', '.join(list(fields)[:8])}). Name the key with --text-column."
    )


def _documents(content: Any, fields: dict[str, Any], place: str, column: str) -> Iterator[Document]:
    """Yield a text, a chat or token ids, or those in a list of any depth."""
    if _is_blank(content):
        return
    if isinstance(content, str):
        yield content
    elif not isinstance(content, list):
        raise ValueError(f"{place} holds {content!r:.40}, where a text, a chat or a list of token ids should be.")
    elif is_message(content[0]) or _is_under(_CHAT_KEYS, content, fields):
        yield from _chat(content, fields, place)
    elif isinstance(content[0], int) or (_is_under([_IDS_KEY], content, fields) and not isinstance(content[0], list)):
        yield from filter(None, [_token_ids(content, _parsed(fields.get(_MASK_KEY)), place)])
    else:
        masks: Any = fields.get(_MASK_KEY)
        for item, mask in zip(content, masks if _fits(masks, content) else [None] * len(content), strict=True):
            if isinstance(item, dict):
                yield from documents_in(Record(place, item), column)
            else:
                yield from _documents(item, {_MASK_KEY: mask}, place, column)


def _token_ids(ids: list, mask: Any, place: str) -> list[int]:
    if set(map(type, ids)) != {int} or min(ids) < 0:
        raise ValueError(f"{place} has token ids that are not whole numbers from 0 up. Correct or remove it.")
    return list(itertools.compress(ids, mask)) if _fits(mask, ids) else ids


def _fits(mask: Any, values: list) -> bool:
    return isinstance(mask, list) and len(mask) == len(values)


def _is_under(keys: Sequence[str], content: list, fields: dict[str, Any]) -> bool:
    return any(fields.get(key) is content for key in keys)


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _chat(turns: list, fields: dict[str, Any], place: str) -> Iterator[Chat]:
    messages = [_message(turn, place) for turn in turns]
    if not any(
        "".join(text_parts(each.get("content"))).strip() or any(map(each.get, _SPOKEN_KEYS)) for each in messages
    ):
        return
    system = fields.get("system")
    if system and isinstance(system, str | list) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    options = _fields(_parsed(fields.get("chat_template_kwargs")))
    functions = _parsed(fields.get("functions"))  # OpenAI's older name for tools
    if functions and isinstance(functions, list):
        options["tools"] = [{"type": "function", "function": function} for function in functions]
    given = {key: _parsed(fields.get(key)) for key in _TEMPLATE_KEYS}
    yield Chat(messages, options | {key: value for key, value in given.items() if value or value is False})


def with_parsed_arguments(value: Any) -> Any:
    """OpenAI's tool calls hold their arguments as JSON in a string, where many templates need an object."""
    if isinstance(value, dict):
        return {
            key: _parsed(item) if key == "arguments" else with_parsed_arguments(item) for key, item in value.items()
        }
    return list(map(with_parsed_arguments, value)) if isinstance(value, list) else value


def _message(turn: Any, place: str) -> dict[str, Any]:
    fields = _fields(turn)
    if "role" not in fields and isinstance(fields.get("from"), str) and "value" in fields:
        speaker = folded(fields.pop("from"))
        fields |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": fields.pop("value")}
    has_content = isinstance(fields.get("content", ...), str | list | None) or any(map(fields.get, _SPOKEN_KEYS))
    if not isinstance(fields.get("role"), str) or not (has_content or len(fields) == 1):
        raise ValueError(
            f"{place} has a message without a 'role' and a text 'content', or a 'from' and a 'value'. "
            "Correct or remove it."
        )
    return fields | {"role": folded(fields["role"])}


def _alpaca_messages(fields: dict[str, Any], place: str) -> list[dict[str, Any]]:
    instruction, given, output = (
        "" if fields.get(key) is None else fields[key] for key in ("instruction", "input", "output")
    )
    history = _parsed(fields.get("history")) or []
    is_pairs = isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)
    if not is_pairs or any(isinstance(value, list | dict) for value in (instruction, given, output)):
        raise ValueError(
            f"{place} is not an Alpaca record: 'instruction', 'input' and 'output' are strings, and 'history' is a "
            "list of pairs. Correct or remove it."
        )
    pairs = [*history, (f"{instruction}\n\n{given}" if given != "" else str(instruction), str(output))]
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _fields(value: Any) -> dict[str, Any]:
    return {folded(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def _parsed(value: Any) -> Any:
    """Tables, and many data sets, hold lists and objects as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except (ValueError, RecursionError):
        return value
