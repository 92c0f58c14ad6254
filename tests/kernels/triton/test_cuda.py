"""Streams, devices and CUDA graphs, which only a real GPU can show."""

import copy

import pytest
import torch
from torch import nn

import qtensor

pytestmark = pytest.mark.gpu


def int8_layer(device):
    weight = qtensor.Int8Weight.from_float(torch.randn(256, 512, device=device), input_scale=0.03, zero_point=7)
    return lambda x: nn.functional.linear(x, weight)


def optimizer_with_gradients(device, **options):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape).to(device)) for shape in [(64, 256), (7,)]]
    for param in params:
        param.grad = torch.randn(param.shape).to(device)
    optimizer = qtensor.AdamW8bit(params, **options)
    optimizer.step()
    return params, optimizer


@pytest.mark.parametrize("lr_device", ["cpu", "cuda"])
def test_the_step_and_the_layer_never_synchronize(lr_device):
    params, optimizer = optimizer_with_gradients("cuda", lr=torch.tensor(0.01, device=lr_device))
    layer, x, before = int8_layer("cuda"), torch.randn(100, 512, device="cuda"), copy.deepcopy(params)
    expected = layer(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        output = layer(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(output, expected)
    assert not torch.equal(params[0], before[0])


@pytest.mark.parametrize("tokens", [1, 16, 17, 100])
def test_a_captured_layer_replays_on_new_input(tokens):
    layer, x, graph = int8_layer("cuda"), torch.randn(tokens, 512, device="cuda"), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        output = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(output, layer(x))


def test_a_captured_step_replays_as_eager_steps_under_a_changing_lr():
    lr, graph = torch.tensor(0.01, device="cuda"), torch.cuda.CUDAGraph()
    params, captured = optimizer_with_gradients("cuda", lr=lr, capturable=True)
    expected, eager = optimizer_with_gradients("cuda", lr=lr)
    with torch.cuda.graph(graph):
        captured.step()
    for _ in range(3):
        lr.mul_(0.5)
        graph.replay()
        eager.step()
    assert all(map(torch.equal, params, expected))


def test_kernels_run_on_the_current_stream():
    layer, x = int8_layer("cuda"), torch.randn(4, 512, device="cuda")
    expected, late = layer(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would see zeros
        assert torch.equal(layer(late.copy_(x)), expected)


@pytest.mark.parametrize("tokens", [1, 17])
def test_one_layer_runs_on_several_streams_at_once(tokens):
    layer, inputs, outputs = int8_layer("cuda"), torch.randn(4, tokens, 512, device="cuda"), []
    expected = [layer(x) for x in inputs]
    torch.cuda.synchronize()
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # so that all streams' work is queued before any starts
            outputs.append([layer(x) for _ in range(50)])
    torch.cuda.synchronize()
    assert all(torch.equal(output, wanted) for own, wanted in zip(outputs, expected, strict=True) for output in own)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_tensors_own_device():
    def results(device):
        params, _ = optimizer_with_gradients(device)
        torch.manual_seed(0)
        return [param.cpu() for param in params], int8_layer(device)(torch.ones(4, 512, device=device)).cpu()

    torch.testing.assert_close(results("cuda:1"), results("cuda:0"), rtol=0, atol=0)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("mode", [{"input_scale": 0.03, "zero_point": 7}, {}], ids=["static", "dynamic"])
def test_experts_never_synchronize_and_replay_on_new_offsets(mode):
    weight = qtensor.Int8Weight.from_float(torch.randn(4, 64, 256, device="cuda", dtype=torch.bfloat16), **mode)
    x, graph = torch.randn(40, 256, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    offsets = torch.tensor([10, 20, 30, 40], dtype=torch.int32, device="cuda")
    nn.functional.grouped_mm(x, weight.mT, offs=offsets)
    with torch.cuda.graph(graph):  # in which synchronizing raises
        output = nn.functional.grouped_mm(x, weight.mT, offs=offsets)
    offsets.copy_(torch.tensor([0, 1, 1, 37]))
    graph.replay()
    assert torch.equal(output.cpu(), nn.functional.grouped_mm(x.cpu(), weight.cpu().mT, offs=offsets.cpu()))


def test_a_captured_layer_follows_a_write_to_its_weight():
    first, second = (
        qtensor.Int8Weight.from_float(torch.randn(256, 512, device="cuda"), input_scale=0.03, zero_point=7)
        for _ in range(2)
    )
    x, graph = torch.randn(100, 512, device="cuda"), torch.cuda.CUDAGraph()
    nn.functional.linear(x, first)
    with torch.cuda.graph(graph):
        output = nn.functional.linear(x, first)
    first.copy_(second)
    graph.replay()
    assert torch.equal(output, nn.functional.linear(x, second))


@pytest.mark.filterwarnings("error:qtensor leaves out")
@pytest.mark.parametrize("tokens", [17, 512])
def test_every_candidate_passes_real_tuning(monkeypatch, tokens):
    weight = qtensor.Int8Weight.from_float(torch.randn(1024, 2048, device="cuda"), input_scale=0.03, zero_point=7)
    x = torch.randn(tokens, 2048, device="cuda")
    monkeypatch.setenv("QTENSOR_AUTOTUNE", "1")
    assert torch.equal(nn.functional.linear(x, weight).cpu(), nn.functional.linear(x.cpu(), weight.cpu()))
