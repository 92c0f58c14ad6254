"""Ctrl-C at a chosen line of qtensor's own code, in the calling thread."""

import itertools
import os
import sys

import torch

import qtensor

_OWN_CODE = os.path.dirname(qtensor.__file__) + os.sep


def _ctrl_c():
    raise KeyboardInterrupt


def _run_traced(action, on_line):
    def trace(frame, event, _):
        if event == "line":
            on_line()
        return trace if frame.f_code.co_filename.startswith(_OWN_CODE) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        # Unlike a signal, a trace function can raise just before a with block calls a native __exit__.
        with torch._C._EnableTorchFunction():
            action()
    finally:
        sys.settrace(previous)


def count_lines(action, on_line=lambda: None):
    """Run `action`, and return how many of qtensor's lines it executed. `on_line` is called before each."""
    lines = itertools.count()
    _run_traced(action, lambda: (next(lines), on_line()))
    return next(lines)


def interrupted(action, line, interrupt=_ctrl_c):
    """Run `action`, calling `interrupt` just before the `line`th of qtensor's lines that it executes, from 0.

    Return whether that line was reached, so `while interrupted(action, next(lines))` tries each line in turn.
    """
    lines = itertools.count()
    try:
        _run_traced(action, lambda: next(lines) == line and interrupt())
    except KeyboardInterrupt:
        if next(lines) <= line:  # a real Ctrl-C
            raise
        return True
    return next(lines) > line
