import bz2
import gzip
import io
import json
import lzma
import tarfile
from pathlib import Path

import pyarrow.parquet
import pytest

from qtensor.cli import limits, records, text_files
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


def read(*arguments):
    return list(read_documents(*arguments))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r"), ("utf-32", "\n")],
)
def test_file_gives_the_same_texts_however_it_was_saved(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert read(tmp_path / name) == TEXTS


def test_plain_text_is_one_document(tmp_path):
    (tmp_path / "a.txt").write_bytes("{A} café for two\r\n\r\n  and more\r\n".encode("cp1252"))
    assert read(tmp_path / "a.txt") == ["{A} café for two\n  and more"]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Some words of plain English. " * 20_000 + "A crème brûlée costs £5."),
        ("cp1250", "Człowiek, który często się śmiał, mieszkał w Łodzi."),
        ("cp1251", "Человек, который часто смеялся, жил в Москве."),
        ("gbk", "你好，世界"),  # noqa: RUF001
    ],
    ids=lambda value: value[:6],
)
def test_older_encodings_are_read(encoding, text, tmp_path):
    (tmp_path / "a.txt").write_text(text, encoding)
    assert read(tmp_path / "a.txt") == [text]


@pytest.mark.parametrize(("name", "text"), [("a.txt", "a\n"), ("a.jsonl", '"a"\n'), ("a.csv", "text\na\n")])
def test_marks_of_joined_files_are_not_text(name, text, tmp_path):
    (tmp_path / name).write_bytes(2 * text.encode("utf-8-sig") + b"\x1a")
    assert "\n".join(read(tmp_path / name)) == "a\na"


def test_archive_of_text_is_not_taken_for_text(tmp_path):
    (tmp_path / "a.txt").write_text("Some words of text. " * 9999)
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "a.txt")
    with pytest.raises(ValueError, match="may be an archive"):
        read(tmp_path / "a.tar.gz")


def test_chat_messages_and_other_columns(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"Messages": [{"Role": "User", "content": [{"type": "text", "text": "Hi"}]}]}\n{"body": "Hello"}'
    )
    assert read(tmp_path / "a.jsonl", "Body") == [
        Chat([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], {}),
        "Hello",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n\n", "holds no text"),
        ("a.txt", "café".encode("utf-16") + b"a", "not all UTF-16 text"),
        ("a.json", b'[{"text": "a"}, ', "is not JSON"),
        ("a.jsonl", b'{"input_ids": ["1", "2"]}', "not whole numbers from 0 up"),
        ("a.jsonl", b'{"input_ids": [1, -100]}', "not whole numbers from 0 up"),
        ("a.txt", gzip.compress(str([*range(99)]).encode(), mtime=0), "is not all utf-8 text.*true suffix"),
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
        ("a.csv", b"question,answer\na,b", "no column 'text' .*'question', 'answer'"),
        ("a.csv", b"Details,,Values\nid,text,score\n1,a,2", "remove any titles above the header"),
        ("a.csv", b"id,text\n1,a, b", "Line 2 of .* has 3 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "never closed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_is_refused_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("suffix", "module"), [(".GZ", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_file_gives_the_same_texts(name, suffix, module, tmp_path):
    (path := tmp_path / (name + suffix)).write_bytes(module.compress(FILES[name].encode()))
    assert read(path) == TEXTS


@pytest.mark.parametrize(
    "text", ["BMI is a ratio", "a\0b +AGE- c", "\x1b[31mred\x1b(B\x1b[0m +AGE-", "# coding: latin-1\ncafé", "∑ ½ ░▒▓"]
)
def test_utf_8_is_not_taken_for_something_else(text, tmp_path):
    (tmp_path / "a.txt").write_text(text, "utf-8")
    assert read(tmp_path / "a.txt") == [text]


def test_unquoted_tsv_keeps_its_rows_and_its_quotation_marks(tmp_path):
    texts = ['"It was late', 'and dark."', '"Hi" she said', 'a 5" nail']
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert read(tmp_path / "a.tsv") == texts


@pytest.mark.parametrize("text", ['id\ttext\tlabel\n1\t"One\ta\n2\tTwo"\n', 'text\n"One\nTwo"\n'])
def test_quotation_marks_that_may_have_merged_tab_separated_rows_are_announced(text, tmp_path):
    (tmp_path / "a.tsv").write_text(text)
    with pytest.warns(UserWarning, match="Line 2 .* joins the next lines"):
        read(tmp_path / "a.tsv")


def test_spaces_after_a_quotation_mark_within_a_cell_are_kept(tmp_path):
    (tmp_path / "a.csv").write_text('id,text\n"1" ,"""Oui"" , dit-il"\n')
    assert read(tmp_path / "a.csv") == ['"Oui" , dit-il']


def test_mostly_empty_records_are_announced(tmp_path):
    (tmp_path / "a.csv").write_text("text,body\nrare,a\n,b\n,c\n")
    with pytest.warns(UserWarning, match="2 of 3 records .* hold no text"):
        assert read(tmp_path / "a.csv") == ["rare"]


def write_records(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(json.dumps(rows, indent=1))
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
    assert read(write_records(tmp_path / name, [record])) == [expected]


def test_a_prompt_and_its_completion_are_one_text(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion\nThe sky is," blue."\n,\n')
    assert read(tmp_path / "a.csv") == ["The sky is blue."]
    assert read(tmp_path / "a.csv", "prompt") == ["The sky is"]


@pytest.mark.parametrize("name", ["a.json", "a.parquet"])
def test_a_records_other_keys_reach_the_template(name, tmp_path):
    system, messages = [{"type": "text", "text": "Be brief."}], [{"role": "user", "content": "Hi"}]
    record = {"messages": messages, "system": system, "functions": [{"name": "add"}], "enable_thinking": False}
    options = {"tools": [{"type": "function", "function": {"name": "add"}}], "enable_thinking": False}
    expected = Chat([{"role": "system", "content": system}, *messages], options)
    assert read(write_records(tmp_path / name, [record])) == [expected]


def test_zstandard_is_read_or_its_package_is_named(tmp_path):
    (path := tmp_path / "a.jsonl.zst").write_bytes(pyarrow.compress(b'{"text": "Hi"}', "zstd", asbytes=True))
    try:
        assert read(path) == ["Hi"]
    except ImportError as error:
        assert "smart_open[zst]" in str(error)


def test_alpaca_table_is_read_unless_another_column_was_asked_for(tmp_path):
    (tmp_path / "a.csv").write_text("instruction,input,output\nGreet.,,Hi\n")
    [chat] = read(tmp_path / "a.csv")
    assert [message["content"] for message in chat.messages] == ["Greet.", "Hi"]
    with pytest.raises(ValueError, match="no column 'body'"):
        read(tmp_path / "a.csv", "body")


def test_parquet_does_not_add_keys_to_messages(tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}]
    assert read(write_records(tmp_path / "a.parquet", [{"messages": messages}])) == [Chat(messages, {})]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps([{"text": f"é{number}", "x": -1.5e3} for number in range(99)], indent=1)),
        ("a.jsonl", "".join(f'{{"text": "\\u00e9{number}", "x": false}}\n[ ]\n' for number in range(99))),
        ("a.json", json.dumps([[f"é{number}"] for number in range(99)])),
    ],
    ids=["array", "lines", "lists"],
)
@pytest.mark.parametrize("chunk", [1, 7, 100])
def test_json_is_read_whole_wherever_its_chunks_end(name, text, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_CHARS", chunk)
    (tmp_path / name).write_text(text, "utf-8")
    assert read(tmp_path / name) == [f"é{number}" for number in range(99)]


def test_utf_8_after_a_long_start_in_ascii_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_DETECTED_BYTES", 100)
    (tmp_path / "a.txt").write_text("tea " * 99 + "café", "utf-8")
    assert read(tmp_path / "a.txt")[0].endswith("café")


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("a.jsonl", '{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}\n{"input_ids": [7]}', "text"),
        ("a.json", '{"input_ids": [[0, 5, 6], [0, 0, 7]], "attention_mask": [[0, 1, 1], [0, 0, 1]]}', "text"),
        ("a.jsonl", '{"tokens": [5, 6]}\n{"tokens": [7]}', "tokens"),
        ("a.jsonl", "[5, 6]\n[7]", "text"),
        ("a.json", "[[5, 6], [], [7]]", "text"),
        ("a.csv", 'label,input_ids\n1,"[5, 6]"\n2,[7]', "text"),
    ],
)
def test_token_ids_are_read_without_their_padding(name, text, column, tmp_path):
    (tmp_path / name).write_text(text)
    assert read(tmp_path / name, column) == [[5, 6], [7]]


@pytest.mark.parametrize(
    "text", ['[["a", "b"], ["c"]]', '["a", "b"]\n["c"]', '{"text": ["a", "b", "c"]}', '[[{"text": "a"}, "b"], "c"]']
)
def test_lists_of_prompts_are_read_at_any_depth(text, tmp_path):
    (tmp_path / "a.json").write_text(text)
    assert read(tmp_path / "a.json") == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("question,kind\nWhy?,text\nHow?,image\n", "'question', 'kind'"),
        ("question,kind\n\nWhy?,text\n\nHow?,image\n", "'question', 'kind'"),
        (";kind\n0;Text\n1;image\n", "'', 'kind'"),
        ("kind\ntext\nimage\n", "'kind'"),
        ('id,body\n1,"a\ntext\nb"\n2,c\n', "'id', 'body'"),
        ("id,tags\n1,image|text\n2,a|b\n", "'id', 'tags'"),
        ("id;body\n1;Sound, text, and more\n2;a, b\n", "'id', 'body'"),
        ("a,b\ninstruction,output\nc,d\n", "'a', 'b'"),
    ],
)
def test_row_that_says_text_is_not_taken_for_the_header(text, columns, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=f"no column 'text' \\(its columns: {columns}\\)"):
        read(tmp_path / "a.csv")


def test_records_hold_only_the_columns_that_are_read():
    table = io.StringIO("text," + ",".join(f"c{number}" for number in range(20_000)) + "\na\n")
    assert [record.value for record in records.table_records(Path("a.csv"), table, "text")] == [{"text": "a"}]


def test_folder_gives_all_its_files_but_hidden_ones(tmp_path):
    (tmp_path / "more").mkdir()
    for name, text in {"a.txt": "a", "b.csv": "text\nb", "more/c.jsonl": '"c"', ".d.txt": "d"}.items():
        (tmp_path / name).write_text(text)
    assert read(tmp_path) == ["a", "b", "c"]


def test_parquet_names_its_columns(tmp_path):
    path = write_records(tmp_path / "a.parquet", [{"Body": "a", "image": bytes(5000)}] * 99)
    assert read(path, "body") == ["a"] * 99
    with pytest.raises(ValueError, match="its columns: 'Body', 'image'"):
        read(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "."])
def test_data_past_the_limit_is_refused_before_any_record(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 5000)
    rows = [{"text": f"Text number {number}"} for number in range(500)]
    write_records(tmp_path / "a.parquet", rows)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(write_records(tmp_path / "a.jsonl", rows).read_bytes()))
    with pytest.raises(ValueError, match=r"over the limit .* random sample"):
        next(read_documents(tmp_path / name))


def test_small_file_that_unpacks_to_a_huge_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_ALWAYS_UNPACKED_BYTES", 2**22)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"word" * 2**18) * 10)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 2**20] * 16}), tmp_path / "a.parquet", compression="zstd")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="250 times its size"):
            read(path)


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet"])
def test_record_past_the_limit_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr(records, "_CHUNK_CHARS", 100)
    path = write_records(tmp_path / name, [{"text": "a" * 5000}])
    with pytest.raises(ValueError, match=r"over the limit .* for a record"):
        read(path)
