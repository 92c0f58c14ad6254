"""Running a sequence of in-place kernels so that an interrupt cannot leave it half done.

Python runs signal handlers, and so raises KeyboardInterrupt, only between bytecodes. A sequence of native calls is
therefore run by one native loop. Any other sequence runs with the signals postponed.
"""

import functools
import operator
import signal
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from .._compat import private

Command = Callable[[], object]

# The public ones look each handler up in an enum, and catch the error, which takes as long as a launch.
_get_handler, _set_handler = private("_signal:getsignal"), private("_signal:signal")

# Those whose handlers usually stop a job, or save it before it is preempted. Windows has only the first two.
_SIGNALS = [
    getattr(signal, f"SIG{name}")
    for name in ("INT", "TERM", "HUP", "USR1", "USR2", "ALRM")
    if hasattr(signal, f"SIG{name}")
]


class NativeCall(functools.partial):
    """A command that runs no Python code."""


def run_whole(commands: Sequence[Command]) -> None:
    """Run all of the commands in order, or none of them if an interrupt comes first."""
    run: Command = functools.partial(deque, map(operator.call, commands), 0)
    if (
        all(type(command) is NativeCall for command in commands)
        or threading.current_thread() is not threading.main_thread()
    ):
        run()
        return
    handlers: dict[int, Any] = {number: _get_handler(number) for number in _SIGNALS}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    received: list[Command] = []

    def postpone(number: int, frame: Any) -> None:
        received.append(functools.partial(handlers[number], number, frame))

    with ExitStack() as afterwards:  # which makes all of its calls, even if a handler raises
        afterwards.callback(_run_each, received)
        for number, handler in handlers.items():
            afterwards.callback(_set_handler, number, handler)
            _set_handler(number, postpone)
        run()


def _run_each(commands: Sequence[Command]) -> None:
    """Run the commands in order, even those after one that raises."""
    with ExitStack() as stack:
        for command in reversed(commands):
            stack.callback(command)
