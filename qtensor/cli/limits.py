"""The limits on calibration data. Data past one is refused, since a part of it would not represent the whole."""

from pathlib import Path

MAX_BYTES = 8 * 2**30  # after decompression
MAX_RECORD_BYTES = 32 * 2**20
_MAX_EXPANSION = 250  # text compresses about 5 times
_ALWAYS_UNPACKED_BYTES = 256 * 2**20


def check_size(source: Path, size: int, packed: int = MAX_BYTES) -> None:
    """Refuse `source` if it holds `size` bytes or more, of which that many were unpacked from `packed` bytes."""
    if size > MAX_BYTES:
        raise ValueError(
            f"{source} is over the limit of {MAX_BYTES >> 30} GiB for calibration data. Give a random sample of it."
        )
    if size > max(_ALWAYS_UNPACKED_BYTES, _MAX_EXPANSION * packed):
        raise ValueError(
            f"{source} unpacks to over the limit of {_MAX_EXPANSION} times its size, so it mostly repeats itself. "
            "Give varied text."
        )


def check_record_size(place: str, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise ValueError(f"{place} is over the limit of {MAX_RECORD_BYTES >> 20} MiB for a record. Split or remove it.")
