"""An int8 layer repeats its last launch. Nothing that changes between two calls may go unnoticed."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from qtensor import Int8Weight
from qtensor.kernels import reference
from qtensor.kernels.activations import ActivationQuantizer
from qtensor.tensors.int8 import linear


class Call:
    def __init__(self):
        self.weight = nn.Parameter(Int8Weight.from_float(torch.randn(8, 8), input_scale=0.05), requires_grad=False)
        self.x, self.bias = torch.randn(8, 8), torch.randn(8)
        self.run()

    def run(self):
        return F.linear(self.x, self.weight, self.bias)

    def expected(self):
        w = self.weight
        quantizer = w.smoothing, w.rotation, w.input_scale, w.zero_point
        return reference.int8_linear(self.x, ActivationQuantizer(*quantizer), w.codes, w.scale, self.bias)


def move(tensor):
    tensor.data = tensor + 1


CHANGES = {
    "another input": lambda call: setattr(call, "x", torch.randn(8, 8)),
    "fewer tokens": lambda call: setattr(call, "x", call.x[:2]),
    "another batch shape": lambda call: setattr(call, "x", call.x.view(2, 4, 8)),
    "a transposed input": lambda call: setattr(call, "x", call.x.T),
    "a lazily negated input": lambda call: setattr(call, "x", torch._neg_view(call.x)),
    "a bf16 input": lambda call: setattr(call, "x", call.x.bfloat16()),
    "no bias": lambda call: setattr(call, "bias", None),
    "a bias of another dtype at the same address": lambda call: setattr(
        call, "bias", call.bias.view(torch.bfloat16)[:8]
    ),
    "a moved bias": lambda call: move(call.bias),
    "new values": lambda call: call.weight.copy_(torch.randn(8, 8)),
    "new data": lambda call: setattr(call.weight, "data", Int8Weight.from_float(torch.randn(8, 8), rotation=4)),
    "transposed codes": lambda call: setattr(call.weight.codes, "data", call.weight.codes.T),
    **{
        f"moved {name}": lambda call, name=name: move(getattr(call.weight, name))
        for name in ("codes", "scale", "smoothing", "input_scale", "zero_point")
    },
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_of_any_operand_is_noticed(change):
    call = Call()
    change(call)
    for _ in range(2):
        torch.testing.assert_close(call.run(), call.expected(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("view", [lambda weight: weight[:4], torch.t])
def test_a_weight_that_becomes_a_view_of_itself_is_noticed(view):
    weight, x = Int8Weight.from_float(torch.randn(8, 8)), torch.randn(2, 8)
    F.linear(x, weight)
    expected = x @ view(weight.dequantize()).T
    weight.data = view(weight.data)
    torch.testing.assert_close(F.linear(x, weight), expected, rtol=0, atol=0.1)


def test_a_change_of_mode_is_noticed():
    call = Call()
    with torch.autocast("cpu"):
        assert call.run().dtype == torch.bfloat16
    with FlopCounterMode(display=False), torch.profiler.profile() as profile:
        call.run()
    assert "qtensor::int8_linear" in {event.name for event in profile.events()}
    for operand in (call.x, call.bias):
        operand.requires_grad_(True)
        assert call.run().requires_grad
        operand.requires_grad_(False)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_call_is_repeated_until_the_backend_changes(monkeypatch, backend):
    monkeypatch.setenv("QTENSOR_BACKEND", backend)
    call = Call()
    with monkeypatch.context() as patch:
        patch.setattr(linear, "plan_int8_linear", None)
        assert torch.equal(call.run(), call.expected())
    monkeypatch.setenv("QTENSOR_BACKEND", "none")
    with pytest.raises(ValueError, match="is not a backend"):
        call.run()


@pytest.mark.filterwarnings("error")
def test_a_cached_launch_is_not_consulted_for_fake_tensors():
    call = Call()
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert F.linear(mode.from_tensor(call.x), call.weight, call.bias).shape == (8, 8)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_cached_launch_keeps_no_operand_alive(monkeypatch, backend):
    monkeypatch.setenv("QTENSOR_BACKEND", backend)
    call = Call()
    codes = weakref.ref(call.weight.codes)
    call.weight.codes = call.weight.codes.clone()
    assert codes() is None


def test_an_out_argument_is_filled():
    call = Call()
    F.linear(call.x, call.weight, call.bias, out=(output := torch.empty(8, 8)))
    torch.testing.assert_close(output, call.x @ call.weight.dequantize().T + call.bias, rtol=0, atol=0.3)


def test_a_freed_weight_is_refused():
    call = Call()
    call.weight.codes.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        call.run()
