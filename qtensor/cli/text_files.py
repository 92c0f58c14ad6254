"""Opening a calibration file: its compression, its encoding, and the kind of records that it holds.

The libraries are those of the extra 'hf', and are imported only when they are needed.
"""

import codecs
import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from .documents import Document, Record, columns_read, to_document
from .records import is_json, json_records, parquet_records, table_records

# Only this much of a file is read, after decompression. It is far more than calibration needs.
MAX_BYTES = 32 * 2**20
MAX_RECORDS = 500_000

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_WESTERN = "cp1252"
_REFUSED = ("gb18030", "big5", "cp932", "euc-jp", "cp949", "cp1251")  # candidates, so as not to pass for Western text
_TEXT_CONTROLS = bytes.maketrans(b"\x1a\x1b", b"  ")  # DOS's end mark and terminal colours, which chardet calls binary


def read_documents(path: Path, column: str = "text") -> list[Document]:
    """Read a file's non-empty documents. `column` names a table's column or a record's key, in any letter case."""
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"{path} is not a file. Give a text, JSON, CSV or Parquet file to calibrate on.")
    try:
        records = itertools.islice(_records(path, column), MAX_RECORDS)
        documents = [to_document(record, column) for record in records]
    except ModuleNotFoundError as error:
        raise ImportError(f"Reading {path} needs {error.name}. Install it, or qtensor's extra 'hf'.") from error
    kept = [document for document in documents if document is not None]
    if not kept:
        raise ValueError(f"{path} holds no text. Give a file with text like what the model will see.")
    if len(kept) < len(documents) / 2:
        message = f"{len(documents) - len(kept):,} of {len(documents):,} records in {path} hold no text."
        warnings.warn(f"{message} If it is under another key, name that with --text-column.", stacklevel=2)
    return kept


def _records(path: Path, column: str) -> Iterator[Record]:
    from smart_open.compression import get_supported_extensions

    name = Path(path.name.lower())
    suffix = (name.with_suffix("") if name.suffix in get_supported_extensions() else name).suffix
    if suffix in (".parquet", ".pq"):
        return parquet_records(path, columns_read(column), MAX_BYTES)
    content = _decompress(path)
    is_whole = len(content) <= MAX_BYTES
    text = _decode(path, content, is_whole).replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\ufeff", "").rstrip("\x1a\0")  # joined files have byte order marks in the middle
    if suffix in (".csv", ".tsv"):
        return table_records(path, text, column, is_whole, MAX_RECORDS)
    if suffix in (".jsonl", ".ndjson", ".json") or is_json(text):
        return json_records(path, text, is_whole)
    return iter([Record(str(path), "\n".join(filter(str.strip, re.findall(".+", text))))])


def _decompress(path: Path) -> bytes:
    from smart_open.compression import compression_wrapper

    with path.open("rb") as file:
        try:
            return compression_wrapper(file, "rb", filename=path.name.lower()).read(MAX_BYTES + 1)
        except ModuleNotFoundError as error:
            raise ImportError(f"{path} cannot be unpacked ({error}). Install smart_open[{path.suffix[1:]}].") from error
        except Exception as error:  # each codec has errors of its own
            raise ValueError(
                f"{path} cannot be read or unpacked ({error}). Check its suffix, or fetch it again."
            ) from None


def _decode(path: Path, content: bytes, is_whole: bool) -> str:
    import chardet

    guess = chardet.detect(
        (content[:8].lower() + content[8:]).translate(_TEXT_CONTROLS),  # or "BMI" would be a bitmap's signature
        max_bytes=MAX_BYTES + 1,
        compat_names=False,
        include_encodings=(*_UNICODE, _WESTERN, *_REFUSED),
    )
    encoding, advice = guess["encoding"], "Save it as UTF-8 text, JSON Lines or CSV, or give it its true suffix."
    if encoding not in (*_UNICODE, _WESTERN):
        raise ValueError(f"{path} is not utf-8 text: it is damaged, or {encoding or guess['mime_type']}. {advice}")
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(content, final=is_whole)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not {encoding} text at byte {error.start}. {advice}") from None
    if encoding == _WESTERN or encoding.endswith(("-le", "-be")):  # with no byte order mark, these are guesses
        if "\0" in text.rstrip("\0"):
            raise ValueError(f"{path} is not utf-8 text: it holds binary data. {advice}")
        name = "Windows-1252" if encoding == _WESTERN else encoding
        warnings.warn(f"{path} is not UTF-8, so it is read as {name}. Check the first sample.", stacklevel=2)
    return text
