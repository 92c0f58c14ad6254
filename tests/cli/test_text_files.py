import bz2
import gzip
import json
import lzma

import pyarrow.parquet
import pytest

from qtensor.cli import text_files
from qtensor.cli.documents import Chat
from qtensor.cli.text_files import read_documents

TEXTS = ['Café, "tea"; and cake', "two\nlines"]
FILES = {
    "a.jsonl": '{"text": "Café, \\"tea\\"; and cake"}\n\n{"id": 2, "Text": "two\\nlines"}\n{"text": null}\n',
    "no suffix": '{"text": "Café, \\"tea\\"; and cake"}\n{"text": "two\\nlines"}',
    "array.JSON": '[\n {"text": "Café, \\"tea\\"; and cake"},\n "two\\nlines"\n]',
    "a.csv": 'id,text\n1,"Café, ""tea""; and cake"\n\n,\n2,"two\nlines"',
    "titled.CSV": 'sep=;\nOur samples;\n\n TEXT ;id\n"Café, ""tea""; and cake";1\n"two\nlines";2\n',
    "a.tsv": 'id\tText\n1\tCafé, "tea"; and cake\n2\t"two\nlines"\n',
    "typed.csv": 'text\nCafé, "tea"; and cake\n"two\nlines"\n',
}


@pytest.mark.filterwarnings("ignore:.*read as utf-16-be")
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r"), ("utf-32", "\n")],
)
def test_file_gives_the_same_texts_however_it_was_saved(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert read_documents(tmp_path / name) == TEXTS


def test_plain_text_is_one_document_and_windows_1252_is_announced(tmp_path):
    (tmp_path / "a.txt").write_bytes("{A} café for two\r\n\r\n  and more\r\n".encode("cp1252"))
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert read_documents(tmp_path / "a.txt") == ["{A} café for two\n  and more"]


def test_chat_messages_and_other_columns(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"Messages": [{"Role": "User", "content": [{"type": "text", "text": "Hi"}]}]}\n{"body": "Hello"}'
    )
    assert read_documents(tmp_path / "a.jsonl", "Body") == [
        Chat([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], {}),
        "Hello",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n\n", "holds no text"),
        ("a.txt", "你好，世界".encode("gbk"), "is not utf-8 text"),  # noqa: RUF001
        ("a.txt", gzip.compress(str([*range(99)]).encode(), mtime=0), "is not .*text.*gzip"),
        ("a.txt.gz", gzip.compress(b"words " * 99, mtime=0)[:-12], "cannot be read or unpacked"),
        ("a.parquet", b"words", "cannot be read as Parquet"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": " "}]}\n{"messages": []}', "holds no text"),
        ("a.jsonl", b'{"messages": [{"role": "user", "body": "Hi"}]}', "has a message without"),
        ("a.jsonl", b'{"instruction": ["a"], "output": "b"}', "not an Alpaca record"),
        ("a.csv", b'id,text\n1,a\n2,"Hi" she said\n', "Line 3 of .* encloses only part of a cell"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "Line 3 of .* is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"prompt": "b"}', "Line 2 of .*its keys: prompt.*--text-column"),
        ("a.jsonl", b'{"messages": ["hi"]}', "Line 1 of .* has a message without"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.csv", b"question,answer\na,b", "no column 'text': it begins 'question,answer'"),
        ("a.csv", b"id,text\n1,a, b", "Line 2 of .* has 3 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "never closed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_is_refused_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_documents(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps([{"text": "ééé"}] * 99, indent=1)),
        ("a.jsonl", '{"text": "ééé"}\n' * 99),
        ("a.csv", "text\n" + '"ééé"\n' * 99),
    ],
    ids=["array", "lines", "table"],
)
@pytest.mark.parametrize("limit", range(100, 109))
def test_only_the_start_of_a_large_file_is_read(name, text, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_BYTES", limit)
    (tmp_path / name).write_text(text, "utf-8")
    documents = read_documents(tmp_path / name)
    assert set(documents) == {"ééé"} and len(documents) < 15


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("suffix", "module"), [(".GZ", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_file_gives_the_same_texts(name, suffix, module, tmp_path):
    (path := tmp_path / (name + suffix)).write_bytes(module.compress(FILES[name].encode()))
    assert read_documents(path) == TEXTS


def test_gzip_bomb_is_cut_at_the_limit(tmp_path):
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"word" * 2**18) * 10_000)  # 10 GiB
    assert [len(text) for text in read_documents(path)] == [text_files.MAX_BYTES + 1]


def test_only_so_many_records_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORDS", 3)
    (tmp_path / "a.jsonl").write_text('"a"\n' * 3 + "not JSON")
    assert read_documents(tmp_path / "a.jsonl") == ["a"] * 3


@pytest.mark.parametrize("text", ["BMI is a ratio", "\x1b[31mred\x1b[0m +AGE-", "# coding: latin-1\ncafé", "∑ ½ ░▒▓"])
def test_utf_8_is_not_taken_for_something_else(text, tmp_path):
    (tmp_path / "a.txt").write_text(text, "utf-8")
    assert read_documents(tmp_path / "a.txt") == [text]


def test_unquoted_tsv_keeps_its_rows_and_its_quotation_marks(tmp_path):
    texts = ['"It was late', 'and dark."', '"Hi" she said', 'a 5" nail']
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert read_documents(tmp_path / "a.tsv") == texts


def test_mostly_empty_records_are_announced(tmp_path):
    (tmp_path / "a.csv").write_text("text,body\nrare,a\n,b\n,c\n")
    with pytest.warns(UserWarning, match="2 of 3 records .* hold no text"):
        assert read_documents(tmp_path / "a.csv") == ["rare"]


def write_records(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        path.write_text(json.dumps(records, indent=1))
    return path


TURNS = [("system", "Be brief."), ("user", "Add.\n\n1 2"), ("assistant", "3")]


@pytest.mark.parametrize("name", ["a.json", "a.txt", "a.parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {
            "conversations": [{"from": "human", "value": TURNS[1][1]}, {"from": "gpt", "value": "3"}],
            "system": "Be brief.",
        },
        {"instruction": "Add.", "input": "1 2", "output": 3, "system": "Be brief."},
        {"messages": json.dumps([{"role": role, "content": text} for role, text in TURNS]), "text": None},
        {
            "prompt": [{"role": role, "content": text} for role, text in TURNS[:2]],
            "completion": [{"role": "assistant", "content": "3"}],
        },
    ],
    ids=["ShareGPT", "Alpaca", "JSON in a string", "TRL"],
)
def test_other_layouts_become_chats(name, record, tmp_path):
    expected = Chat([{"role": role, "content": text} for role, text in TURNS], {})
    assert read_documents(write_records(tmp_path / name, [record])) == [expected]


def test_a_prompt_and_its_completion_are_one_text(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion\nThe sky is," blue."\n,\n')
    assert read_documents(tmp_path / "a.csv") == ["The sky is blue."]
    assert read_documents(tmp_path / "a.csv", "prompt") == ["The sky is"]


@pytest.mark.parametrize("name", ["a.json", "a.parquet"])
def test_a_records_other_keys_reach_the_template(name, tmp_path):
    system, messages = [{"type": "text", "text": "Be brief."}], [{"role": "user", "content": "Hi"}]
    record = {"messages": messages, "system": system, "functions": [{"name": "add"}], "enable_thinking": False}
    options = {"tools": [{"type": "function", "function": {"name": "add"}}], "enable_thinking": False}
    expected = Chat([{"role": "system", "content": system}, *messages], options)
    assert read_documents(write_records(tmp_path / name, [record])) == [expected]


@pytest.mark.parametrize("text", ['id\ttext\tlabel\n1\t"One\ta\n2\tTwo"\n', 'text\n"One\nTwo"\n'])
def test_quotation_marks_that_may_have_merged_tab_separated_rows_are_announced(text, tmp_path):
    (tmp_path / "a.tsv").write_text(text)
    with pytest.warns(UserWarning, match="Line 2 .* joins the next lines"):
        read_documents(tmp_path / "a.tsv")


def test_a_binary_file_that_is_mostly_text_is_refused(tmp_path):
    table = pyarrow.table({"text": ["Some words of text. " * 200] * 20})
    with pyarrow.ipc.new_stream(str(tmp_path / "a.arrow"), table.schema) as stream:
        stream.write_table(table)
    with pytest.raises(ValueError, match="not utf-8 text"):
        read_documents(tmp_path / "a.arrow")


def test_zstandard_is_read_or_its_package_is_named(tmp_path):
    (path := tmp_path / "a.jsonl.zst").write_bytes(pyarrow.compress(b'{"text": "Hi"}', "zstd", asbytes=True))
    try:
        assert read_documents(path) == ["Hi"]
    except ImportError as error:
        assert "smart_open[zst]" in str(error)


def test_alpaca_table_is_read_unless_another_column_was_asked_for(tmp_path):
    (tmp_path / "a.csv").write_text("instruction,input,output\nGreet.,,Hi\n")
    [chat] = read_documents(tmp_path / "a.csv")
    assert [message["content"] for message in chat.messages] == ["Greet.", "Hi"]
    with pytest.raises(ValueError, match="no column 'body'"):
        read_documents(tmp_path / "a.csv", "body")


def test_parquet_is_cut_at_the_limit_and_names_its_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_BYTES", 1000)
    path = write_records(tmp_path / "a.parquet", [{"Body": "a" * 300, "image": bytes(5000)}] * 99)
    assert read_documents(path, "body") == ["a" * 300] * 3
    with pytest.raises(ValueError, match=r"Row 1 of .*its keys: body, image"):
        read_documents(path)


def test_parquet_does_not_add_keys_to_messages(tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}]
    assert read_documents(write_records(tmp_path / "a.parquet", [{"messages": messages}])) == [Chat(messages, {})]
