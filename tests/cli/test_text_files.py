import gzip

import pytest

from qtensor.cli import text_files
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
    assert read_documents(tmp_path / "a.jsonl", "Body") == [[{"role": "user", "content": "Hi"}], "Hello"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n\n", "holds no text"),
        ("a.txt", "你好，世界".encode("gbk"), "is not utf-8 text"),  # noqa: RUF001
        ("a.txt.gz", gzip.compress(b"words " * 99, mtime=0), "is not .*text"),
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
    ("name", "text"), [("a.jsonl", '{"text": "ééé"}\n' * 99), ("a.csv", "text\n" + '"ééé"\n' * 99)]
)
@pytest.mark.parametrize("limit", range(100, 109))
def test_only_the_start_of_a_large_file_is_read(name, text, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_BYTES", limit)
    (tmp_path / name).write_text(text, "utf-8")
    documents = read_documents(tmp_path / name)
    assert set(documents) == {"ééé"} and len(documents) < 15
