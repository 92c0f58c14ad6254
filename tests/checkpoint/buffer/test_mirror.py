import os
import pickle

import pytest
import torch
from torch import nn

from qtensor import HostMirror, OptimState8bit, fuse_
from qtensor.checkpoint.buffer import copy_queue
from tests.checkpoint.helpers import (
    assert_same,
    backward,
    build,
    copy_threads_blocked,
    file_size_limit,
    shared_files,
    state_of,
    train,
    values_in,
)


def tensors_in(state):
    return {name: value for name, value in state.items() if "param_groups" not in name}


@pytest.fixture
def run():
    model, optimizer = build()
    buffer = fuse_(model, optimizer)
    train(model, optimizer, [0])
    return model, optimizer, buffer


def test_the_mirror_keeps_the_state_of_the_moment_of_the_copy(run):
    *pair, buffer = run
    mirror, expected = HostMirror(buffer.handle()), tensors_in(state_of(*pair))
    mirror.copy()
    mirror.wait()
    train(*pair, [1])
    assert_same(values_in(mirror.state_dict()), expected)
    assert isinstance(mirror.state_dict()["optim"]["state"]["hidden.weight"]["exp_avg"], OptimState8bit)


def test_the_state_dict_is_views_that_follow_later_copies_and_outlive_the_mirror(run):
    *pair, buffer = run
    mirror = HostMirror(buffer.handle())
    views = mirror.state_dict()
    mirror.copy()
    mirror.close()
    assert_same(values_in(views), tensors_in(state_of(*pair)))
    with pytest.raises(RuntimeError, match="not attached"):
        mirror.copy()


def test_a_range_copies_those_bytes_alone():
    model = nn.ParameterDict({"x": torch.ones(1000)})
    buffer = fuse_(model)
    mirror = HostMirror(buffer.handle())
    mirror.copy(400, 800)
    assert mirror.state_dict()["model"]["x"].tolist() == [0] * 100 + [1] * 100 + [0] * 800
    for start, stop in [(-1, 4), (8, 4), (0, buffer.nbytes + 1)]:
        with pytest.raises(ValueError, match="not a range"):
            mirror.copy(start, stop)


def test_a_step_that_comes_before_any_chunk_finishes_the_copy_itself(run, monkeypatch):
    model, optimizer, buffer = run
    monkeypatch.setattr(copy_queue, "CHUNK_BYTES", 1000)
    mirror = HostMirror(buffer.handle())
    backward(model, 1)
    expected = tensors_in(state_of(model, optimizer))
    with copy_threads_blocked(mirror):
        for start in range(0, buffer.nbytes, 30_000):
            mirror.copy(start, min(start + 30_000, buffer.nbytes))
        assert not mirror._bytes.any()
        optimizer.step()
    assert_same(values_in(mirror.state_dict()), expected)


def test_a_copy_first_restores_a_reallocated_tensor(run):
    model, _, buffer = run
    mirror = HostMirror(buffer.handle())
    model.norm.running_var = torch.full((64,), 5.0)
    mirror.copy()
    assert mirror.state_dict()["model"]["norm.running_var"].eq(5).all()


def test_after_a_rebuild_the_mirror_refuses_until_it_has_a_fresh_handle(run):
    model, optimizer, buffer = run
    stale = buffer.handle()
    mirror = HostMirror(stale)
    model.to(torch.bfloat16)
    for action in (mirror.copy, lambda: HostMirror(stale)):
        with pytest.raises(RuntimeError, match="fresh"):
            action()
    mirror.attach(buffer.handle())
    mirror.copy()
    assert_same(values_in(mirror.state_dict()), tensors_in(state_of(model, optimizer)))


REMOTE = {}


def copy_remotely(handle):
    if "mirror" not in REMOTE:
        REMOTE["mirror"] = HostMirror(handle)
    elif handle:
        REMOTE["mirror"].attach(handle)
    try:
        REMOTE["mirror"].copy()
    except RuntimeError as error:
        return str(error)
    return values_in(REMOTE["mirror"].state_dict())


def test_another_process_follows_the_buffer_through_handles(run, ranks):
    *pair, buffer = run
    assert len(pickle.dumps(buffer.handle())) < buffer.nbytes / 20
    assert_same(ranks.run(1, copy_remotely, buffer.handle())[0], tensors_in(state_of(*pair)))
    train(*pair, [1])
    assert_same(ranks.run(1, copy_remotely, None)[0], tensors_in(state_of(*pair)))
    pair[0].to(torch.bfloat16)
    fresh = buffer.handle()
    assert "rebuilt" in ranks.run(1, copy_remotely, None)[0]
    assert_same(ranks.run(1, copy_remotely, fresh)[0], tensors_in(state_of(*pair)))


def read_remotely(mirror):
    with pytest.raises(RuntimeError, match="came from another process"):
        mirror.copy()
    return values_in(mirror.state_dict())


@pytest.mark.parametrize("has_memfd", [True, False])
def test_a_pickled_mirror_shares_its_memory(has_memfd, ranks, monkeypatch):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create")
    pair = build()
    buffer = fuse_(*pair)
    mirror = HostMirror(buffer.handle())
    mirror.copy()
    mirror.wait()
    assert len(pickle.dumps(mirror)) < mirror.nbytes / 20
    assert_same(ranks.run(1, read_remotely, mirror)[0], tensors_in(state_of(*pair)))


def test_handles_that_cannot_work_are_explained(run):
    buffer = run[2]
    handle = buffer.handle()
    with pytest.raises(TypeError, match=r"Pass buffer\.handle"):
        HostMirror(buffer)
    with pytest.raises(ValueError, match="version 2"):
        HostMirror(handle._replace(version=2))
    with pytest.raises(RuntimeError, match="in the buffer's own process"):
        HostMirror(handle._replace(owner=(0, "a device without IPC"), exports=[None]))
    orphan = fuse_(nn.Linear(2, 2)).handle()
    with pytest.raises(RuntimeError, match="is gone"):
        HostMirror(orphan)


def test_too_little_shared_memory_is_an_error_that_leaves_none_behind(run):
    before = shared_files()
    with pytest.raises(OSError, match="shared memory for the host mirror"), file_size_limit(4096):
        HostMirror(run[2].handle())
    assert shared_files() <= before
