"""A chat as the text that the model would see."""

import inspect
import warnings
from pathlib import Path
from typing import Any

from .documents import Chat, text_parts, with_parsed_arguments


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
