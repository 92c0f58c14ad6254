"""The conformance suite again, for the targets that need a process of their own."""

import importlib.util
import platform
import re

import pytest
import torch

from qtensor.kernels.cpu import target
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
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": _AVX2_FEATURES}
    probe = "from qtensor.kernels.cpu import target; print(target.REGISTER_LANES, target.VNNI)"
    assert run_python("-c", probe, **haswell).split() == ["8", "False"]
    assert count_passes(_CONFORMANCE, "numba", **haswell) > 50


@pytest.mark.parametrize("vnni", [True, False])
def test_the_products_for_avx512_are_exact_on_any_machine(monkeypatch, vnni):
    """Their tiles and loops, on this machine's instructions."""
    monkeypatch.setattr(target, "AVX512", True)
    monkeypatch.setattr(target, "VNNI", vnni)
    specification = importlib.util.find_spec("qtensor.kernels.cpu.matmul")
    specification.loader.exec_module(matmul := importlib.util.module_from_spec(specification))
    codes, zero_point = torch.randint(-128, 128, (53, 1100), dtype=torch.int8), torch.tensor([-77], dtype=torch.int32)
    for tokens in (3, 16, 30, 130):
        x = torch.randint(-128, 128, (tokens, 1100), dtype=torch.int8)
        product = matmul.int8_matmul(x, torch.ones(tokens), zero_point, codes, torch.ones(53), None, torch.float32)
        assert torch.equal(product, ((x.long() + 77) @ codes.long().T).float())
