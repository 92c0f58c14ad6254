"""The conformance suite again, for the targets that need a process of their own."""

import platform
import re

import pytest

from tests.kernels.processes import run_python

_CONFORMANCE = [f"tests/kernels/test_{name}.py" for name in ("activations", "adam", "blocks", "matmul")]
_AVX2_FEATURES = "+avx,+avx2,+f16c,+fma,+bmi,+bmi2,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+64bit"


def count_passes(files, selection, **variables):
    report = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", selection, *files, **variables)
    return int(re.search(r"(\d+) passed", report)[1])


def test_interpreted_triton_kernels_conform():
    pytest.importorskip("triton")
    files = [*_CONFORMANCE, "tests/kernels/test_triton.py"]
    assert count_passes(files, "interpreter", TRITON_INTERPRET="1") > 60


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_cpu_kernels_conform_with_only_avx2():
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": _AVX2_FEATURES}
    probe = "from qtensor.kernels.cpu import target; print(target.LANES, target.VNNI)"
    assert run_python("-c", probe, **target).split() == ["8", "False"]
    assert count_passes(_CONFORMANCE, "numba", **target) > 50
