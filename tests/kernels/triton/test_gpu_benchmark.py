import pytest

from tests.kernels.processes import run_python


def test_the_rehearsal_checks_every_row():
    pytest.importorskip("triton")
    table = run_python("-m", "benchmarks.gpu", "--no-peers", TRITON_INTERPRET="1")
    assert "FAILED" not in table
    assert "WRONG" not in table
    for task in ("quantize blocks", "dequantize blocks", "activations", "linear 1×", "linear 4×", "AdamW step"):
        first_row = next(line for line in table.splitlines() if line.startswith(task))
        assert "qtensor" in first_row
        assert "meets" in first_row or "MISSES" in first_row
