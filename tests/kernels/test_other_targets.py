"""The conformance suite again, for the targets that need a process of their own."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from qtensor.kernels.cpu.gemm import linear
from qtensor.kernels.cpu.simd import target
from tests.kernels.cpu_assembly import FEATURES
from tests.kernels.processes import run_python

_CONFORMANCE = [f"tests/kernels/test_{name}.py" for name in ("activations", "adam", "blocks", "matmul")]


def count_passes(files, selection, **variables):
    report = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", selection, *files, **variables)
    return int(re.search(r"(\d+) passed", report)[1])


def test_interpreted_triton_kernels_conform():
    pytest.importorskip("triton")
    files = [*_CONFORMANCE, "tests/kernels/test_triton.py"]
    assert count_passes(files, "interpreter", TRITON_INTERPRET="1") > 60


@pytest.mark.skipif(not (target.AVX512 or target.VNNI), reason="the other tests already run without AVX-512 and VNNI")
def test_cpu_kernels_conform_with_only_avx2():
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": FEATURES["haswell"]}
    probe = "from qtensor.kernels.cpu.simd import target; print(target.REGISTER_LANES, target.VNNI)"
    assert run_python("-c", probe, **haswell).split() == ["8", "False"]
    assert count_passes(_CONFORMANCE, "numba", **haswell) > 50


@pytest.fixture
def plan_for(monkeypatch):
    def patch(**settings):
        for name, value in settings.items():
            monkeypatch.setattr(linear, name, value)
        linear._layout.cache_clear()

    yield patch
    linear._layout.cache_clear()


@pytest.mark.parametrize("vnni", [True, False] if target.X86 else [True])
def test_the_products_for_avx512_are_exact_on_any_machine(plan_for, vnni):
    """Their tiles and loops, on this machine's instructions."""
    plan_for(_TILE=(8, 2), VNNI=vnni, _SATURATES=not vnni)
    codes, zero_point = torch.randint(-128, 128, (53, 1100), dtype=torch.int8), torch.tensor([-77], dtype=torch.int32)
    for tokens in (3, 16, 30, 300):
        x = torch.randint(-128, 128, (tokens, 1100), dtype=torch.int8)
        product = linear.int8_matmul(x, torch.ones(tokens), zero_point, codes, torch.ones(53), None, torch.float32)
        assert torch.equal(product, ((x.long() + 77) @ codes.long().T).float())


@pytest.mark.skipif(not target.X86, reason="needs an x86 processor")
def test_cpu_kernels_compile_to_vector_instructions(tmp_path):
    expected = {
        "haswell": [r"vsqrtps\s+%ymm", r"vpmaddwd\s.*%ymm", r"vpmaddubsw\s.*%ymm"],
        "skylake-avx512": [r"vsqrtps\s+%zmm", r"vpmaddwd\s.*%zmm", r"vpmaddubsw\s.*%zmm"],
        "icelake-server": [r"vsqrtps\s+%zmm", r"vpdpbusd\s.*%zmm", r"vpdpbusd\s.*%zmm"],
        "arm": [r"fsqrt\s+v\d+\.4s", r"smull\s+v\d+\.4s", r"smull\s+v\d+\.4s"],
    }

    def compile_for(processor):
        folder = str(tmp_path / processor)
        run_python("-m", "tests.kernels.cpu_assembly", processor, folder, NUMBA_CACHE_DIR=folder)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_for, expected))
    for processor, instructions in expected.items():
        for name, instruction in zip(["adam", "few_tokens", "many_tokens"], instructions, strict=True):
            assert re.search(instruction, (tmp_path / processor / f"{name}.s").read_text()), (processor, name)
