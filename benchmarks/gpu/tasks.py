"""The parts of a GPU benchmark: a task compares implementations, and each sets up a trial."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Trial(NamedTuple):
    call: Callable[[], object]
    error: float  # against a result that was computed another way
    bytes_moved: int  # the least that the call must read and write
    int8_operations: int = 0


class Implementation(NamedTuple):
    name: str
    set_up: Callable[[], Trial]
    package: str | None = None  # of a peer, which may not be installed
    tolerance: float = 0.1


class Task(NamedTuple):
    name: str
    implementations: list[Implementation]  # the first is the one that the targets are for
    time_targets: dict[str, float]  # the most time that it may take, as a multiple of each named baseline's
    share_target: float = 0.0


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
