"""Timing GPU calls, and measuring a device's peak rates."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import common

_SECONDS_PER_MEASUREMENT = 0.1
_CACHE_BYTES = 512 << 20  # more than any GPU's last-level cache
_CLOCK_HZ = 3e9  # more than any GPU's


class Timing(NamedTuple):
    call_seconds: float  # per call, back to back, Python included
    device_seconds: float  # the device's work alone, from a cold cache


class PeakRates(NamedTuple):
    bytes_per_second: float
    int8_operations_per_second: float


def measure(call: Callable[[], object], device: str) -> Timing:
    if device == "cpu":  # a rehearsal
        seconds = _call_seconds(call, 1, device)
        return Timing(seconds, seconds)
    repeats = min(1000, max(3, int(_SECONDS_PER_MEASUREMENT / _call_seconds(call, 3, device))))
    call_seconds = statistics.median(_call_seconds(call, repeats, device) for _ in range(3))
    cache = torch.empty(_CACHE_BYTES, dtype=torch.int8, device=device)
    return Timing(call_seconds, statistics.median(_device_seconds(call, call_seconds, cache) for _ in range(15)))


def _call_seconds(call: Callable[[], object], repeats: int, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize

    def run() -> None:
        for _ in range(repeats):
            call()
        synchronize()

    synchronize()
    return common.seconds(run) / repeats


def _device_seconds(call: Callable[[], object], call_seconds: float, cache: Tensor) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    cache.max()  # reading, unlike writing, leaves nothing for the timed call to write back
    torch.cuda._sleep(int((2 * call_seconds + 1e-4) * _CLOCK_HZ))  # until the host has queued all of the call
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def measure_peak_rates(width: int, device: str) -> PeakRates:
    """Measure the bandwidth of a plain copy and the rate of the vendor's int8 GEMM."""
    source = torch.ones(16 * width * width, device=device)
    destination = torch.empty_like(source)
    copy = measure(lambda: destination.copy_(source), device)
    left, right = torch.randint(-127, 128, (2, 2 * width, 2 * width), dtype=torch.int8, device=device)
    gemm = measure(lambda: torch._int_mm(left, right.T), device)
    return PeakRates(2 * source.nbytes / copy.device_seconds, 2 * len(left) ** 3 / gemm.device_seconds)


def capture(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Record a call that has run before as a CUDA graph, and return what replays it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = forward()

    def replay(operands: object = forward) -> Tensor:  # a graph does not keep its weights alive
        graph.replay()
        return output

    return replay
