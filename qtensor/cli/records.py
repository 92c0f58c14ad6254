"""The records of text, JSON and CSV files, read as streams."""

import csv
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from .documents import Record, find_columns, folded, has_document, is_message
from .limits import MAX_RECORD_BYTES, check_record_size

SAVE_AS_TEXT = "Save it as UTF-8 text, JSON Lines or CSV, or give it its true suffix."

_CHUNK_CHARS = 2**20
_FILE_MARKS = "\ufeff\x1a\0"  # a joined file's byte order marks, DOS's end mark, and padding
_ARCHIVE_PADDING = "\0" * 16
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20  # how many may stand above a table's header
_QUOTED_CELL = re.compile(r' *"((?:[^"]|"")*+)" *')
_BETWEEN_VALUES = re.compile(rf"(?:[\s{_FILE_MARKS}]|\[\s*\])*+")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def text_records(path: Path, file: TextIO) -> Iterator[Record]:
    while text := file.read(_CHUNK_CHARS) + file.readline(_CHUNK_CHARS):
        if _ARCHIVE_PADDING in text.rstrip("\0"):
            raise ValueError(f"{path} is not plain text: it may be an archive. {SAVE_AS_TEXT}")
        lines = (line.strip(_FILE_MARKS) for line in text.split("\n"))
        yield Record(str(path), "\n".join(filter(str.strip, lines)))


def json_records(path: Path, file: TextIO) -> Iterator[Record]:
    """Yield consecutive JSON values, on one line each or not. An array yields its items, unless it is a chat or ids."""
    decode = json.JSONDecoder(strict=False).raw_decode
    text, position, line = "", 0, 1
    in_array = False
    while True:
        start = _skip(_BETWEEN_ITEMS if in_array else _BETWEEN_VALUES, text, position)
        line += text.count("\n", position, start)
        place = f"Line {line} of {path}"
        try:
            if in_array:
                is_bracket = text.startswith("]", start)
            elif is_bracket := text.startswith("[", start):
                first, _ = decode(text, _skip(_BETWEEN_ITEMS, text, start + 1))
                is_bracket = not (is_message(first) or isinstance(first, int))
            if is_bracket:
                in_array, position = not in_array, start + 1
                continue
            value, position = decode(text, start)
        except RecursionError:
            raise ValueError(f"{place} is nested too deeply. Give records with a text each.") from None
        except json.JSONDecodeError as error:  # most often, the value goes on in the next chunk
            text, position = text[start:], 0
            is_cut = error.msg.startswith("Unterminated") or error.pos - start >= len(text) - len("-Infinity")
            if is_cut:
                check_record_size(place, len(text))
                if more := file.read(max(_CHUNK_CHARS, len(text))):
                    text += more
                    continue
            if text or in_array:
                raise ValueError(f"{place} is not JSON ({error.msg}). Correct or remove it.") from None
            return
        yield Record(place, value)
        line += text.count("\n", start, position)


def _skip(gap: re.Pattern[str], text: str, position: int) -> int:
    return gap.match(text, position).end()  # type: ignore[union-attr]


def table_records(path: Path, file: TextIO, column: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))

    def lines(start: int) -> Iterator[str]:
        file.seek(0)
        for line in itertools.islice(iter(lambda: file.readline(MAX_RECORD_BYTES + 1), ""), start, None):
            check_record_size(f"A line of {path}", len(line))
            yield line.strip(_FILE_MARKS)

    delimiter, header, skipped = _find_header(list(itertools.islice(lines(0), _TITLE_ROWS + 1)), column)
    columns = find_columns(path, header, column, ", or remove any titles above the header")
    headings = list(map(folded, header))
    rows: Iterator[tuple[int, list[str]]]
    # Tab-separated files often quote nothing. If each line is a full row, a quotation mark must not join lines.
    if delimiter == "\t" and all(line.count("\t") == len(header) - 1 for line in lines(skipped) if line.strip()):
        rows = enumerate(map(_tab_separated_row, lines(skipped)), skipped + 1)
    else:
        rows = _quoted_rows(path, lines(skipped), skipped, delimiter=delimiter, skipinitialspace=len(header) > 1)
    may_merge = delimiter == "\t" or ".tsv" in map(str.lower, path.suffixes)
    for number, row in rows:
        place = f"Line {number} of {path}"
        if may_merge and any("\n" in cell and ("\t" in cell or len(header) == 1) for cell in row):
            may_merge = False
            warnings.warn(
                f"{place} has a quotation mark that joins the next lines into one cell. If they are rows of their own, "
                "save the file as JSON Lines.",
                stacklevel=1,
            )
        if len(header) == 1:  # typed by hand, with commas unquoted
            row = [delimiter.join(row)]
        if _width(row) > len(header):
            raise ValueError(
                f"{place} has {len(row)} cells under {len(header)} headings. "
                f"Put text that holds {delimiter!r} in quotation marks."
            )
        if _width(row) and list(map(folded, row)) != headings:  # joined files repeat the header
            yield Record(place, {name: row[index] if index < len(row) else "" for index, name in columns.items()})


def _find_header(lines: list[str], column: str) -> tuple[str, list[str], int]:
    """Return the delimiter, the headings, and the number of lines before the rows.

    Rows above a header are titles: narrower than it, or set off by a blank line. Of the rows that could be the header,
    the first that names a document's column is, or else the very first.
    """
    candidates, in_tables = [], set()
    for delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [(row, reader.line_num) for row in reader]
        widths = [_width(row) for row, _ in rows]
        for index, (row, end) in enumerate(rows):
            is_widest = widths[index] > max(widths[:index], default=0)
            is_set_off = index > 0 and not widths[index - 1] and all(widths[index : index + 2]) and end < len(lines)
            if is_widest or is_set_off:
                rank = not has_document(set(map(folded, row)), column), end, -len(row)
                candidates.append((rank, (delimiter, row, end)))
            elif widths[index] > 1:  # so another delimiter on this line is a cell's punctuation
                in_tables.add(end)
    headers = (header for _, header in sorted(candidates, key=lambda candidate: candidate[0]))
    return next(((delimiter, row, end) for delimiter, row, end in headers if end not in in_tables), (",", [], 0))


def _width(row: list[str]) -> int:
    """The number of cells, up to the last that is filled."""
    return next((len(row) - index for index, cell in enumerate(reversed(row)) if cell.strip()), 0)


def _tab_separated_row(line: str) -> list[str]:
    cells = ((cell, _QUOTED_CELL.fullmatch(cell)) for cell in line.rstrip("\n").split("\t"))
    return [quoted[1].replace('""', '"') if quoted else cell.lstrip(" ") for cell, quoted in cells]


def _quoted_rows(path: Path, lines: Iterable[str], skipped: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    # Only a strict reader notices a stray quotation mark, but it also refuses spaces after a closing one.
    lines, copies = itertools.tee(lines)
    rows = csv.reader(lines, **dialect)
    checked = csv.reader((re.sub('" +', '"', line) for line in copies), strict=True, **dialect)
    number = skipped + 1
    try:
        for _, row in zip(checked, rows, strict=False):
            yield number, row
            number = skipped + rows.line_num + 1
    except csv.Error as error:
        fault = "encloses only part of a cell" if "expected after" in str(error) else "is never closed"
        raise ValueError(
            f"Line {number} of {path} has a quotation mark that {fault}. "
            "Quote the whole cell and double the marks in it, or save the file as JSON Lines."
        ) from None
