from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import qtensor
from qtensor.cli import half_precision
from qtensor.models.expert_matmuls import ExpertMatmuls
from tests.tiny_models import gpt2, llama, relative_error, tokens

CPU = torch.device("cpu")


class MatmulDtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith(("mm", "addmm", "_scaled_dot_product")):
            self.seen.add(args[0].dtype)
        return func(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def cpu_without_half_precision(monkeypatch):
    monkeypatch.setattr(half_precision, "_has_native_matmul", lambda dtype: False)


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_matmuls_run_in_fp32_and_the_model_keeps_its_dtype(make, dtype):
    model, ids = make().to(dtype), tokens()[0]
    with half_precision.fast_matmuls(dtype, CPU), MatmulDtypes() as matmuls:
        logits = model(ids).logits
    assert matmuls.seen == {torch.float32} and logits.dtype == dtype
    assert relative_error(logits.float(), model(ids).logits.float()) < 8 * torch.finfo(dtype).eps


@torch.no_grad()
def test_int8_layers_give_the_same_bits():
    layer, inputs = torch.nn.Linear(64, 32, dtype=torch.bfloat16), torch.randn(8, 64, dtype=torch.bfloat16)
    qtensor.quantize_(layer, qtensor.Int8StaticConfig([inputs]))
    with half_precision.fast_matmuls(torch.bfloat16, CPU):
        output = layer(inputs)
    assert torch.equal(output, layer(inputs))


def test_large_weight_is_upcast_in_chunks(monkeypatch):
    monkeypatch.setattr(half_precision, "_has_native_matmul", lambda _: False)
    monkeypatch.setattr(half_precision, "_UPCAST_AT_ONCE", 24)
    x, weight, bias = (torch.randint(-4, 5, shape).bfloat16() for shape in ((2, 5, 8), (10, 8), (10,)))
    with half_precision.fast_matmuls(torch.bfloat16, torch.device("cpu")):
        actual = torch.nn.functional.linear(x, weight, bias)
    assert torch.equal(actual, (x.long() @ weight.long().T + bias.long()).bfloat16())


def test_experts_run_in_fp32_and_calibration_still_sees_their_matmuls(monkeypatch):
    monkeypatch.setattr(half_precision, "_EXPERT_CHUNK", 24)
    chunks = mock.Mock(wraps=half_precision._linear_in_chunks)
    monkeypatch.setattr(half_precision, "_linear_in_chunks", chunks)
    x, stack = (torch.randint(-4, 5, shape).bfloat16() for shape in ((5, 8), (3, 8, 16)))
    offsets, seen = torch.tensor([2, 2, 5], dtype=torch.int32), []
    expected = torch.cat([x[:2].long() @ stack[0].long(), x[2:].long() @ stack[2].long()]).bfloat16()
    with half_precision.fast_matmuls(torch.bfloat16, CPU), ExpertMatmuls({"stack": stack}, seen.append, dry=False):
        assert torch.equal(F.grouped_mm(x, stack, offs=offsets), expected)
        assert torch.equal(F.grouped_mm(x.float(), stack.float(), offs=offsets), expected.float())
    assert torch.equal(F.grouped_mm(x, stack, offs=offsets), expected)
    assert chunks.call_count == 2 and [matmul.expert for matmul in seen] == [0, 2, 0, 2]
