"""Nothing reaches a raw pointer unchecked."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from qtensor import AdamW8bit, Int8Weight
from qtensor.ops.validation import Footprint
from tests.kernels.processes import run_python

TWINS = AdamW8bit, torch.optim.AdamW


def test_unusual_tensors_give_pytorchs_result_or_an_error():
    assert len(run_python("-m", "tests.ops.unusual_tensors", "150").split()) == 9


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 6)), min_size=1, max_size=8))
def test_overlaps_are_those_of_the_sets_of_bytes(ranges):
    memory = torch.zeros(30, dtype=torch.uint8)
    footprint = Footprint.of(memory[start : start + length] for start, length in ranges)
    sets = [set(range(start, start + length)) for start, length in ranges]
    assert footprint.count_overlaps(footprint.sorted()).tolist() == [sum(bool(a & b) for b in sets) for a in sets]


def test_a_zero_tensor_gradient_steps_as_in_torch_optim():
    results = []
    for make in TWINS:
        optimizer = make([param := nn.Parameter(torch.ones(64, 64))], lr=0.1)
        for loss in (param.sum, lambda: param.sgn().sum()):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        results.append(param)
    assert_close(*results)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "views", [lambda base: (base, base), lambda base: (base, base.T), lambda base: (base[:200], base[56:])]
)
def test_parameters_that_share_memory_are_stepped_one_after_the_other(monkeypatch, backend, views):
    monkeypatch.setenv("QTENSOR_BACKEND", backend)
    results = []
    for make in TWINS:
        base = torch.zeros(256, 256)
        params = [nn.Parameter(view) for view in views(base)]
        optimizer = make(params, lr=1, weight_decay=0, foreach=False)
        for param in params:
            param.grad = torch.ones(param.shape)
        for _ in range(50):
            optimizer.step()
        results.append(base)
    assert results[1].min() == pytest.approx(-100)
    assert_close(*results, rtol=0, atol=0.01)


def test_a_gradient_that_moves_into_a_parameter_is_read_before_that_is_written():
    results = []
    for make in TWINS:
        torch.manual_seed(0)
        first, second = params = [nn.Parameter(torch.randn(512, 256)) for _ in range(2)]
        optimizer = make([{"params": params, "state_bits": 32}], lr=0.5, foreach=False)
        first.grad, second.grad = torch.ones(512, 256), torch.ones(512, 256)
        optimizer.step()
        first.grad = second.detach()
        optimizer.step()
        results.append(params)
    assert_close(*results)


def test_moments_that_share_memory_are_refused():
    optimizer = AdamW8bit([param := nn.Parameter(torch.ones(8))])
    param.grad = torch.ones(8)
    optimizer.step()
    optimizer.state[param]["exp_avg"] = optimizer.state[param]["exp_avg_sq"]
    with pytest.raises(ValueError, match="and its optimizer state share memory"):
        optimizer.step()
    assert optimizer.state[param]["step"] == 1


def test_a_meta_bias_is_an_error_as_for_a_float_layer():
    with pytest.raises(ValueError, match="bias is on meta, but must be on cpu"):
        F.linear(torch.ones(2, 8), Int8Weight.from_float(torch.ones(4, 8)), torch.ones(4, device="meta"))


def test_a_model_on_the_meta_device_still_runs_and_steps():
    weight = Int8Weight.from_float(torch.ones(4, 8)).to("meta")
    param = nn.Parameter(torch.ones(64, 8, device="meta"))
    F.linear(param, weight).sum().backward()
    (optimizer := AdamW8bit([param])).step()
    assert optimizer.state[param]["step"] == 1 and optimizer.state[param]["exp_avg"].is_meta


def test_tangents_pass_through_a_layer_as_gradients_do():
    weight, (x, tangent) = Int8Weight.from_float(torch.randn(4, 8), input_scale=0.05), torch.randn(2, 3, 8).unbind()
    x, tangent = x.clone(), 1e-4 * tangent
    expected = F.linear(x, weight), F.linear(tangent, weight.dequantize())
    with forward_ad.dual_level():
        assert_close(
            tuple(forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, tangent), weight))),
            expected,
            rtol=1e-5,
            atol=0,
        )
    assert_close(torch.func.jvp(lambda x: F.linear(x, weight), (x,), (tangent,)), expected, rtol=1e-5, atol=0)
