"""The accelerator paths: their logic on CPU memory, and the real thing where there is a GPU."""

import multiprocessing
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

from qtensor import AdamW8bit, AsyncCheckpointer, HostMirror, fuse_
from qtensor.checkpoint.async_save import writer
from qtensor.checkpoint.async_save.snapshot import Snapshotter
from qtensor.checkpoint.buffer import mirror as mirror_module
from qtensor.checkpoint.buffer.allocation import Allocation, CudaExport
from tests.checkpoint.helpers import (
    Lora,
    Net,
    assert_same,
    backward,
    build,
    copy_threads_blocked,
    is_in_buffer,
    saved_state,
    state_of,
    train,
    values_in,
)


@pytest.fixture
def via_host(monkeypatch):
    """Fill CPU allocations as an accelerator's are. Functions added to the list run while the device is empty."""
    while_empty = []
    monkeypatch.setattr(Allocation, "move_in", Allocation._move_in_via_host)
    monkeypatch.setattr(torch.cpu, "empty_cache", lambda: [action() for action in while_empty], raising=False)
    return while_empty


@pytest.mark.parametrize("model", [Net, Lora])
def test_fusing_via_the_host_frees_the_old_tensors_first(model, via_host):
    plain, fused = build(model=model), build(model=model)
    train(*plain, range(2))
    train(*fused, [0])
    backward(fused[0], 1)
    old, freed = torch.multiprocessing.reductions.StorageWeakRef(fused[0].embedding.weight.untyped_storage()), []
    via_host.append(lambda: freed.append(old.expired()))
    buffer = fuse_(*fused)
    fused[1].step()
    assert freed == [True] and all(is_in_buffer(buffer, param) for param in fused[0].parameters())
    assert_same(state_of(*fused), state_of(*plain))


def test_running_out_of_device_memory_while_fusing_loses_nothing(via_host):
    def fail():
        raise torch.OutOfMemoryError

    via_host.append(fail)
    plain, refused = build(), build()
    train(*plain, range(2))
    train(*refused, [0])
    with pytest.raises(torch.OutOfMemoryError):
        fuse_(*refused)
    train(*refused, [1])
    assert_same(state_of(*refused), state_of(*plain))


def renormalizing():
    model = Net()
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    model.embedding.max_norm = 0.5
    return model


def test_what_a_forward_pass_changes_is_copied_first_and_the_step_waits_for_the_rest(tmp_path):
    run = build(model=renormalizing)
    buffer = fuse_(*run)
    snapshotter = Snapshotter(buffer)
    buffer._storage.extents = [extent._replace(device=torch.device("cuda", 0)) for extent in buffer._storage.extents]
    train(*run, [0])
    expected, mirrored = state_of(*run), snapshotter.mirror.state_dict()["model"]
    with copy_threads_blocked(snapshotter.mirror):
        job = snapshotter.take(tmp_path / "a", None, None)
        assert not mirrored["hidden.weight"].any()
        train(*run, [1])
    assert writer.write(job) is None
    assert_same(saved_state(tmp_path / "a", model=renormalizing), expected)


@pytest.mark.parametrize("waits", [True, False])
def test_a_write_to_weights_that_are_still_being_copied_is_noticed(waits, tmp_path):
    run = build()
    buffer = fuse_(*run)
    snapshotter = Snapshotter(buffer)
    buffer._storage.extents = [extent._replace(device=torch.device("cuda", 0)) for extent in buffer._storage.extents]
    with copy_threads_blocked(snapshotter.mirror):
        snapshotter.take(tmp_path / "a", None, None)
        if waits:
            buffer.wait_for_copies()
        run[0].hidden.weight.data.mul_(0.5)
        assert snapshotter.finish() == waits


def test_a_mirror_that_cannot_be_pinned_warns_once_and_takes_the_pending_error(monkeypatch):
    model = nn.ParameterDict({"x": torch.arange(4.0)})
    buffer, launch = fuse_(model), mock.Mock(side_effect=RuntimeError("CUDA error: out of memory"))
    monkeypatch.setattr(mirror_module, "_PINNING_DEVICES", ("cpu",))
    monkeypatch.setattr(torch.cuda, "cudart", lambda: mock.Mock(cudaHostRegister=lambda *_: 2))
    with mock.patch.object(torch, "ones", launch), pytest.warns(RuntimeWarning, match="cannot pin") as warned:
        mirror = HostMirror(buffer.handle())
        mirror.attach(buffer.handle())
    mirror.copy()
    assert len(warned) == launch.call_count == 1 and not mirror._pinned
    assert mirror.state_dict()["model"]["x"].tolist() == [0, 1, 2, 3]


def test_refused_ipc_is_named_on_both_sides(monkeypatch):
    refuse = mock.Mock(side_effect=RuntimeError("pidfd_getfd: Operation not permitted"))
    monkeypatch.setattr("qtensor.checkpoint.buffer.allocation.reduce_tensor", refuse)
    with pytest.raises(RuntimeError, match=r"not permitted.*Make the HostMirror in the buffer's own process"):
        pickle.dumps(CudaExport(memory := torch.zeros(1)))
    buffer = fuse_(nn.ParameterDict({"x": memory}))
    extents = [extent._replace(device=torch.device("cuda", 0)) for extent in buffer.handle().extents]
    with pytest.raises(RuntimeError, match=r"on cuda:0.*not permitted.*expandable_segments"):
        HostMirror(buffer.handle()._replace(owner=(0, ""), extents=extents, exports=[refuse]))


def test_tensors_on_mps_are_refused_before_anything_moves(monkeypatch):
    model = nn.Linear(2, 2)
    address = model.weight.data_ptr()
    monkeypatch.setattr(torch.Tensor, "is_mps", property(lambda tensor: tensor.ndim == 1), raising=False)
    with pytest.raises(ValueError, match=r"bias.*is on MPS"):
        fuse_(model)
    assert model.weight.data_ptr() == address


def keep_the_gpu_busy():
    torch.cuda._sleep(200_000_000)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [AdamW8bit, torch.optim.AdamW])
def test_a_save_on_a_gpu_holds_its_own_step_and_loads_on_the_cpu(optimizer, tmp_path):
    plain, fused = build(optimizer, device="cuda"), build(optimizer, device="cuda")
    with AsyncCheckpointer(fuse_(*fused)) as checkpointer:
        keep_the_gpu_busy()
        train(*fused, range(2))
        future = checkpointer.save(tmp_path / "a")
        train(*fused, range(2, 4))
    train(*plain, range(2))
    assert_same(saved_state(future.result(), optimizer), state_of(*plain))


@pytest.mark.gpu
def test_fusing_on_a_gpu_never_holds_two_copies():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))).cuda()
    optimizer = AdamW8bit(model.parameters())
    optimizer._initialize_state()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    buffer = fuse_(model, optimizer)
    assert torch.cuda.max_memory_allocated() - before < 0.1 * buffer.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("can_pin", [True, False], ids=["as on CUDA", "as on XPU and NPU"])
def test_a_gpu_mirror_waits_for_queued_work_and_restores_the_stream(can_pin, monkeypatch):
    if not can_pin:
        monkeypatch.setattr(mirror_module, "_PINNING_DEVICES", ())
    model = nn.ParameterDict({"x": torch.zeros(2**24, device="cuda")})
    buffer = fuse_(model)
    mirror, stream = HostMirror(buffer.handle()), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), copy_threads_blocked(mirror):
        keep_the_gpu_busy()
        model["x"].data.fill_(3)
        mirror.copy()
        copied = mirror.state_dict()["model"]["x"]
        assert torch.cuda.current_stream() == stream
    assert copied.eq(3).all() and mirror._bytes.is_pinned() == can_pin


def mirrored_weight(handle):
    mirror = HostMirror(handle)
    mirror.copy()
    return values_in(mirror.state_dict())["model.hidden.weight"].tolist()


@pytest.mark.gpu
def test_another_process_attaches_to_a_gpu_buffer_before_and_after_a_rebuild():
    model, optimizer = build(device="cuda")
    buffer = fuse_(model, optimizer)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for dtype in (torch.float32, torch.bfloat16):
            train(model.to(dtype), optimizer, [0])
            handle = buffer.handle()
            torch.cuda.synchronize()
            assert pool.apply(mirrored_weight, (handle,)) == model.hidden.weight.tolist()
