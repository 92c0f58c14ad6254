import concurrent.futures
import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import qtensor
from qtensor import AdamW8bit, AsyncCheckpointer, fuse_, latest_checkpoint
from tests.checkpoint.helpers import (
    assert_same,
    build,
    is_running,
    memory_bytes,
    names_in,
    save_in_process,
    saved_state,
    shared_files,
    state_of,
    stock_load,
    train,
)

ROOT = Path(qtensor.__file__).parent.parent


@contextlib.contextmanager
def worker_paused(checkpointer):
    checkpointer._worker.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        checkpointer._worker.process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="module")
def shared():
    """Share one worker between tests, since it takes seconds to start."""
    run = build()
    with AsyncCheckpointer(fuse_(*run), keep=2) as checkpointer:
        yield run, checkpointer


def test_a_delayed_save_holds_only_the_earlier_step(shared, tmp_path):
    run, checkpointer = shared
    train(*run, [0])
    expected = state_of(*run)
    with worker_paused(checkpointer):
        future = checkpointer.save(tmp_path / "a", extra={"step": 1})
        run[1].param_groups[0]["lr"] /= 2
        train(*run, [1])
        assert not future.cancel() and not future.done() and latest_checkpoint(tmp_path) is None
    extra = {"step": 0}
    assert_same(state_of(*stock_load(future.result(), *build(seed=1), extra)), expected)
    assert extra == {"step": 1}


def test_a_second_save_waits_its_turn(shared, tmp_path):
    run, checkpointer = shared
    with concurrent.futures.ThreadPoolExecutor(1) as thread, worker_paused(checkpointer):
        expected = state_of(*run)
        checkpointer.save(tmp_path / "a")
        train(*run, [2])
        second = thread.submit(checkpointer.save, tmp_path / "b")
        assert concurrent.futures.wait([second], timeout=0.2).not_done
    assert second.result().result() == latest_checkpoint(tmp_path) == tmp_path / "b"
    assert_same(saved_state(tmp_path / "a"), expected)
    assert_same(saved_state(tmp_path / "b"), state_of(*run))


def test_a_relative_folder_is_taken_from_the_directory_at_the_time(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert shared[1].save("deep/down/a").result() == latest_checkpoint(tmp_path / "deep" / "down")


def test_an_error_that_was_never_retrieved_is_raised_once_by_the_next_save(shared, tmp_path):
    checkpointer = shared[1]
    (tmp_path / "taken").touch()
    checkpointer.save(tmp_path / "taken")
    with pytest.raises(FileExistsError, match="taken"):
        checkpointer.save(tmp_path / "a")
    checkpointer.save(tmp_path / "b").result()
    assert names_in(tmp_path) == ["a", "b", "taken"]


def test_keep_alone_refuses_a_busy_folder_and_goes_on_after_a_stock_load(tmp_path):
    program = "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], 0), fcntl.LOCK_EX); print(flush=True); input()"
    earlier = build(seed=1)
    train(*earlier, range(1))
    run = stock_load(save_in_process(fuse_(*earlier), tmp_path / "earlier"), *build())
    with AsyncCheckpointer(fuse_(*run), keep=1) as keeping, AsyncCheckpointer(fuse_(*earlier)) as hoarding:
        command = [sys.executable, "-c", program, tmp_path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            other.stdout.readline()
            with pytest.raises(FileExistsError, match="Another run is saving"):
                keeping.save(tmp_path / "a")
            hoarding.save(tmp_path / "b", pin=True).result()
            other.kill()
        keeping.save(tmp_path / "c")
    assert names_in(tmp_path) == ["b", "c"] and "pinned" in names_in(tmp_path / "b")


def test_signals_to_the_whole_job_leave_the_worker_for_a_last_save(shared, tmp_path):
    checkpointer = shared[1]
    checkpointer.save(tmp_path / "a").result()
    worker = checkpointer._worker.process
    worker.send_signal(signal.SIGINT)
    worker.send_signal(signal.SIGTERM)
    assert checkpointer.save(tmp_path / "b").result().is_dir() and worker.poll() is None


def test_the_worker_follows_a_rebuilt_buffer(shared, tmp_path):
    run, checkpointer = shared
    run[0].to(torch.bfloat16)
    train(*run, [3])
    assert_same(saved_state(checkpointer.save(tmp_path / "a").result(), dtype=torch.bfloat16), state_of(*run))


def test_twenty_saves_take_one_mirror_and_closing_raises_the_last_ones_error(tmp_path):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
    buffer = fuse_(model, AdamW8bit(model.parameters()))
    gc.collect()
    gc.disable()
    try:
        files, shared_before = shared_files(), memory_bytes("RssShmem")
        checkpointer = AsyncCheckpointer(buffer, keep=2)
        worker, usage = checkpointer._worker.process.pid, []
        for step in range(20):
            checkpointer.save(tmp_path / f"{step:02}").result()
            usage.append(memory_bytes("VmRSS") + memory_bytes("VmRSS", worker))
        assert memory_bytes("RssShmem") - shared_before < 1.1 * buffer.nbytes
        assert max(usage[2:]) - usage[2] < buffer.nbytes

        checkpointer._worker.process.send_signal(signal.SIGSTOP)
        checkpointer.save(tmp_path / "19")
        threading.Timer(0.1, os.kill, (worker, signal.SIGCONT)).start()
        with pytest.raises(FileExistsError):
            checkpointer.close()
        assert not is_running(worker) and shared_files() == files
    finally:
        gc.enable()
    assert names_in(tmp_path) == ["18", "19"]
    checkpointer.close()
    with pytest.raises(RuntimeError, match="is closed"):
        checkpointer.save(tmp_path / "20")


def test_a_dropped_checkpointer_ends_its_worker():
    worker = AsyncCheckpointer(fuse_(*build()))._worker.process.pid
    assert not is_running(worker)


@pytest.mark.parametrize("keep", [0, -1, 1.5, True])
def test_keep_must_be_a_count(keep):
    with pytest.raises(ValueError, match="Use 1 or more"):
        AsyncCheckpointer(fuse_(*build()), keep=keep)


SCRIPT_WITHOUT_CLOSE = """
import sys, torch, qtensor
print("started", sorted({"numba", "triton", "torchao", "transformers"} & sys.modules.keys()))

class Position:
    pass

checkpointer = qtensor.AsyncCheckpointer(qtensor.fuse_(torch.nn.Linear(2, 2)))
checkpointer.save("a", extra={"position": Position()})
checkpointer.save("a")
"""


def test_a_script_needs_no_file_no_main_guard_and_no_close(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable], input=SCRIPT_WITHOUT_CLOSE, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "started []\n"), done.stderr
    assert latest_checkpoint(tmp_path) == tmp_path / "a"
    assert "A checkpoint was not saved" in done.stderr


def test_the_tutorial_crashes_and_resumes_to_the_same_bits(tmp_path):
    command = [sys.executable, ROOT / "tutorials" / "crash_and_resume.py", "--toy"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert b"killed by SIGKILL" in done.stdout and b"Resuming from step" in done.stdout
    assert b"matches the uninterrupted run, bit for bit" in done.stdout


def test_a_url_is_neither_saved_as_a_local_folder_nor_taken_for_an_empty_run(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="s3://bucket/run/1 is a URL"):
        shared[1].save("s3://bucket/run/1")
    with pytest.raises(ValueError, match="s3://bucket/run is a URL"):
        latest_checkpoint("s3://bucket/run")
    assert not os.listdir()
