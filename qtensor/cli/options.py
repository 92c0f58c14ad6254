"""Arguments that several commands take."""

import argparse
import re
from pathlib import Path

import torch

from ..formats.hf_checkpoint import SERVED_DTYPES
from ..io.safetensors_writer import MAX_PART_SIZE

_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) *([kmgt]i?|)b?", re.IGNORECASE)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=path, required=True, metavar="OUT", help="the folder to make")
    parser.add_argument("--overwrite", action="store_true", help="replace OUT and all that is in it")
    parser.add_argument("--dtype", type=_dtype, help="the dtype to serve in: bfloat16, float16 or float32")
    parser.add_argument(
        "--max-part-size", type=_size, default=MAX_PART_SIZE, metavar="SIZE", help="per file (default: 5GB)"
    )


def add_remote_code_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the Python files that come with the model"
    )


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _dtype(text: str) -> torch.dtype | None:
    name = _DTYPE_ALIASES.get(text.lower(), text.lower())
    if name not in (*SERVED_DTYPES, "auto"):
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(SERVED_DTYPES)}")
    return SERVED_DTYPES.get(name)


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    size = int(float(match[1]) * _UNITS[match[2].lower()]) if match else 0
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")
    return size
