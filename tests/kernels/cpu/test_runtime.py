"""The CPU kernels in forked processes, on many threads, and with their cache on disk."""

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
compile, started = runtime.compile_cached, threading.Event()
runtime.compile_cached = lambda *arguments: started.set() or compile(*arguments)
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


_LAYER_AND_STEP = """
import numba.core.event, torch, qtensor
weight = qtensor.Int8Weight.from_codes(torch.ones(8, 64, dtype=torch.int8), torch.ones(8), input_scale=1.0)
parameter = torch.nn.Parameter(torch.zeros(64, 64))
parameter.grad = torch.ones(64, 64)
with numba.core.event.install_recorder("numba:run_pass") as passes:
    output = torch.nn.functional.linear(torch.ones(1, 64), weight)
    qtensor.SGD8bit([parameter], lr=0.5, momentum=0.9).step()
print(output[0, 0].item(), parameter[0, 0].item(), bool(passes.buffer))
"""


def test_a_second_process_compiles_nothing_and_files_of_other_sources_are_removed(tmp_path):
    assert run_python("-c", _LAYER_AND_STEP, NUMBA_CACHE_DIR=str(tmp_path)).split() == ["64.0", "-0.5", "True"]
    files = set(tmp_path.rglob("*.nb?"))
    min(files).with_name("gemv.gemv_1_0123456789ab-83.py311.1.nbc").touch()
    assert run_python("-c", _LAYER_AND_STEP, NUMBA_CACHE_DIR=str(tmp_path)).split() == ["64.0", "-0.5", "False"]
    assert set(tmp_path.rglob("*.nb?")) == files


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_number_of_threads_share_uneven_groups(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_groups_are_exact(Backend("cpu", "cpu"), [1, 300, 0, 2, 9, 0, 40], 3, N=200, K=512)
