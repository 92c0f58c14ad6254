"""Optimizers and checkpoints on a device: results against the CPU's, host syncs, launches and the bytes copied."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

import qtensor
from qtensor import AdamW8bit, AsyncCheckpointer, HostMirror, Lion8bit, Muon8bit, SGD8bit, fuse_, step_in_backward
from qtensor.distributed.dtensor import local
from qtensor.kernels import blocks, reference
from qtensor.tensors.base import as_dense
from tests.accelerator.usage import allocated_bytes, measure, no_syncs
from tests.optim.helpers import gradient, parameters

OPTIMIZERS = {
    "adamw": AdamW8bit,
    "fused amsgrad": partial(AdamW8bit, fused=True, amsgrad=True),
    "sgd": partial(SGD8bit, momentum=0.9),
    "dampened sgd": partial(SGD8bit, momentum=0.9, dampening=0.5),
    "lion": Lion8bit,
    "muon": partial(Muon8bit, ns_steps=4),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def network(dtype=torch.float32):
    """One weight with 8-bit state, one with fp32 state, and a buffer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 3, bias=False)).to(dtype)
    model.register_buffer("statistics", torch.randn(3))
    return model


def offloaded(mesh, **options):
    model = network()
    for module in (*model, model):
        fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy(), **options)
    return model


def inputs(step, device="mock", dtype=torch.float32):
    return torch.randn(4, 64, generator=torch.Generator().manual_seed(step)).to(device, dtype)


def train(model, optimizer, batches, before_step=lambda: None):
    for batch in batches:
        model(batch).square().sum().backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    return [local(param).detach().cpu() for param in model.parameters()]


def state_of(optimizer):
    states = optimizer.state.values()
    return [{key: as_dense(local(value)).cpu() for key, value in state.items()} for state in states]


def assert_equal(ours, theirs):
    assert_close(ours, theirs, rtol=0, atol=0)


@every_optimizer
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, None), (torch.float16, None), (torch.bfloat16, 24)])
def test_a_step_has_the_cpus_bits_and_neither_waits_nor_copies(make, dtype, bits, monkeypatch):
    monkeypatch.setenv("QTENSOR_BACKEND", "reference")
    results = []
    for device in ("cpu", "mock:1"):
        optimizer = make((model := network(dtype).to(device)).parameters(), master_weight_bits=bits)
        batches = [inputs(step, device, dtype) for step in range(3)]
        train(model, optimizer, batches[:2])
        with no_syncs() as usage:
            train(model, optimizer, batches[2:])
        assert (usage.uploaded, usage.downloaded, usage.between_devices) == (0, 0, 0)
        masters = qtensor.master_state_dict(model, optimizer)
        results.append(({name: value.cpu() for name, value in masters.items()}, state_of(optimizer)))
    assert_equal(*results)


def test_master_weights_load_from_the_host():
    expected, model = network().state_dict(), network(torch.bfloat16).to("mock")
    qtensor.load_master_state_dict(model, optimizer := AdamW8bit(model.parameters(), master_weight_bits=32), expected)
    with no_syncs():
        masters = qtensor.master_state_dict(model, optimizer)
    assert_close(masters["0.weight"].cpu(), expected["0.weight"], rtol=2**-22, atol=0)


def overflow_every_other_step(model, step):
    return model(inputs(step, dtype=model[0].weight.dtype)).float().square().sum() * (1 if step % 2 else torch.inf)


@every_optimizer
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_grad_scaler_unscales_gradients_and_skips_steps_without_waiting(make, unscales_first):
    model, unscaled = (network().to("mock") for _ in range(2))
    optimizer, expected, scaler = make(model.parameters()), make(unscaled.parameters()), torch.amp.GradScaler("mock")
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(overflow_every_other_step(model, step)).backward()
        with no_syncs() if step > 2 else measure():
            if unscales_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    train(unscaled, expected, [inputs(1), inputs(3)])
    unscaled(inputs(5)).square().sum().backward()
    expected.step()
    assert_equal((weights(model), state_of(optimizer)), (weights(unscaled), state_of(expected)))
    assert_equal(model[0].weight.grad.cpu(), unscaled[0].weight.grad.cpu())
    assert not optimizer._step_supports_amp_scaling  # or Lightning would refuse to clip


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("offloads", [False, True])
def test_a_grad_scaler_skips_sharded_steps(name, offloads, mesh):
    model, unscaled = (offloaded(mesh) if offloads else fully_shard(network(), mesh=mesh) for _ in range(2))
    optimizer, scaler = OPTIMIZERS[name](model.parameters()), torch.amp.GradScaler("mock")
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(overflow_every_other_step(model, step)).backward()
        with no_syncs() if step and not offloads else measure():
            scaler.step(optimizer)
        scaler.update()
    train(unscaled, OPTIMIZERS[name](unscaled.parameters()), [inputs(1), inputs(3)])
    assert_equal(weights(model), weights(unscaled))


def test_torch_optim_takes_over_after_a_grad_scaler_without_waiting():
    optimizer, scaler = AdamW8bit((model := network().to("mock")).parameters()), torch.amp.GradScaler("mock")
    scaler.scale(overflow_every_other_step(model, 1)).backward()
    scaler.step(optimizer)
    (stock := torch.optim.AdamW(model.parameters())).load_state_dict(optimizer.state_dict())
    with no_syncs():
        stock.step()
    assert stock.state[model[0].weight]["step"] == 2


def test_with_fused_a_grad_scaler_takes_fp16_parameters():
    model, unscaled = (network(torch.float16).to("mock") for _ in range(2))
    optimizer, scaler = AdamW8bit(model.parameters(), fused=True), torch.amp.GradScaler("mock", init_scale=2.0)
    for step in range(2):
        optimizer.zero_grad()
        scaler.scale(overflow_every_other_step(model, step)).backward()
        with no_syncs() if step else measure():
            scaler.step(optimizer)
        scaler.update(2.0)
    train(unscaled, expected := AdamW8bit(unscaled.parameters()), [inputs(1, dtype=torch.float16)])
    assert_close(state_of(optimizer), state_of(expected), rtol=0.1, atol=1e-3)


@pytest.mark.parametrize("watcher", ["hook", "subclass"])
def test_code_around_a_step_does_not_run_for_a_skipped_one(watcher):
    class Counting(Lion8bit):
        def step(self):
            calls.append(super().step())

    model, scaler, calls = network().to("mock"), torch.amp.GradScaler("mock"), []
    optimizer = (Counting if watcher == "subclass" else Lion8bit)(model.parameters())
    if watcher == "hook":
        optimizer.register_step_post_hook(lambda *_: calls.append(None))
    for step in range(2):
        optimizer.zero_grad()
        scaler.scale(overflow_every_other_step(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert len(calls) == step


def test_a_grad_scaler_leaves_a_mirror_its_counts():
    optimizer, scaler = AdamW8bit((model := network().to("mock")).parameters()), torch.amp.GradScaler("mock")
    mirror = HostMirror((buffer := fuse_(model, optimizer)).handle())
    table = buffer.table()
    scaler.scale(overflow_every_other_step(model, 1)).backward()
    scaler.step(optimizer)
    mirror.copy()
    mirror.wait()
    assert mirror.state_dict()["optim"]["state"]["0.weight"]["step"] == 1 and buffer.table() == table


@pytest.fixture
def accelerate():
    module = pytest.importorskip("accelerate")
    yield module
    module.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("name", ["adamw", "lion"])
def test_accelerate_holds_the_scheduler_back_for_a_skipped_step(name, accelerate):
    accelerator, model = accelerate.Accelerator(), network().to("mock")
    accelerator.scaler = torch.amp.GradScaler("mock")  # as in fp16 on a GPU
    optimizer = OPTIMIZERS[name](model.parameters())
    optimizer, scheduler = accelerator.prepare(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    for step in range(2):
        optimizer.zero_grad()
        accelerator.backward(overflow_every_other_step(model, step))
        optimizer.step()
        scheduler.step()
        assert scheduler.state_dict()["last_epoch"] == step


@every_optimizer
def test_clipping_in_backward_has_the_cpus_bits_and_does_not_wait(make, monkeypatch):
    monkeypatch.setenv("QTENSOR_BACKEND", "reference")
    results = []
    for device in ("cpu", "mock"):
        handle = step_in_backward(optimizer := make((model := network().to(device)).parameters()), max_grad_norm=1.0)
        batches = [inputs(step, device) for step in range(3)]
        train(model, optimizer, batches[:2])
        with no_syncs() as usage:
            train(model, optimizer, batches[2:])
        assert usage.uploaded == usage.downloaded == 0
        results.append((weights(model), handle.grad_norm.cpu()))
    assert_equal(*results)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_model_may_span_devices(in_backward):
    results = []
    for devices in (("mock:0", "mock:0"), ("mock:0", "mock:1")):
        params = [nn.Parameter(each.data.to(at)) for each, at in zip(parameters((64, 64), (7,)), devices, strict=True)]
        optimizer = AdamW8bit(params, fused=True)
        if in_backward:
            step_in_backward(optimizer, max_grad_norm=1.0)
        for step in range(2):
            with no_syncs() if step else measure():
                # In series, or autograd's thread for each device would race to be clipped first.
                (params[0].square().sum().to(devices[1]) * params[1]).square().sum().backward()
                optimizer.step()
        results.append([param.detach().cpu() for param in params])
    assert_equal(*results)


@pytest.mark.parametrize("name", ["adamw", "lion"])
@pytest.mark.parametrize("shape", [(256, 256), (2, 128, 256)])
def test_chunks_bound_the_memory_and_leave_the_bits(name, shape, monkeypatch):
    def step(elements):
        monkeypatch.setattr(blocks, "DEVICE_CHUNK_ELEMENTS", elements)
        param = nn.Parameter(parameters(shape, dtype=torch.bfloat16)[0].data.to("mock"))
        optimizer, param.grad = OPTIMIZERS[name]([param]), gradient(param, 0, 0).to("mock")
        optimizer.step()
        with measure() as usage:
            optimizer.step()
        assert usage.peak_memory < 80 * elements
        return usage.ops.total(), (param.detach().cpu(), state_of(optimizer))

    monkeypatch.setattr(blocks, "CHUNK_ELEMENTS", 2048)  # which is for the CPU alone
    (launches, whole), (_, in_chunks) = step(2**16), step(2**14)
    assert launches < 150
    assert_equal(in_chunks, whole)


def test_a_mirror_downloads_each_byte_once():
    optimizer = AdamW8bit((model := network().to("mock")).parameters(), fused=True)
    mirror = HostMirror((buffer := fuse_(model, optimizer)).handle())
    train(model, optimizer, [inputs(0)])
    expected = weights(model)
    with measure() as usage:
        mirror.copy()
        mirror.wait()
    assert (usage.downloaded, usage.uploaded) == (buffer.nbytes, 0)
    assert_equal([mirror.state_dict()["model"][name] for name, _ in model.named_parameters()], expected)


@every_optimizer
def test_fsdp_steps_its_shards_without_waiting(make, mesh):
    sharded, whole = fully_shard(network(), mesh=mesh), network().to("mock")
    batches = [inputs(step) for step in range(3)]
    train(sharded, optimizer := make(sharded.parameters()), batches[:2])
    with no_syncs() as usage:
        train(sharded, optimizer, batches[2:])
    assert usage.uploaded == usage.downloaded == 0
    train(whole, make(whole.parameters()), batches)
    assert_equal(weights(sharded), weights(whole))


@every_optimizer
@pytest.mark.parametrize("in_backward", [False, True])
def test_the_cpu_kernel_steps_offloaded_shards(make, in_backward, mesh, monkeypatch):
    for kernel in ("adam_step", "momentum_step"):
        monkeypatch.delattr(reference, kernel)
    results = []
    for model, device in ((network(), "cpu"), (offloaded(mesh), "mock")):
        optimizer = make(model.parameters())
        if in_backward:
            step_in_backward(optimizer, max_grad_norm=1.0)
        clip = partial(nn.utils.clip_grad_norm_, [*model.parameters()], 1.0)
        fuse_(model, optimizer)  # before FSDP2's first forward pass, which pins whatever is not pinned
        train(model, optimizer, [inputs(step, device) for step in range(3)], (lambda: None) if in_backward else clip)
        results.append((weights(model), state_of(optimizer)))
    assert_equal(*results)
    assert all(local(param).is_pinned() for param in model.parameters())
    assert all(local(value).is_cpu for state in optimizer.state.values() for value in state.values())


@pytest.mark.parametrize(("name", "bytes_each_way"), [("adamw", 0), ("muon", 2)])
def test_an_offloaded_step_uses_the_device_only_to_orthogonalize(name, bytes_each_way, mesh):
    model = offloaded(mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer, count = OPTIMIZERS[name](model.parameters()), sum(param.numel() for param in model.parameters())
    model(inputs(0)).sum().backward()
    before = allocated_bytes()
    with measure() as usage:
        optimizer.step()
    assert usage.uploaded == usage.downloaded == bytes_each_way * count
    assert bool(usage.ops["addmm"]) == (name == "muon") and allocated_bytes() == before


def test_an_int8_base_stays_frozen_and_pinned_when_it_is_offloaded(mesh):
    model = network()
    qtensor.quantize_(model[0], qtensor.Int8DynamicConfig())
    fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy())
    fuse_(model, optimizer := AdamW8bit(model.parameters()), trainable_only=True)
    train(model, optimizer, [inputs(0)])
    assert [*optimizer.state] == [model[1].weight] and local(model[0].weight).codes.is_pinned()


def test_a_mirror_refuses_to_leave_pinned_weights_out(mesh):
    optimizer = AdamW8bit((model := offloaded(mesh)).parameters())
    with pytest.raises(ValueError, match=r"model\.0\.weight is in pinned memory.*include_model=False"):
        fuse_(model, optimizer).handle()
    assert HostMirror(fuse_(model, optimizer, include_model=False).handle()).nbytes


def test_a_run_resumes_across_placements(mesh, tmp_path):
    def start(model):
        return model, Muon8bit(model[0].parameters()), AdamW8bit(model[1].parameters(), fused=True)

    def advance(step, model, *optimizers):
        model(inputs(step)).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def values(model, *optimizers):
        return copy.deepcopy((weights(model), model.statistics.cpu(), *map(state_of, optimizers)))

    makers = {
        "resident": lambda: network().to("mock"),
        "sharded": lambda: fully_shard(network(), mesh=mesh),
        "offloaded": lambda: offloaded(mesh),
    }
    for name in ("resident", "offloaded"):
        run = start(makers[name]())
        with AsyncCheckpointer(buffer := fuse_(*run)) as checkpointer:
            run[0].statistics.add_(1)
            advance(0, *run)
            saved = values(*run)
            with measure() as usage:
                checkpointer.save(tmp_path / name).result()
        assert usage.uploaded == 0 and usage.downloaded == (buffer.nbytes if name == "resident" else 256)
        advance(1, *run)
        for other, make in makers.items():
            resumed = start(make())
            buffer = fuse_(*resumed) if other == name else None
            qtensor.resume(tmp_path / name, *resumed)
            assert_equal(values(*resumed), saved)
            advance(1, *resumed)
            assert_close(weights(resumed[0]), weights(run[0]), rtol=0, atol=0 if other == name else 1e-4)
        assert all(local(param).is_pinned() for param in resumed[0].parameters())
