import json
from types import SimpleNamespace

import pytest
import torch

from qtensor.cli.documents import Chat
from qtensor.cli.samples import Samples, make_samples, preview, render
from qtensor.cli.text_files import read_documents

TEMPLATE = """<s>{% for tool in tools %} w10 {{ tool.function.name }}{% endfor %}{% if enable_thinking %} w11{% endif %}
{% for turn in messages %} w12 {{ turn.reasoning_content }} {{ turn.tool_call_id }}
{% if turn.content is string %} {{ turn.content }} {% elif not turn.content %} w13
{% else %}{% for part in turn.content %} w14 {{ part.text }}{% endfor %}{% endif %}
{% for call in turn.tool_calls %} w15 {{ call.function.name }} {{ call.function.arguments.City }}{% endfor %}
{% endfor %}"""
CALL = {"type": "function", "function": {"name": "w20", "arguments": {"City": "w24"}}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "w21"}, {"type": "text", "text": " w22"}]},
    {"role": "assistant", "content": None, "reasoning_content": "w23", "tool_calls": [CALL]},
    {"role": "tool", "content": "w26", "tool_call_id": "w25"},
]
TOOLS = [{"type": "function", "function": {"name": "w20"}}]


def test_whole_record_gives_the_tokens_of_the_template(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", TEMPLATE)
    expected = tokenizer.apply_chat_template(MESSAGES, tools=TOOLS, enable_thinking=True)["input_ids"]
    assert set(expected) == {1, *range(10, 16), *range(20, 27)}
    variables = {"enable_thinking": True, "chat_template": "w99"}
    record = {"messages": MESSAGES, "tools": TOOLS, "chat_template_kwargs": variables}
    (path := tmp_path / "a.jsonl").write_text((json.dumps(record) + "\n") * 9)
    assert make_samples([*read_documents(path)], tokenizer, 1, len(expected), path).calibration[0].tolist() == [
        expected
    ]


@pytest.mark.parametrize("content", ["turn.content", "turn.content + ''", "turn.content if turn.content is string"])
def test_template_that_takes_only_strings_gets_strings(content, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", "{% for turn in messages %}[{{ " + content + " }}]{% endfor %}")
    assert render(Chat(MESSAGES, {}), tokenizer, "chats") == "[w21 w22][][w26]"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("{{ each }}", '{"City": "w24"}'), ("{% for pair in each|items %}{{ pair|join('=') }}{% endfor %}", "City=w24")],
)
def test_arguments_in_a_string_are_parsed_for_a_template_that_needs_that(arguments, expected, tokenizer, monkeypatch):
    template = "{% set each = messages[0].tool_calls[0].function.arguments %}" + arguments
    monkeypatch.setattr(tokenizer, "chat_template", template)
    call = {"function": {"name": "w20", "arguments": '{"City": "w24"}'}}
    assert render(Chat([{"role": "assistant", "tool_calls": [call]}], {}), tokenizer, "chats") == expected


def test_template_that_drops_all_the_text_is_refused(tokenizer, monkeypatch):
    template = "<s>{% for turn in messages if turn.role == 'user' %}{{ turn.content }}{% endfor %}"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    with pytest.raises(ValueError, match=r"leaves out all the text .* roles are customer"):
        render(Chat([{"role": "customer", "content": "w5"}], {}), tokenizer, "chats")


def test_tools_without_a_template_are_announced(tokenizer):
    with pytest.warns(UserWarning, match="no chat template"):
        assert render(Chat(MESSAGES, {"tools": TOOLS}), tokenizer, "chats").split() == ["w21", "w22", "w26"]


def test_preview_is_short_and_cannot_control_the_terminal():
    tokenizer = SimpleNamespace(decode=lambda ids: "é\x1b[2J\n\x9b\u202e" + "a" * 999)
    shown = preview(Samples([torch.ones(1, 8)], []), tokenizer)
    assert shown.startswith(r"'é\x1b[2J\n\x9b\u202ea") and shown.isprintable() and len(shown) < 400
