import io

import pytest

from benchmarks.gpu import __main__ as first_run
from tests.kernels.processes import run_python


def test_the_rehearsal_checks_every_row():
    pytest.importorskip("triton")
    parts = [name for name in first_run.TIME_LIMITS if name != "tests"]
    table = run_python("-m", "benchmarks.gpu.table", "--no-peers", *parts, TRITON_INTERPRET="1")
    assert "FAILED" not in table
    assert "WRONG" not in table
    assert "qtensor, torch._int_mm" in table
    linear = "linear 1×", "linear 4×", "experts", "decode, eager", "decode, CUDA graph"
    for task in ("quantize blocks", "dequantize blocks", "activations", *linear, "AdamW step"):
        rows = [line for line in table.splitlines() if line.startswith(task)]
        assert "qtensor" in rows[0]
        assert any("meets" in row or "MISSES" in row for row in rows)


def test_the_first_run_goes_on_after_a_crash_and_a_hang_and_keeps_what_they_printed():
    programs = {"print('a'); import time; time.sleep(600)": 2, "print('b'); raise SystemExit(3)": 60, "print('c')": 60}
    stages = [first_run.Stage("stage", seconds, [["-S", "-c", program]]) for program, seconds in programs.items()]
    output = io.StringIO()
    hang, crash = first_run.run_stages(stages, output.write)
    assert hang.endswith("ran out of time") and crash.endswith("failed with status 3")
    assert output.getvalue().replace("== stage", "").split() == ["a", "b", "c"]


def test_the_first_run_has_the_gpu_tests_and_fits_in_eight_minutes():
    files = {command[-1].rpartition("/")[2] for command in first_run.test_commands()}
    assert files >= {
        f"test_{name}.py" for name in ("nccl", "cuda", "gemm", "tuning", "grouped", "adam", "accelerators")
    }
    assert sum(first_run.TIME_LIMITS.values()) < 8 * 60
