"""Summarize a checkpoint, and verify it."""

import argparse
import dataclasses
import json

from . import options
from .inspection import inspect
from .terminal import print_table, readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=options.path, metavar="PATH", help="a checkpoint folder or file")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    summary = inspect(arguments.path)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(summary), indent=2))
        return
    rows = {
        "path": summary.path,
        "format": summary.format + (f", version {summary.format_version}" if summary.format_version else ""),
        "architecture": summary.architecture,
        "ranks": summary.tensor_parallel_size,
        "size": f"{readable_size(summary.bytes)} in {summary.files} {'file' if summary.files == 1 else 'files'}",
        "tensors": _format_counts(summary.tensors) + (" on each rank" if summary.tensor_parallel_size else ""),
        "int8 layers": _format_counts(summary.int8_layers),
        "verified": ", ".join(summary.verified),
    }
    print_table({label: value for label, value in rows.items() if value})


def _format_counts(counts: dict[str, int]) -> str:
    return "; ".join(f"{count} {name}" for name, count in counts.items())
