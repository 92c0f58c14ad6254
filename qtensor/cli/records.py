"""The records of JSON, CSV and Parquet files. A text that is not `is_whole` was cut, and may end inside a record."""

import csv
import io
import itertools
import json
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .documents import Record, folded, has_document, is_message

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20  # how many may stand above a table's header
_MAX_HEADER_CHARS = 100_000
_QUOTED_CELL = re.compile(r' *"((?:[^"]|"")*+)" *')
_JSON_START = re.compile(r'\s*(\[\s*\{\s*"|\{ *\n\s*")')  # of an array of objects, or of an indented object
_BETWEEN_VALUES, _BETWEEN_ITEMS = re.compile(r"\s*"), re.compile(r"[\s,]*")
_LONGEST_JSON_TOKEN = len("-Infinity")
_PARQUET_BATCH_ROWS = 16


def is_json(text: str) -> bool:
    try:
        return bool(_JSON_START.match(text)) or isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def json_records(path: Path, text: str, is_whole: bool) -> Iterator[Record]:
    """Yield consecutive JSON values, on one line each or not. An array that is not a chat yields its items."""
    decoder = json.JSONDecoder(strict=False)
    gap = _BETWEEN_VALUES
    position, line = 0, 1
    has_record = False
    while (start := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        place = f"Line {line} of {path}"
        try:
            value, position = decoder.raw_decode(text, start)
        except RecursionError:
            raise ValueError(f"{place} is nested too deeply. Give records with a text each.") from None
        except json.JSONDecodeError as error:
            is_at_end = error.msg.startswith("Unterminated") or error.pos >= len(text) - _LONGEST_JSON_TOKEN
            if is_whole or not is_at_end:
                raise ValueError(f"{place} is not JSON ({error}). Correct or remove it.") from None
            if has_record:
                return
            if text[start] != "[" or gap is _BETWEEN_ITEMS:
                raise ValueError(f"{place} begins a record that is too long to read. Give shorter records.") from None
            gap, position = _BETWEEN_ITEMS, start + 1  # the array was cut, so take its items one by one
            continue
        is_array = isinstance(value, list) and value and not is_message(value[0])
        yield from (Record(place, item) for item in (value if is_array else [value]))
        line += text.count("\n", start, position)
        has_record = True


def table_records(path: Path, text: str, column: str, is_whole: bool, max_rows: int) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter, header, skipped = _find_header(path, text, column)
    body = "".join((text if is_whole else text.rpartition("\n")[0]).split("\n", skipped)[skipped:])
    # Tab-separated files often quote nothing. If each line is a full row, a quotation mark must not join lines.
    lines = filter(str.strip, itertools.islice(io.StringIO(body), max_rows))
    if delimiter == "\t" and all(line.count("\t") == len(header) - 1 for line in lines):
        rows = _tab_separated_rows(body)
    else:
        rows = _quoted_rows(path, body, skipped, is_whole, delimiter=delimiter, skipinitialspace=len(header) > 1)
    may_merge = delimiter == "\t" or ".tsv" in map(str.lower, path.suffixes)
    for number, row in itertools.islice(rows, max_rows):
        place = f"Line {skipped + number} of {path}"
        if may_merge and any("\n" in cell and ("\t" in cell or len(header) == 1) for cell in row):
            may_merge = False
            warnings.warn(
                f"{place} has a quotation mark that joins the next lines into one cell. If they are rows of their own, "
                "save the file as JSON Lines.",
                stacklevel=1,
            )
        if len(header) == 1:  # typed by hand, with commas unquoted
            row = [delimiter.join(row)]
        if any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(
                f"{place} has {len(row)} cells under {len(header)} headings. "
                f"Put text that holds {delimiter!r} in quotation marks."
            )
        if any(map(str.strip, row)) and list(map(folded, row)) != header:
            cells = list(itertools.zip_longest(header, row[: len(header)], fillvalue=""))
            yield Record(place, dict(reversed(cells)))  # of two columns with one name, the first counts


def _find_header(path: Path, text: str, column: str) -> tuple[str, list[str], int]:
    """Return the delimiter, the headings, and the number of lines before the rows."""
    lines = list(itertools.islice(io.StringIO(text), _TITLE_ROWS))
    for number, line in enumerate(lines, 1):
        if len(line) > _MAX_HEADER_CHARS:
            continue
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            header = list(map(folded, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            if has_document(header, column):
                return delimiter, header, number
    first = next((line.strip() for line in lines if line.strip()), "")
    raise ValueError(f"{path} has no column {column!r}: it begins {first[:80]!r}. Name one with --text-column.")


def _tab_separated_rows(body: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(io.StringIO(body), 1):
        cells = ((cell, _QUOTED_CELL.fullmatch(cell)) for cell in line.rstrip("\n").split("\t"))
        yield number, [quoted[1].replace('""', '"') if quoted else cell.lstrip(" ") for cell, quoted in cells]


def _quoted_rows(
    path: Path, body: str, skipped: int, is_whole: bool, **dialect: Any
) -> Iterator[tuple[int, list[str]]]:
    rows = csv.reader(io.StringIO(body), **dialect)
    # Only a strict reader notices a stray quotation mark, but it also refuses spaces after a closing one.
    checked = csv.reader(io.StringIO(re.sub('" +', '"', body)), strict=True, **dialect)
    number = 1
    try:
        for _, row in zip(checked, rows, strict=False):
            yield number, row
            number = rows.line_num + 1
    except csv.Error as error:
        is_open = "end of data" in str(error)
        if is_whole or not is_open:
            raise ValueError(
                f"Line {skipped + number} of {path} has a quotation mark that "
                f"{'is never closed' if is_open else 'encloses only part of a cell'}. "
                "Quote the whole cell and double the marks in it, or save the file as JSON Lines."
            ) from None


def parquet_records(path: Path, columns: Collection[str], max_bytes: int) -> Iterator[Record]:
    """Yield rows until they hold `max_bytes`. Other columns, which may hold images, are not read."""
    import pyarrow.parquet

    size = 0
    try:
        with (
            path.open("rb") as source,
            pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file,
        ):
            names = file.schema_arrow.names
            wanted = [name for name in names if folded(name) in columns]
            batches = file.iter_batches(_PARQUET_BATCH_ROWS, columns=wanted, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                size += len(str(row))  # Arrow's nbytes counts a whole dictionary for each row
                if size > max_bytes:
                    if number == 1:
                        raise ValueError(f"Row 1 of {path} is too long to read. Give shorter records.")
                    return
                yield Record(f"Row {number} of {path}", dict.fromkeys(names) | _without_nulls(row))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet ({error}). Check its suffix, or fetch it again.") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every message the keys of all the others, and chat templates ask which keys there are."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
