"""Respelling the library's messages for the command line, where an option is a flag."""

import ast
import re
import shlex

_OPTIONS = "skip|rotate|smooth|symmetric|dynamic_fraction|kv_cache|quantize_head|quantize_vision|dtype|max_part_size"
_STRING = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*{quote}" for quote in "'\"")
_ASSIGNMENT = re.compile(
    rf"(?<![\w./-])({_OPTIONS})=(\[(?:{_STRING}|, )*\]|{_STRING}|True|False|-?\d+(?:\.\d+)?|(?!\w))"
)
_PHRASES = {
    " (overwrite=True in Python)": "",
    ", in .layers": "",
    " (exportable=True)": "",
    "exportable=True needs a causal language model. Leave it out": "It cannot be exported. Use --format qtensor",
    "without kv_cache": "without --kv-cache",
    "Quantizing with exportable=True": "Quantizing straight to this format",
    "or use qtensor.save": "or keep to qtensor's own format",
    "without rotate, or use save": "without --rotate, or keep to qtensor's own format",
    "Leave it out, or pass the tensors to a ScaleRecorder": "Leave it out",
    "Quantize all of them in one call, or skip all of them": "Change --skip, so that it takes all of them or none",
    "Add batches that reach": "Use text that reaches",
    "Remove the batch that holds or causes it, or run the model in bf16 or fp32": "Try --dtype bfloat16 or float32",
    "Use True, False, or": "Use true, false, or",
    "Use True, or a power": "Give no value, or a power",
}


def in_flags(message: str) -> str:
    """Turn `quantize_head=True` into `--quantize-head`, and so on."""
    for phrase, replacement in _PHRASES.items():
        message = message.replace(phrase, replacement)
    return re.sub(r"(--[a-z-]+(?: \S+?)?), (?=--)", r"\1 ", _ASSIGNMENT.sub(_flag, message))


def _flag(match: re.Match[str]) -> str:
    flag, value = "--" + match[1].replace("_", "-"), match[2]
    if value[:1] in tuple("['\""):
        globs = ast.literal_eval(value)
        return " ".join(f"{flag} {shlex.quote(glob)}" for glob in ([globs] if isinstance(globs, str) else globs))
    return flag if not value or (value == "True" and flag != "--smooth") else f"{flag} {value.lower()}"
