"""The mock itself behaves as CUDA does, or the other tests here prove nothing."""

import copy

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from tests import tiny_models
from tests.accelerator.usage import measure, no_syncs


def test_training_gives_the_cpus_numbers():
    on_host = torch.nn.Sequential(torch.nn.Conv1d(3, 3, 1), torch.nn.LayerNorm(48), tiny_models.mlp())
    on_device, inputs = copy.deepcopy(on_host).to("mock"), torch.randn(2, 3, 48)
    for model, device in ((on_host, "cpu"), (on_device, "mock")):
        model(inputs.to(device)).square().sum().backward()
        torch.optim.AdamW(model.parameters(), fused=True).step()
    assert all(param.device == torch.device("mock:0") for param in on_device.parameters())
    torch.testing.assert_close(on_device.cpu().state_dict(), on_host.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("other", ["cpu", "mock:1"])
@pytest.mark.parametrize("op", [torch.add, torch.matmul, torch.Tensor.mul_, lambda *pair: torch.cat(pair)])
def test_mixed_devices_are_refused(op, other):
    pair = torch.ones(2, 2, device="mock"), torch.ones(2, 2, device=other)
    for operands in (pair, pair[::-1]):
        with pytest.raises(RuntimeError, match="same device"):
            op(*operands)


def test_the_host_may_give_scalars_and_indices():
    values = torch.arange(4, device="mock:1")
    assert (values * torch.tensor(2))[torch.tensor([3, 1])].tolist() == [6, 2]
    assert values.device == torch.device("mock:1")
    assert (values & 1).tolist() == [0, 1, 0, 1]


def test_autocast_narrows_matmuls_and_widens_softmax():
    model = tiny_models.mlp().to("mock")
    with torch.autocast("mock", torch.bfloat16):
        output = model(torch.ones(48, device="mock"))
        assert (output.dtype, output.softmax(0).dtype) == (torch.bfloat16, torch.float32)
    output.sum().backward()
    assert model[0].weight.grad.dtype == torch.float32


def test_a_generator_serves_its_own_device():
    generator = torch.Generator("mock").manual_seed(1)
    first, second = (torch.rand(4, device="mock", generator=generator) for _ in range(2))
    assert not first.equal(second)
    assert first.equal(torch.rand(4, device="mock", generator=generator.manual_seed(1)))
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(4, device="mock", generator=torch.Generator())


@pytest.mark.parametrize(
    "wait",
    [
        lambda values: values[0].item(),
        lambda values: values.tolist(),
        lambda values: bool(values.any()),
        lambda values: values[values > 0],
        lambda values: values[[0, 1]],
        lambda values: values.unique(),
        lambda values: values.repeat_interleave(values),
        lambda values: values.new_tensor([1]),
        lambda values: torch.accelerator.synchronize(),
        lambda values: torch.accelerator.current_stream().record_event().synchronize(),
    ],
)
def test_each_way_to_wait_for_the_device_is_seen(wait):
    values = torch.arange(4, device="mock")
    with pytest.raises(AssertionError), no_syncs():
        wait(values)


def test_copies_kernels_and_memory_are_counted():
    pinned = torch.ones(256).pin_memory()
    assert pinned[3:].is_pinned() and not torch.ones(256).is_pinned()
    with no_syncs() as usage:
        doubled = pinned.to("mock", non_blocking=True).view(16, 16) * 2
        pinned[:16].copy_(doubled[0].to("mock:1"), non_blocking=True)
    assert (usage.uploaded, usage.between_devices, usage.downloaded, usage.peak_memory) == (1024, 64, 64, 2048)
    assert usage.ops == {"copy_": 3, "mul": 1}
    assert pinned.sum() == 256 + 16


def test_fsdp_offloads_to_pinned_memory(mesh):
    model, inputs = tiny_models.mlp(), torch.randn(4, 48)
    expected = copy.deepcopy(model)
    expected(inputs).sum().backward()
    fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy())
    with measure() as usage:
        model(inputs.to("mock")).sum().backward()
    assert usage.downloaded == sum(param.nbytes for param in expected.parameters())
    assert model[0].weight.to_local().is_pinned()
    torch.testing.assert_close(model[0].weight.grad.to_local(), expected[0].weight.grad)
