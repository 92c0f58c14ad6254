import sys
from types import SimpleNamespace

import pytest
import torch

import qtensor
from qtensor import backend
from qtensor.kernels import cpu, reference
from tests.kernels.npu.npu_mock import forget_backend_choices
from tests.kernels.processes import run_python


@pytest.fixture(autouse=True)
def nothing_chosen_yet(monkeypatch):
    monkeypatch.delenv("QTENSOR_BACKEND", raising=False)
    forget_backend_choices()
    yield
    forget_backend_choices()


@pytest.fixture
def broken_torch_npu(tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text("raise RuntimeError('libhccl.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith(("torch_npu", "qtensor.kernels.npu"))]:
        monkeypatch.delitem(sys.modules, name)


def install(monkeypatch, name, **members):
    module = SimpleNamespace(**members)
    monkeypatch.setitem(sys.modules, f"qtensor.kernels.{name}", module)
    return module


def test_the_device_picks_the_backend(monkeypatch):
    triton = install(monkeypatch, "triton", DEVICE_TYPES=("cuda",), int8_linear=object())
    npu = install(monkeypatch, "npu", DEVICE_TYPES=("npu",), int8_linear=object())
    chosen = [backend.kernel("int8_linear", device) for device in ("cpu", "cuda", "npu", "mps")]
    assert chosen == [cpu.int8_linear, triton.int8_linear, npu.int8_linear, reference.int8_linear]


def test_a_kernel_that_a_backend_lacks_is_the_references(monkeypatch):
    install(monkeypatch, "npu", DEVICE_TYPES=("npu",))
    assert backend.kernel("adam_step", "npu") is reference.adam_step


def test_the_variable_overrides_the_device_and_can_change(monkeypatch):
    monkeypatch.setenv("QTENSOR_BACKEND", " Reference ")
    assert backend.kernel("adam_step", "cpu") is reference.adam_step
    monkeypatch.setenv("QTENSOR_BACKEND", "")
    assert backend.kernel("adam_step", "cpu") is cpu.adam_step


def test_an_unknown_backend_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv("QTENSOR_BACKEND", "cuda")
    with pytest.raises(ValueError, match="reference, cpu, triton, npu"):
        backend.kernel("adam_step", "cpu")


def test_a_forced_backend_refuses_tensors_of_another_device(monkeypatch):
    monkeypatch.setenv("QTENSOR_BACKEND", "cpu")
    with pytest.raises(RuntimeError, match="does not run on cuda tensors"):
        backend.kernel("adam_step", "cuda")


def test_a_broken_torch_npu_counts_as_absent_and_backends_says_why(broken_torch_npu):
    faults = qtensor.backends()
    assert faults["npu"] == "RuntimeError: libhccl.so: cannot open shared object file"
    assert faults["cpu"] is faults["reference"] is None
    with pytest.warns(RuntimeWarning, match="libhccl") as warnings:
        assert backend.kernel("int8_linear", "npu") is reference.int8_linear
        assert backend.kernel("int8_matmul", "npu") is reference.int8_matmul
    assert len(warnings) == 1


def test_forcing_a_broken_backend_raises_its_fault(broken_torch_npu, monkeypatch):
    monkeypatch.setenv("QTENSOR_BACKEND", "npu")
    with pytest.raises(RuntimeError, match="libhccl"):
        backend.kernel("int8_linear", "npu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_backends_says_that_triton_lacks_a_gpu():
    pytest.importorskip("triton")
    assert "no CUDA or ROCm device" in qtensor.backends()["triton"]


def test_gpu_tensors_stay_out_of_the_interpreter(monkeypatch):
    install(monkeypatch, "triton", DEVICE_TYPES=("cpu",), adam_step=object())
    with pytest.warns(RuntimeWarning, match="set up for cpu tensors, not cuda"):
        assert backend.kernel("adam_step", "cuda") is reference.adam_step


def test_importing_qtensor_loads_no_backend_and_no_torchao():
    script = (
        "import sys, qtensor; print(*{'numba', 'torch_npu', 'torchao', 'qtensor.kernels.triton'} & set(sys.modules))"
    )
    assert run_python("-c", script).split() == []


def test_kernels_that_were_loaded_under_fake_tensors_run_on_real_ones():
    script = """
import torch, qtensor
with torch._subclasses.FakeTensorMode():
    qtensor.backends()
print(round(torch.nn.functional.linear(torch.ones(1, 8), qtensor.Int8Weight.from_float(torch.ones(1, 8))).item()))
"""
    assert run_python("-c", script).strip() == "8"
