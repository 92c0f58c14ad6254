"""Formatting the commands' output."""

import ast
import re
import shlex
from collections.abc import Mapping

_OPTIONS = (
    "skip|rotate|smooth|symmetric|dynamic_fraction|kv_cache|quantize_head|quantize_vision|dtype|max_part_size|overwrite"
)
_STRING = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*{quote}" for quote in "'\"")
_ASSIGNMENT = re.compile(
    rf"(?<![\w./-])({_OPTIONS})=(\[(?:{_STRING}|, )*\]|{_STRING}|True|False|-?\d+(?:\.\d+)?|(?!\w))"
)


def printable(text: str) -> str:
    """Join lines and escape control codes, so that names from a checkpoint cannot control the terminal."""
    line = " ".join(part.strip() for part in text.split("\n"))
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


def print_table(rows: Mapping[str, object]) -> None:
    width = max(map(len, rows))
    for label, value in rows.items():
        print(f"{label:{width}}  {printable(str(value))}")


def print_commands(commands: Mapping[str, str]) -> None:
    print("\nTo serve it:")
    print_table({f"  {engine}": command for engine, command in commands.items()})


def readable_size(size: int) -> str:
    unit, name = next(((unit, name) for unit, name in [(1e9, "GB"), (1e6, "MB")] if size >= unit), (1e3, "kB"))
    return f"{size / unit:,.1f} {name}"


def in_flags(message: str) -> str:
    """Turn `quantize_head=True` into `--quantize-head`, and so on."""
    return re.sub(r"(--[a-z-]+(?: \S+?)?), (?=--)", r"\1 ", _ASSIGNMENT.sub(_flag, message))


def _flag(match: re.Match[str]) -> str:
    flag, value = "--" + match[1].replace("_", "-"), match[2]
    if (flag, value) == ("--rotate", "False"):
        return "--no-rotate"
    if value[:1] in tuple("['\""):
        globs = ast.literal_eval(value)
        return " ".join(f"{flag} {shlex.quote(glob)}" for glob in ([globs] if isinstance(globs, str) else globs))
    return flag if not value or (value == "True" and flag != "--smooth") else f"{flag} {value.lower()}"
