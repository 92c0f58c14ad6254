"""What a record of a calibration file holds: a text, or a chat in the OpenAI, ShareGPT, Alpaca or TRL layout."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

_DEFAULT_COLUMN = "text"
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


Document = str | Chat


def folded(name: str) -> str:
    return name.strip().casefold()


def columns_read(column: str) -> set[str]:
    others = ("input", "system", "history", "functions", "chat_template_kwargs")
    return {folded(column), *_CHAT_KEYS, *_ALPACA_KEYS, *_COMPLETION_KEYS, *_TEMPLATE_KEYS, *others}


def has_document(keys: Collection[str], column: str) -> bool:
    """Whether records with these keys can be read. A column that the user named must be there."""
    has_layout = any(key in keys for key in _CHAT_KEYS) or any(
        {*keys} >= {*pair} for pair in (_ALPACA_KEYS, _COMPLETION_KEYS)
    )
    return folded(column) in keys or (has_layout and folded(column) == _DEFAULT_COLUMN)


def is_message(value: Any) -> bool:
    keys = _fields(value).keys()
    return keys >= {"from", "value"} or ("role" in keys and _DEFAULT_COLUMN not in keys)


def text_parts(content: str | list | None) -> list[str]:
    """Return the texts in a message's content."""
    parts = content if isinstance(content, list) else [content]
    texts = (part if isinstance(part, str) else _fields(part).get("text") for part in parts)
    return [text for text in texts if isinstance(text, str)]


def to_document(record: Record, column: str) -> Document | None:
    """Return the record's text or chat, or None if that is empty."""
    place, value = record
    if value is None or isinstance(value, str):
        return value if value and value.strip() else None
    fields, column = {"messages": value} if isinstance(value, list) else _fields(value), folded(column)
    text = _parsed(fields.get(column)) if column in _CHAT_KEYS else fields.get(column)
    if isinstance(text, str) and text.strip():
        return text
    turns = (text, *(_parsed(fields.get(key)) for key in _CHAT_KEYS))
    for messages in turns:
        if messages and isinstance(messages, list):
            return _chat(messages, fields, place)
    if column == _DEFAULT_COLUMN and not text and all(key in fields for key in _ALPACA_KEYS):
        return _chat(_alpaca_messages(fields, place), fields, place)
    if column == _DEFAULT_COLUMN and not text and all(key in fields for key in _COMPLETION_KEYS):
        prompt, completion = (fields[key] for key in _COMPLETION_KEYS)
        if isinstance(prompt, list) and isinstance(completion, list):
            return _chat(prompt + completion, fields, place)
        if isinstance(prompt, str | None) and isinstance(completion, str | None):
            return to_document(Record(place, (prompt or "") + (completion or "")), column)
    if [] in turns or (column in fields and (text is None or isinstance(text, str))):
        return None
    if any(key in fields and not fields[key] for key in _CHAT_KEYS):
        return None
    raise ValueError(
        f"{place} has no string {column!r}, no list 'messages' or 'conversations', and no 'instruction' with an "
        f"'output' (its keys: {', '.join(list(fields)[:8])}). Name the key with --text-column."
    )


def _chat(turns: list, fields: dict[str, Any], place: str) -> Chat | None:
    messages = [_message(turn, place) for turn in turns]
    if not any(
        "".join(text_parts(each.get("content"))).strip() or any(map(each.get, _SPOKEN_KEYS)) for each in messages
    ):
        return None
    system = fields.get("system")
    if system and isinstance(system, str | list) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    options = _fields(_parsed(fields.get("chat_template_kwargs")))
    functions = _parsed(fields.get("functions"))  # OpenAI's older name for tools
    if functions and isinstance(functions, list):
        options["tools"] = [{"type": "function", "function": function} for function in functions]
    given = {key: _parsed(fields.get(key)) for key in _TEMPLATE_KEYS}
    return Chat(messages, options | {key: value for key, value in given.items() if value or value is False})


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
