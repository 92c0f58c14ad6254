"""Ten times the tensors take ten times the work. Calls are counted, since times vary."""

import gc
import itertools
import sys

import pytest
import safetensors

from benchmarks.loading import CASES


def calls_in(action):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("prepare", CASES.values(), ids=CASES)
def test_the_work_is_linear_in_the_number_of_layers(prepare, tmp_path, monkeypatch):
    prepare(7, tmp_path / "7")()  # imports and caches
    actions, opened, safe_open = (
        [prepare(count, tmp_path / str(count)) for count in (14, 28, 140)],
        [],
        safetensors.safe_open,
    )
    monkeypatch.setattr(safetensors, "safe_open", lambda *args: opened.append(args) or safe_open(*args))
    small, double, large = map(calls_in, actions)
    assert large - small <= 1.02 * 9 * (double - small)
    assert len(opened) <= 2 * len(actions) and gc.isenabled()  # each opening parses a whole header
