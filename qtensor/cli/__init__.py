"""The `qtensor` command."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from . import export, info, inspect, quantize, shard
from .terminal import in_flags, printable

_COMMANDS = {"quantize": quantize, "export": export, "shard": shard, "inspect": inspect, "info": info}
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)}. See {self.prog} --help.\n")


def main(argv: Sequence[str] | None = None) -> int:
    # An abbreviation that works today would stop a later flag from being added.
    parser = _Parser(prog="qtensor", description="Quantize, export, shard and check models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"qtensor {info.version('torch-qtensor')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    if isinstance(sys.stdout, io.TextIOWrapper):  # an unencodable character must not fail a finished run
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _COMMANDS[arguments.command].run(arguments)
    except KeyboardInterrupt:
        print("qtensor: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        if os.environ.get("QTENSOR_TRACEBACK") == "1":
            raise
        print(f"qtensor: error: {printable(in_flags(str(error)) or type(error).__name__)}", file=sys.stderr)
        return 1
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"qtensor: warning: {printable(in_flags(str(message)))}", file=sys.stderr)
