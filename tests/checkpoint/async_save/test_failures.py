"""Each failure is reported, leaves the latest checkpoint complete and correct, and leaks nothing."""

import contextlib
import ctypes
import errno
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from qtensor import AsyncCheckpointer, fuse_, latest_checkpoint
from tests.checkpoint.helpers import (
    Net,
    assert_same,
    build,
    file_size_limit,
    is_running,
    names_in,
    saved_state,
    shard,
    shared_files,
    state_of,
    train,
    wait_until,
)

SEEDS = range(int(os.environ.get("QTENSOR_KILL_SEEDS", "2")))  # raise it for a soak test


def large_model():
    """Build a model that is slow enough to write for a kill to land in the middle."""
    model = Net()
    model.register_buffer("padding", torch.arange(2**22))
    return model


def state_after(steps):
    run = build(model=large_model)
    train(*run, range(steps))
    return state_of(*run)


def save_then_kill(run, checkpointer, parent, seed, *victims):
    """Save step 1, then kill at a random point of the save of step 2. Return that save's future."""
    train(*run, [0])
    checkpointer.save(parent / "0").result()
    start = time.monotonic()
    checkpointer.save(parent / "1").result()
    duration = time.monotonic() - start
    train(*run, [1])
    future = checkpointer.save(parent / "2")
    time.sleep(random.Random(seed).random() * duration * 0.8)
    for victim in victims:
        os.kill(victim, signal.SIGKILL)
    return future


@contextlib.contextmanager
def processes(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["qtensor", "torch._dynamo"])
    started = [context.Process(target=function, args=args) for args in arguments]
    try:
        for process in started:
            process.start()
        for process in started:
            process.join(170)
        yield [process.exitcode for process in started]
    finally:
        for process in started:
            process.kill()


def test_a_killed_worker_fails_its_save_and_is_replaced(tmp_path):
    run = build(model=large_model)
    buffer = fuse_(*run)
    files, workers = shared_files(), []
    with AsyncCheckpointer(buffer, keep=1) as checkpointer:
        for seed in SEEDS:
            parent = tmp_path / str(seed)
            checkpointer.save(parent / "start").result()
            workers.append(checkpointer._worker.process.pid)
            twin = build(model=large_model)
            train(*twin, [0, 1] * seed + [0])
            expected = {"1": state_of(*twin)}
            error = save_then_kill(run, checkpointer, parent, seed, workers[-1]).exception()
            expected["2"] = state_of(*run)
            latest = latest_checkpoint(parent)
            assert "worker died with exit code -9" in str(error) or (error is None and latest.name == "2")
            assert_same(saved_state(latest, model=large_model), expected[latest.name])
            wait_until(lambda: checkpointer._worker.process.poll() is not None)
        checkpointer.save(parent / "end").result()
        workers.append(checkpointer._worker.process.pid)
    assert names_in(parent) == ["end"]
    assert not any(map(is_running, workers)) and shared_files() <= files


def killed_trainer(parent, seed):
    run = build(model=large_model)
    checkpointer = AsyncCheckpointer(fuse_(*run), keep=1)
    (parent / "worker").write_text(str(checkpointer._worker.process.pid))
    if os.fork() == 0:  # like a DataLoader's worker, it holds the trainer's end of the pipe open
        wait_until(lambda: not is_running(checkpointer._worker.process.pid))
        os._exit(0)
    save_then_kill(run, checkpointer, parent, seed, os.getpid())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_killed_trainer_stops_its_worker_and_leaves_a_complete_checkpoint(seed, tmp_path):
    with processes(killed_trainer, (tmp_path, seed)) as exit_codes:
        assert exit_codes == [-signal.SIGKILL]
    wait_until(lambda: not is_running((tmp_path / "worker").read_text()))
    latest = latest_checkpoint(tmp_path)
    assert_same(saved_state(latest, model=large_model), state_after({"1": 1, "2": 2}[latest.name]))


def save_and_kill_a_rank(parent, seed, port, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2)
    run = build(model=large_model, wrap=shard)
    checkpointer = AsyncCheckpointer(fuse_(*run), keep=1)
    (parent / f"worker-{rank}").write_text(str(checkpointer._worker.process.pid))
    twin = build(model=large_model, wrap=shard)
    for step in range(2):
        train(*twin, [step])
        torch.save(state_of(*twin), parent / f"expected-{step + 1}-{rank}")
    victims = (checkpointer._worker.process.pid, os.getpid()) if rank == seed % 2 else ()  # as when a machine is lost
    future = save_then_kill(run, checkpointer, parent, seed, *victims)
    # A late kill lets that save finish, and then the next one fails.
    error = future.exception() or checkpointer.save(parent / "3").exception()
    assert "make a new AsyncCheckpointer" in str(error)
    checkpointer.close()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_killed_rank_fails_the_others_save_and_leaves_a_complete_checkpoint(seed, tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # as torchrun's agent holds one
    with processes(save_and_kill_a_rank, *((tmp_path, seed, store.port, rank) for rank in range(2))) as exit_codes:
        assert exit_codes[seed % 2] == -signal.SIGKILL and exit_codes[1 - seed % 2] == 0
    wait_until(lambda: not any(is_running(path.read_text()) for path in tmp_path.glob("worker-*")))
    latest = latest_checkpoint(tmp_path)
    expected = torch.load(tmp_path / f"expected-{latest.name}-0", weights_only=True)
    assert_same(saved_state(latest, model=large_model), expected)


def failing_saves(parent):
    if os.geteuid() == 0:
        drop_from_children, override_permissions = 24, 1  # PR_CAPBSET_DROP and CAP_DAC_OVERRIDE
        assert ctypes.CDLL(None).prctl(drop_from_children, override_permissions, 0, 0, 0) == 0
    run = build(model=large_model)
    with AsyncCheckpointer(fuse_(*run), keep=1) as checkpointer:
        train(*run, [0])
        checkpointer.save(parent / "1").result()
        train(*run, [1])

        for room in (0, 5000, 2**20):
            with file_size_limit(room, checkpointer._worker.process.pid):
                error = checkpointer.save(parent / "full").exception()
            assert error.errno == errno.EFBIG and "Cannot save" in str(error)

        parent.chmod(0o500)
        error = checkpointer.save(parent / "locked").exception()
        parent.chmod(0o700)
        assert isinstance(error, PermissionError) and "locked" in str(error)

        with pytest.raises(OSError, match="bytes of shared memory"), file_size_limit(4096):
            checkpointer.save(parent / "short", extra={"large": torch.zeros(10_000)})

        assert names_in(parent) == ["1"]
        checkpointer.save(parent.parent / "after" / "2").result()


def test_a_full_disk_an_unwritable_folder_and_a_memory_shortage_each_fail_one_save_only(tmp_path):
    with processes(failing_saves, (tmp_path / "run",)) as exit_codes:
        assert exit_codes == [0]
    assert_same(saved_state(latest_checkpoint(tmp_path / "run"), model=large_model), state_after(1))
    assert_same(saved_state(latest_checkpoint(tmp_path / "after"), model=large_model), state_after(2))


def children():
    tasks = os.listdir("/proc/self/task")
    return {pid for task in tasks for pid in Path(f"/proc/self/task/{task}/children").read_text().split()}


def test_too_little_shared_memory_for_the_mirror_leaves_nothing_behind():
    buffer = fuse_(nn.Linear(64, 64))
    before = children(), shared_files()
    with pytest.raises(OSError, match="shared memory for the host mirror"), file_size_limit(4096):
        AsyncCheckpointer(buffer)
    assert children() <= before[0] and shared_files() <= before[1]
