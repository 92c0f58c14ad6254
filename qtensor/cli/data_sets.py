"""The records of Parquet files, and of whatever the `datasets` library opens.

Only the columns that can hold a document are read, since others may hold images.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .documents import Record, find_columns
from .limits import MAX_RECORD_BYTES, check_record_size, check_size

SAVED_MARKERS = ("state.json", "dataset_dict.json")  # what `save_to_disk` writes

_BATCH_ROWS = 64
_MIN_ROW_BYTES = 64  # a row takes as long to read as this much text, even if Parquet stores it in no space


def parquet_records(path: Path, column: str) -> Iterator[Record]:
    import pyarrow.parquet

    def rows(file: Any) -> Iterator[dict[str, Any]]:
        names = list(find_columns(path, file.schema_arrow.names, column).values())
        sizes = []
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            chunks = map(group.column, range(group.num_columns))
            sizes.append(
                sum(each.total_uncompressed_size for each in chunks if each.path_in_schema.split(".")[0] in names)
            )
        check_size(path, max(sum(sizes), _MIN_ROW_BYTES * file.metadata.num_rows), path.stat().st_size)
        # A value that rows share is stored once, so any row can be as large as its group.
        batch_rows = min(_BATCH_ROWS, MAX_RECORD_BYTES // max([1, *sizes])) or 1
        for batch in file.iter_batches(batch_rows, columns=names, use_threads=False):
            check_record_size(f"A row of {path}", batch.get_total_buffer_size() // batch.num_rows)
            yield from batch.to_pylist()

    try:
        with path.open("rb") as source:
            yield from _records(path, rows(pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet ({error}). Check its suffix, or fetch it again.") from None


def dataset_records(source: Path, column: str) -> Iterator[Record]:
    """Read a data set's folder, an Arrow file, or `NAME[:SUBSET[:SPLIT]]` on the Hugging Face hub."""
    import datasets

    name, subset, split = (str(source), "", "") if source.exists() else f"{source}::".split(":")[:3]
    try:
        if source.is_file():
            dataset = datasets.Dataset.from_file(name)
        elif any((source / marker).exists() for marker in SAVED_MARKERS):
            dataset = datasets.load_from_disk(name)
        else:
            dataset = datasets.load_dataset(name, subset or None, split=split or None, streaming=True)
    except Exception as error:  # its readers' and its HTTP client's errors are not wrapped
        raise ValueError(
            f"{source} is not a file, and cannot be opened as a data set ({type(error).__name__}: {error}). "
            "Check the path, or for the hub NAME[:SUBSET[:SPLIT]], the connection and your access."
        ) from error
    if isinstance(dataset, dict):
        dataset = dataset[min(dataset, key=lambda split: not split.startswith("train"))]
    if dataset.column_names:  # a stream may not know them
        dataset = dataset.select_columns(list(find_columns(source, dataset.column_names, column).values()))
    if isinstance(dataset, datasets.Dataset):
        size = dataset.data.nbytes
    else:
        size = getattr((dataset.info.splits or {}).get(str(dataset.split)), "num_bytes", None) or 0
    check_size(source, size)
    batches = dataset.with_format(None).iter(_BATCH_ROWS)
    rows = ((dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)) for batch in batches)
    try:
        yield from _records(source, itertools.chain.from_iterable(rows))
    except Exception as error:
        raise ValueError(f"{source} cannot be read to its end ({type(error).__name__}: {error}).") from error


def _records(source: Path, rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        yield Record(f"Row {number} of {source}", {name: _without_nulls(cell) for name, cell in row.items()})


def _without_nulls(value: Any) -> Any:
    """Arrow gives every message the keys of all the others, and chat templates ask which keys there are."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    is_nested = isinstance(value, list) and value and not isinstance(value[0], int)
    return list(map(_without_nulls, value)) if is_nested else value
