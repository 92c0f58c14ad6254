"""Counting what code asks of the mock device."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

from tests.accelerator import runtime

_meters = []


@dataclass
class Usage:
    ops: Counter = field(default_factory=Counter)  # kernels by name, such as "mm"; views and allocations are none
    syncs: list = field(default_factory=list)  # what made the host wait for the device, in order
    uploaded: int = 0  # bytes from the host
    downloaded: int = 0  # bytes to the host
    between_devices: int = 0  # bytes from one mock device to the other
    peak_memory: int = 0  # the most bytes that the devices held, beyond those at the start


@contextlib.contextmanager
def measure():
    """Yield the `Usage` of a block, by all threads. It is complete once the block ends."""
    allocated, peak, waits = map(runtime.variable, ("allocated_bytes", "peak_bytes", "waits"))
    start, outer_peak, earlier_waits = allocated.value, peak.value, waits.value
    peak.value = start
    usage = Usage()
    _meters.append(usage)
    try:
        yield usage
    finally:
        _meters.pop()
        usage.syncs += ["synchronize"] * (waits.value - earlier_waits)
        usage.peak_memory = peak.value - start
        peak.value = max(peak.value, outer_peak)


class _SyncRefusal(Usage):
    pass


@contextlib.contextmanager
def no_syncs():
    """Fail at the op that makes the host wait, so that the traceback shows who called it."""
    _meters.append(_SyncRefusal())
    try:
        with measure() as usage:
            yield usage
    finally:
        _meters.pop()
    assert not usage.syncs, usage.syncs  # a stream's or an event's, or one whose error was caught


def allocated_bytes():
    return runtime.variable("allocated_bytes").value


def count_op(name):
    for usage in _meters:
        usage.ops[name] += 1


def count_bytes(direction, nbytes):
    for usage in _meters:
        setattr(usage, direction, getattr(usage, direction) + nbytes)


def count_sync(cause):
    for usage in _meters:
        usage.syncs.append(cause)
    if any(isinstance(usage, _SyncRefusal) for usage in _meters):
        raise AssertionError(f"{cause} makes the host wait for the device")
