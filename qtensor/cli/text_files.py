"""Calibration text, from plain text, JSON Lines and CSV files as people save them."""

import codecs
import csv
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Document = str | list[dict[str, str]]  # text, or a chat's messages

MAX_BYTES = 32 * 2**20  # only this much of a file is read, which is far more than calibration needs

_BYTE_ORDER_MARKS = {  # UTF-32's begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL_CODES = re.compile("[\0-\x08\x0e-\x19]")
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20  # how many may stand above a table's header
_END = "\ufeff"  # is in no text that has been read, so in a cell it shows that a quotation ran on to the end
_SPACE = re.compile(r"\s*")


def read_documents(path: Path, column: str = "text") -> list[Document]:
    """Read a file's non-empty documents. `column` names a table's column or a record's key, in any letter case."""
    text, is_whole = _read(path)
    suffix, column = path.suffix.lower(), _folded(column)
    if suffix in (".csv", ".tsv"):
        documents: Iterator[Document] = _table(path, text, column, is_whole)
    elif suffix in (".jsonl", ".ndjson", ".json") or _is_json_object(text.lstrip().partition("\n")[0]):
        documents = (_document(record, column, place) for place, record in _records(path, text, is_whole))
    else:
        documents = iter(["\n".join(line for line in text.split("\n") if line.strip())])
    kept = [document for document in documents if (document.strip() if isinstance(document, str) else document)]
    if not kept:
        raise ValueError(f"{path} holds no text. Give a file with text like what the model will see.")
    return kept


def _read(path: Path) -> tuple[str, bool]:
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"{path} is not a file. Give a text, JSON Lines or CSV file to calibrate on.")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    is_whole = len(content) <= MAX_BYTES
    text = _decode(path, content, is_whole).replace("\r\n", "\n").replace("\r", "\n")
    if len(_CONTROL_CODES.findall(text[:4096])) > 2 + len(text[:4096]) / 100:
        raise ValueError(f"{path} is not a text file. Unpack it, or save it as text, JSON Lines or CSV.")
    return text.replace("\ufeff", "").rstrip("\x1a\0"), is_whole  # joined files have marks in the middle


def _decode(path: Path, content: bytes, is_whole: bool) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), None)
    even, odd = (content[start:4096:2].count(0) for start in (0, 1))
    if encoding is None and abs(even - odd) > len(content[:4096]) / 8:  # the high bytes of Latin letters
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    try:
        return codecs.getincrementaldecoder(encoding or "utf-8")().decode(content, final=is_whole)
    except UnicodeDecodeError as error:
        # Western text has an accent here and there. Other legacy encodings cannot be told apart.
        valid = content.decode("utf-8", "ignore")
        if encoding is None and valid.isascii() and len(valid) > 0.85 * len(content):
            warnings.warn(f"{path} is not UTF-8, so it is read as Windows-1252.", stacklevel=2)
            return content.decode("cp1252", "replace")
        raise ValueError(
            f"{path} is not {encoding or 'utf-8'} text at byte {error.start}. Save it as UTF-8 text, JSON Lines or CSV."
        ) from None


def _folded(name: str) -> str:
    return name.strip().casefold()


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _records(path: Path, text: str, is_whole: bool) -> Iterator[tuple[str, Any]]:
    """Yield consecutive JSON values, on one line each or not. An array yields its items."""
    decoder, position, line = json.JSONDecoder(strict=False), 0, 1
    while (start := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except RecursionError:
            raise ValueError(f"Line {line} of {path} is nested too deeply. Give records with a text each.") from None
        except ValueError as error:
            if not is_whole and not position:
                raise ValueError(f"{path} has no whole record in {MAX_BYTES >> 20} MiB. Use JSON Lines.") from None
            if not is_whole and "\n" not in text[start:]:
                return
            raise ValueError(f"Line {line} of {path} is not JSON ({error}). Correct or remove it.") from None
        is_chat = isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]
        for record in [{"messages": value}] if is_chat else value if isinstance(value, list) else [value]:
            yield f"Line {line} of {path}", record
        line += text.count("\n", start, position)


def _document(record: Any, column: str, place: str) -> Document:
    if record is None or isinstance(record, str):
        return record or ""
    fields = _fields(record)
    if isinstance(text := fields.get(column), str) and (text or "messages" not in fields):
        return text
    if isinstance(messages := fields.get(column) or fields.get("messages"), list):
        return [_message(message, place) for message in messages]
    if column in fields and text is None:
        return ""
    raise ValueError(
        f"{place} has neither a string {column!r} nor a list 'messages' (its keys: {', '.join(list(fields)[:8])}). "
        "Name the key with --text-column."
    )


def _message(message: Any, place: str) -> dict[str, str]:
    fields = _fields(message)
    role, content = fields.get("role"), fields.get("content") or ""
    if isinstance(content, list):  # parts, of which some are text
        content = "".join(str(_fields(part).get("text", "")) for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError(f"{place} has a message without a 'role' and a text 'content'. Correct or remove it.")
    return {"role": _folded(role), "content": content}


def _fields(record: Any) -> dict[str, Any]:
    return {_folded(key): value for key, value in record.items()} if isinstance(record, dict) else {}


def _table(path: Path, text: str, column: str, is_whole: bool) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    delimiter, header, skipped = _find_header(path, text, column)
    index, lines = header.index(column), itertools.islice(io.StringIO(text), skipped, None)
    rows = csv.reader(itertools.chain(lines, [_END]), delimiter=delimiter, skipinitialspace=len(header) > 1)
    for row in rows:
        if any(_END in cell for cell in row):
            if row != [_END] and is_whole:
                raise ValueError(f"{path} has a quotation mark that is never closed. Save it again as CSV.")
            return
        if len(header) == 1:  # typed by hand, with commas unquoted
            yield delimiter.join(row)
        elif any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(
                f"Line {skipped + rows.line_num} of {path} has {len(row)} cells under {len(header)} headings. "
                f"Put text that holds {delimiter!r} in quotation marks."
            )
        elif index < len(row) and list(map(_folded, row)) != header:
            yield row[index]


def _find_header(path: Path, text: str, column: str) -> tuple[str, list[str], int]:
    """Return the delimiter, the headings, and the number of lines before the rows."""
    lines = list(itertools.islice(io.StringIO(text), _TITLE_ROWS))
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            header = list(map(_folded, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            if column in header:
                return delimiter, header, number
    first = next((line.strip() for line in lines if line.strip()), "")
    raise ValueError(f"{path} has no column {column!r}: it begins {first[:80]!r}. Name one with --text-column.")
