"""Triton-specific behaviour, and the public API on that backend. These need a GPU or TRITON_INTERPRET=1."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qtensor
from qtensor.kernels import reference
from tests.kernels.adam_cases import OPTIONS, VARIANTS, adam_tensors, with_scalars_on_device

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("device")

every_mode = pytest.mark.parametrize("mode", [{"input_scale": 0.03, "zero_point": 7}, {}], ids=["static", "dynamic"])


def int8_layer(mode):
    layer = nn.Linear(96, 40, dtype=torch.bfloat16).requires_grad_(False)
    weight = qtensor.Int8Weight.from_float(layer.weight, smoothing=torch.rand(96) + 0.5, **mode)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def on_the_reference():
    return mock.patch.dict("os.environ", QTENSOR_BACKEND="reference")


def test_launches_do_not_grow_with_the_number_of_parameters(backend):
    batch = [adam_tensors(VARIANTS["fp32"], (1, 16), torch.Generator()) for _ in range(40)]
    with mock.patch.object(backend.module.step_plan, "bind", wraps=backend.module.step_plan.bind) as bind:
        _, (stepped, _) = backend.run_in_place("adam_step", batch, OPTIONS)
    assert bind.call_count == 1
    assert not any(torch.equal(after.param, before.param) for after, before in zip(stepped, batch, strict=True))


def test_the_lr_and_the_step_count_may_be_on_the_device(backend):
    if backend.device == "cuda":
        pytest.skip("there the conformance suite puts them on the device")
    tensors = adam_tensors(VARIANTS["fp32"], (2, 64), torch.Generator(), step=3)
    expected = copy.deepcopy(tensors)
    reference.adam_step([expected], OPTIONS)
    backend.module.adam_step(*with_scalars_on_device(tensors, OPTIONS))
    assert_close(tensors.param, expected.param, rtol=1e-6, atol=1e-7)


def test_the_optimizer_steps_as_on_the_reference(device):
    def train(params, device):
        params = [nn.Parameter(param.to(device, copy=True)) for param in params]
        optimizer = qtensor.AdamW8bit(params, lr=0.01)
        for _ in range(3):
            for param in params:
                param.grad = param.detach().cos()
            optimizer.step()
        assert isinstance(optimizer.state[params[0]]["exp_avg"], qtensor.OptimState8bit)
        return [param.detach().cpu() for param in params]

    params = [torch.randn(16, 256), torch.randn(7)]
    with on_the_reference():
        expected = train(params, "cpu")
    assert_close(train(params, device), expected, rtol=0, atol=2e-4)  # the weights move by 0.03


@every_mode
def test_an_int8_layer_gives_the_references_bits_eagerly_and_compiled(device, mode):
    layer, x = int8_layer(mode), torch.randn(2, 5, 96, dtype=torch.bfloat16)
    with on_the_reference():
        expected = layer(x)
    layer, x = copy.deepcopy(layer).to(device), x.to(device)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert torch.equal(layer(x).cpu(), expected)
    assert torch.equal(compiled(x).cpu(), expected)


@pytest.mark.parametrize("rotate", [False, True])
def test_a_calibrated_model_gives_the_references_bits(device, rotate):
    model, x = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)), torch.randn(4, 64)
    with on_the_reference(), torch.no_grad():
        qtensor.quantize_(model, qtensor.Int8StaticConfig(calibration=[x], rotate=rotate))
        expected = model(x)
    assert all(isinstance(layer.weight, qtensor.Int8Weight) for layer in model[::2])
    with torch.no_grad():
        assert torch.equal(model.to(device)(x.to(device)).cpu(), expected)


@pytest.mark.parametrize("found_inf", [0.0, 1.0])
def test_the_step_unscales_gradients_or_is_skipped_on_the_device(backend, found_inf):
    tensors = adam_tensors(VARIANTS["fp32"], (2, 64), torch.Generator())
    expected = copy.deepcopy(tensors)
    if not found_inf:
        reference.adam_step([expected], OPTIONS)
    options = OPTIONS._replace(grad_scale=torch.tensor(1024.0), found_inf=torch.tensor(found_inf))
    _, ((actual,), _) = backend.run_in_place("adam_step", [tensors._replace(grad=1024 * tensors.grad)], options)
    assert_close([actual.param, actual.scales], [expected.param, expected.scales], rtol=1e-5, atol=1e-7)
