"""The CPU kernels on instruction sets other than this machine's."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from qtensor.kernels.activations import Int8Input
from qtensor.kernels.cpu.gemm import backward, linear
from qtensor.kernels.cpu.gemm.microkernels import RegisterTile
from qtensor.kernels.cpu.simd import target
from tests.kernels import test_backward
from tests.kernels.cpu.assembly import FEATURES
from tests.kernels.processes import count_conformance_passes, run_python


@pytest.mark.skipif(not (target.AVX512 or target.VNNI), reason="the other tests already run without AVX-512 and VNNI")
def test_cpu_kernels_conform_with_only_avx2():
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": FEATURES["haswell"]}
    probe = "from qtensor.kernels.cpu.simd import target; print(target.REGISTER_LANES, target.VNNI)"
    assert run_python("-c", probe, **haswell).split() == ["8", "False"]
    assert count_conformance_passes("numba", **haswell) > 50


@pytest.fixture
def patch_gemm(monkeypatch):
    def patch(**settings):
        for name, value in settings.items():
            monkeypatch.setattr(linear, name, value)
        linear._choose_config.cache_clear()

    yield patch
    linear._choose_config.cache_clear()


@pytest.mark.parametrize("vnni", [True, False] if target.X86 else [True])
def test_the_avx512_gemms_are_exact_on_any_machine(patch_gemm, vnni):
    """Run their tiles and loops on this machine's instructions."""
    patch_gemm(host_tile=lambda: RegisterTile(8, 2, saturates=not vnni), VNNI=vnni)
    codes, zero_point = torch.randint(-128, 128, (53, 1100), dtype=torch.int8), torch.tensor([-77], dtype=torch.int32)
    for tokens in (3, 16, 30, 300):
        x = torch.randint(-128, 128, (tokens, 1100), dtype=torch.int8)
        output = linear.int8_matmul(
            Int8Input(x, torch.ones(tokens), zero_point), codes, torch.ones(53), None, torch.float32
        )
        assert torch.equal(output, ((x.long() + 77) @ codes.long().T).float())


@pytest.mark.parametrize("vnni", [True, False] if target.X86 else [True])
def test_the_avx512_backward_gemms_are_exact_on_any_machine(monkeypatch, vnni):
    monkeypatch.setattr(backward, "host_tile", lambda: RegisterTile(8, 2, saturates=not vnni))
    test_backward.assert_sums_are_exact(backward.int8_backward, 1100, 515, 1100)


@pytest.mark.skipif(not target.X86, reason="needs an x86 processor")
def test_cpu_kernels_compile_to_vector_instructions(tmp_path):
    expected = {
        "haswell": {"adam": r"vsqrtps\s+%ymm", "gemv": r"vpmaddwd\s.*%ymm", "tiled": r"vpmaddubsw\s.*%ymm"},
        "skylake-avx512": {"gemv": r"vpmaddwd\s.*%zmm", "tiled": r"vpmaddubsw\s.*%zmm"},
        "icelake-server": {"adam": r"vsqrtps\s+%zmm", "gemv": r"vpdpbusd\s.*%zmm", "tiled": r"vpdpbusd\s.*%zmm"},
        "sapphirerapids": {"tiled": r"tdpbsud\s+%tmm"},
        "arm": {"adam": r"fsqrt\s+v\d+\.4s", "gemv": r"smull\s+v\d+\.4s", "tiled": r"smull\s+v\d+\.4s"},
    }
    for processor in ("sapphirerapids", "arm"):  # whose tiles the test above cannot run
        expected[processor]["backward"] = expected[processor]["tiled"]

    def compile_for(processor):
        folder = str(tmp_path / processor)
        run_python("-m", "tests.kernels.cpu.assembly", processor, folder, *expected[processor], NUMBA_CACHE_DIR=folder)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_for, expected))
    for processor, instructions in expected.items():
        for name, instruction in instructions.items():
            assert re.search(instruction, (tmp_path / processor / f"{name}.s").read_text()), (processor, name)
