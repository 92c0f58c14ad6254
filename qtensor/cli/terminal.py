"""Formatting the commands' output."""

from collections.abc import Mapping


def printable(text: str) -> str:
    """Join lines and escape control codes, so that names from a checkpoint cannot control the terminal."""
    line = " ".join(part.strip() for part in text.split("\n"))
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


def print_table(rows: Mapping[str, object]) -> None:
    width = max(map(len, rows))
    for label, value in rows.items():
        print(f"{label:{width}}  {printable(str(value))}")


def readable_size(size: int) -> str:
    unit, name = next(((unit, name) for unit, name in [(1e9, "GB"), (1e6, "MB")] if size >= unit), (1e3, "kB"))
    return f"{size / unit:,.1f} {name}"
