"""Opening calibration data: where it is, its compression, its encoding, and the kind of records that it holds.

The libraries are those of the extra 'hf', and are imported only when they are needed.
"""

import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .data_sets import SAVED_MARKERS, dataset_records, parquet_records
from .documents import Document, Record, documents_in, size_of
from .limits import MAX_BYTES, check_size
from .records import SAVE_AS_TEXT, json_records, table_records, text_records

_JSON, _TABLES, _PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".pq")
_JSON_START = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(:[\w.-]*){0,2}")
_DETECTED_BYTES = 32 * 2**20


def read_documents(source: Path, column: str = "text") -> Iterator[Document]:
    """Yield all non-empty documents. `column` names a table's column or a record's key, in any letter case."""
    packed = source.stat().st_size if source.is_file() else MAX_BYTES
    records = filled = size = 0
    try:
        for record in _records(source, column):
            documents = list(documents_in(record, column))
            records += 1
            filled += bool(documents)
            size += sum(map(size_of, documents))
            check_size(source, size, packed)  # for what cannot tell its size beforehand
            yield from documents
    except ModuleNotFoundError as error:
        raise ImportError(f"Reading {source} needs {error.name}. Install it, or qtensor's extra 'hf'.") from error
    if not filled:
        raise ValueError(f"{source} holds no text. Give a file with text like what the model will see.")
    if filled < records / 2:
        message = f"{records - filled:,} of {records:,} records in {source} hold no text."
        warnings.warn(f"{message} If it is under another key, name that with --text-column.", stacklevel=2)


def _records(source: Path, column: str) -> Iterator[Record]:
    from smart_open.compression import get_supported_extensions

    name = Path(source.name.lower())
    is_packed = name.suffix in get_supported_extensions()
    suffix = Path(name.stem).suffix if is_packed else name.suffix
    is_named_as_file = is_packed or suffix in (*_JSON, *_TABLES, *_PARQUET, ".txt", ".arrow")
    if not source.exists() and (is_named_as_file or not _HUB_NAME.fullmatch(source.as_posix())):
        raise FileNotFoundError(f"{source} is not a file or a folder. Give text, JSON, CSV, Parquet or a data set.")
    if not source.exists() or suffix == ".arrow" or any((source / marker).exists() for marker in SAVED_MARKERS):
        yield from dataset_records(source, column)
    elif source.is_dir():
        yield from _folder_records(source, column)
    elif suffix in _PARQUET:
        yield from parquet_records(source, column)
    else:
        check_size(source, source.stat().st_size)
        if is_packed:
            _check_unpacked_size(source)
        with source.open("rb") as file:
            yield from _decoded_records(source, io.BufferedReader(_unpacked(file), _DETECTED_BYTES + 1), suffix, column)


def _folder_records(folder: Path, column: str) -> Iterator[Record]:
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and not _is_hidden(path, folder)]
    check_size(folder, sum(path.stat().st_size for path in paths))
    if folder / "README.md" in paths:  # a data set's card, which says what the other files are
        yield from dataset_records(folder, column)
    else:
        for path in paths:
            yield from _records(path, column)


def _is_hidden(path: Path, folder: Path) -> bool:
    return any(part.startswith(".") for part in path.relative_to(folder).parts)


def _unpacked(file: io.BufferedReader) -> Any:
    from smart_open.compression import compression_wrapper

    return compression_wrapper(file, "rb", filename=file.name.lower())


def _check_unpacked_size(path: Path) -> None:
    """Unpack the file once without parsing it, which is many times quicker."""
    with path.open("rb") as packed, _unpacked(packed) as file:
        while True:
            try:
                if not file.read(2**20):
                    return
            except Exception as error:  # each codec has errors of its own
                raise ValueError(
                    f"{path} cannot be read or unpacked ({error}). Check its suffix, or fetch it again."
                ) from None
            check_size(path, file.tell(), packed.tell())


def _decoded_records(path: Path, file: io.BufferedReader, suffix: str, column: str) -> Iterator[Record]:
    import chardet

    start = file.peek()
    guess = chardet.detect(start, max_bytes=_DETECTED_BYTES, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    text = io.TextIOWrapper(file, "utf-8" if guess in (None, "ascii") else guess)  # chardet saw only the start
    try:
        if suffix in _TABLES:
            yield from table_records(path, text, column)
        elif suffix in _JSON or _JSON_START.match(start[:4096].decode(text.encoding, "ignore")):
            yield from json_records(path, text)
        else:
            yield from text_records(path, text)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not all {text.encoding} text ({error.reason}). {SAVE_AS_TEXT}") from None
