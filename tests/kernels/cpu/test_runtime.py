"""The CPU kernels in forked processes, on many threads, and with a damaged cache."""

import pytest
import torch

from tests.kernels.backends import Backend
from tests.kernels.processes import run_python
from tests.kernels.test_grouped import assert_groups_are_exact

_FORK = """
import os, signal, threading, torch, qtensor
torch.set_num_threads(2)
weight = qtensor.Int8Weight.from_codes(torch.ones(512, 512, dtype=torch.int8), torch.ones(512), input_scale=1.0)
def forward():
    return torch.nn.functional.linear(torch.ones(1, 512), weight)[0, 0].item()
def forward_in_a_child():
    if not (child := os.fork()):
        signal.alarm(120)
        os._exit(forward() != 512)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
torch.ones(1 << 22).sum()  # starts OpenMP's threads
"""

_WHILE_COMPILING = """
from tests.kernels.backends import Backend
from tests.kernels.test_grouped import assert_groups_are_exact
from qtensor.kernels.cpu.simd import runtime
compile, started = runtime._compile_with_cache, threading.Event()
runtime._compile_with_cache = lambda *arguments: started.set() or compile(*arguments)
threading.Thread(target=forward).start()
started.wait()
forward_in_a_child()
"""

_DEQUANTIZE = "import qtensor; print(qtensor.OptimState8bit.zeros((2, 2)).dequantize().tolist())"


def test_a_forked_child_runs_its_first_layer_after_its_parent_used_openmp_and_while_it_compiles():
    assert run_python("-c", f"{_FORK}forward_in_a_child(){_WHILE_COMPILING}").split() == ["0", "0"]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_truncated_cache_file_is_compiled_and_written_again(tmp_path, suffix):
    damage = f"""
import pathlib
from qtensor.kernels.cpu.optim import blocks
(path,) = pathlib.Path({str(tmp_path)!r}).rglob("*.{suffix}")
size = path.stat().st_size
path.write_bytes(path.read_bytes()[: size // 2])
blocks._dequantize_kernel._compiled = None
"""
    script = "\n".join([_DEQUANTIZE, damage, _DEQUANTIZE, "print(path.stat().st_size > 0.9 * size)"])
    assert run_python("-c", script, NUMBA_CACHE_DIR=str(tmp_path)).splitlines() == ["[[0.0, 0.0], [0.0, 0.0]]"] * 2 + [
        "True"
    ]


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_number_of_threads_share_uneven_groups(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_groups_are_exact(Backend("cpu", "cpu"), [1, 300, 0, 2, 9, 0, 40], 3, N=200, K=512)
