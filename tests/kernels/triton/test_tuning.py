"""Choosing a GEMM by timing. The kernels run for real, and the clock is a mock."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from qtensor import Int8Weight

kernels = pytest.importorskip("qtensor.kernels.triton")
matmul, tuning = kernels.matmul, kernels.tuning


@pytest.fixture
def clock(device, untuned, monkeypatch, tmp_path):
    """Each candidate seems faster than the one before, so the last wins."""
    ticks = itertools.count(100, -1)
    clock = mock.Mock(side_effect=lambda call, device: next(ticks))
    monkeypatch.delenv("QTENSOR_AUTOTUNE")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for name, value in {"_milliseconds": clock, "_card": lambda device: "a card", "_choices": {}}.items():
        monkeypatch.setattr(tuning, name, value)
    return clock


@pytest.fixture
def chosen(device):
    """Run a new layer, check its output, and return the kernel that it was planned with."""

    def run(M=66):
        codes = (torch.arange(16 * 32, device=device).view(16, 32) % 7).to(torch.int8)
        weight = Int8Weight.from_codes(codes, torch.ones(16, device=device), input_scale=1.0, zero_point=5)
        with mock.patch.object(kernels.linear, "bind_gemm", wraps=matmul.bind_gemm) as bind:
            output = F.linear(torch.ones(M, 32, device=device), weight)
        assert torch.equal(output, codes.sum(dim=1).expand(M, -1))
        return bind.call_args.args[1]

    return run


def test_the_fastest_is_chosen_once_for_a_class_of_shapes_and_kept_on_disk(clock, chosen, monkeypatch):
    state = torch.get_rng_state()
    assert chosen() == matmul.VENDOR
    assert torch.equal(torch.get_rng_state(), state)
    assert clock.call_count == 4
    tuning._choices.clear()  # as in a new process
    assert chosen(M=100) == matmul.VENDOR and clock.call_count == 4
    tuning._choices.clear()
    monkeypatch.setattr(tuning, "_card", lambda device: "another card")
    assert chosen() == matmul.VENDOR and clock.call_count == 8


def test_a_damaged_choice_is_timed_again(clock, chosen, tmp_path):
    chosen()
    tuning._choices.clear()
    (path,) = tmp_path.rglob("qtensor_choice.txt")
    path.write_bytes(b"Tile(\xff")
    assert chosen() == path.read_text().strip("'") == matmul.VENDOR


def test_nothing_is_timed_during_a_capture_or_when_switched_off(clock, chosen, monkeypatch):
    with mock.patch.object(tuning, "is_capturing", return_value=True):
        guess = chosen()
    with mock.patch.dict("os.environ", QTENSOR_AUTOTUNE="0"):
        assert chosen() == guess != matmul.VENDOR
    assert not clock.called
    assert chosen() == matmul.VENDOR
    monkeypatch.setenv("QTENSOR_AUTOTUNE", "never")
    with pytest.raises(ValueError, match="QTENSOR_AUTOTUNE=never"):
        chosen()


@pytest.mark.parametrize(
    ("int_mm", "reason"),
    [
        (lambda x, weight: torch._int_mm(x, weight) + 1, "output differs"),
        (mock.Mock(side_effect=OSError("old")), "old"),
    ],
    ids=["wrong", "raises"],
)
def test_a_candidate_that_fails_is_left_out(clock, chosen, monkeypatch, int_mm, reason):
    monkeypatch.setattr(kernels.vendor_gemm, "int_mm", int_mm)
    with pytest.warns(RuntimeWarning, match=f"_int_mm.*{reason}"):
        assert chosen() != matmul.VENDOR


def test_a_layer_still_runs_where_timing_runs_out_of_memory(clock, chosen, tmp_path):
    clock.side_effect = torch.OutOfMemoryError
    assert chosen() == chosen() != matmul.VENDOR
    assert clock.call_count == 1 and not [*tmp_path.rglob("qtensor_choice.txt")]
