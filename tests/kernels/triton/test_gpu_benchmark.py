import io

import pytest

from benchmarks.gpu import __main__ as first_run
from tests.kernels.processes import run_python


def test_the_rehearsal_checks_every_row():
    pytest.importorskip("triton")
    on_the_mock = "lora", "moe", "cache"  # whole models, which are too slow in the interpreter
    parts = [name for name in first_run.TIME_LIMITS if name not in ("tests", "bf16-matmul", *on_the_mock)]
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
    hangs = "import time\ntry: time.sleep(600)\nexcept KeyboardInterrupt: print('a')"  # as pytest reports its failures
    programs = {hangs: 2, "print('b'); raise SystemExit(3)": 60, "print('c')": 60}
    stages = [first_run.Stage("stage", seconds, [["-S", "-c", program]]) for program, seconds in programs.items()]
    output = io.StringIO()
    hang, crash = first_run.run_stages(stages, output.write)
    assert hang.endswith("ran out of time") and crash.endswith("failed with status 3")
    assert output.getvalue().replace("== stage", "").split() == ["a", "b", "c"]


def test_the_first_run_has_the_gpu_tests_and_fits_in_ten_minutes():
    files = {command[-1].rpartition("/")[2] for command in first_run.test_commands()}
    assert files >= {
        f"test_{name}.py" for name in ("nccl", "cuda", "gemm", "tuning", "grouped", "adam", "accelerators")
    }
    assert sum(first_run.TIME_LIMITS.values()) + first_run._SECONDS_TO_REPORT < 10 * 60


def test_a_file_that_needs_a_missing_package_does_not_stop_the_gpu_tests():
    program = "import sys, pytest; sys.modules['compressed_tensors'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    files = "tests/formats/test_dequantized.py", "tests/kernels/triton/test_cuda.py"
    assert "compressed_tensors" in run_python("-c", program, "-m", "gpu", "--collect-only", "-rs", *files)
