"""Spelling the keyword arguments in the library's messages as the command's flags."""

import ast
import re
import shlex

_OPTIONS = (
    "skip|rotate|smooth|symmetric|dynamic_fraction|kv_cache|quantize_head|quantize_vision|dtype|max_part_size|overwrite"
)
_STRING = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*{quote}" for quote in "'\"")
_ASSIGNMENT = re.compile(
    rf"(?<![\w./-])({_OPTIONS})=(\[(?:{_STRING}|, )*\]|{_STRING}|True|False|-?\d+(?:\.\d+)?|(?!\w))"
)


def in_flags(message: str) -> str:
    """Turn `quantize_head=True` into `--quantize-head`, and so on."""
    return re.sub(r"(--[a-z-]+(?: \S+?)?), (?=--)", r"\1 ", _ASSIGNMENT.sub(_flag, message))


def _flag(match: re.Match[str]) -> str:
    flag, value = "--" + match[1].replace("_", "-"), match[2]
    if value[:1] in tuple("['\""):
        globs = ast.literal_eval(value)
        return " ".join(f"{flag} {shlex.quote(glob)}" for glob in ([globs] if isinstance(globs, str) else globs))
    return flag if not value or (value == "True" and flag != "--smooth") else f"{flag} {value.lower()}"
