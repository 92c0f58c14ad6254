"""Choosing among GEMM kernels by timing them on the user's card. Each choice is kept in Triton's cache on disk.

Integer sums are the same in any order, so the choice never changes a result. A candidate that does is left out.
"""

import contextlib
import functools
import hashlib
import math
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

import triton
import triton.testing
from triton.runtime.cache import get_cache_manager

from .runtime import is_capturing

Candidate = TypeVar("Candidate", bound=Hashable)
Trial = Callable[[Any], Callable[[], Tensor]]  # given a candidate, returns a call that gives the same output each time

_FILE = "qtensor_choice.txt"
_WARMUP_MS, _TIMED_MS = 2, 10

_choices: dict[Hashable, Any] = {}


def choose(
    shape_class: Hashable, candidates: Sequence[Candidate], device: torch.device, make_trial: Callable[[], Trial]
) -> Candidate:
    """Return the fastest candidate, or the first if they cannot be timed now."""
    if len(candidates) == 1 or not is_enabled(device):
        return candidates[0]
    key = device, shape_class, frozenset(candidates)
    if key not in _choices:
        by_name = {repr(candidate): candidate for candidate in candidates}
        identity = repr((_card(device), triton.__version__, _source_hash(), shape_class, sorted(by_name)))
        cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
        path = cache.get_file(_FILE)
        name = Path(path).read_text(errors="replace") if path else ""
        if name not in by_name:
            if is_capturing(device):
                return candidates[0]
            try:
                times = _time_all(candidates, device, make_trial())
            except torch.OutOfMemoryError:  # the layer itself may still fit. Another process can try again.
                return _choices.setdefault(key, candidates[0])
            name = repr(min(times, key=times.__getitem__))
            with contextlib.suppress(OSError):  # a read-only cache
                cache.put(name, _FILE)
        _choices[key] = by_name[name]
    return _choices[key]


def is_enabled(device: torch.device) -> bool:
    switch = os.environ.get("QTENSOR_AUTOTUNE", "").strip() or "1"
    if switch not in ("0", "1"):
        raise ValueError(f"QTENSOR_AUTOTUNE={switch} is not a switch. Set it to 0 or 1, or unset it.")
    return switch == "1" and _card(device) is not None


def _time_all(candidates: Sequence[Candidate], device: torch.device, trial: Trial) -> dict[Candidate, float]:
    expected, times = trial(candidates[0])(), dict.fromkeys(candidates, math.inf)
    for candidate in candidates:
        try:
            call = trial(candidate)
            milliseconds = _milliseconds(call, device)
            if not torch.equal(call().view(torch.uint8), expected.view(torch.uint8)):
                raise ArithmeticError(f"its output differs from that of {candidates[0]}")
            times[candidate] = milliseconds
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler or a vendor's library can raise anything
            warnings.warn(f"qtensor leaves out the int8 GEMM {candidate} ({error}).", RuntimeWarning, stacklevel=2)
    return times


def _milliseconds(call: Callable[[], Tensor], device: torch.device) -> float:
    with torch.cuda.device(device):
        return triton.testing.do_bench(call, _WARMUP_MS, _TIMED_MS, return_mode="median")  # from a cold cache


@functools.cache
def _card(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


@functools.cache
def _source_hash() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*gemm*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()
