"""Runs that share a folder, or a process's memory, leave each other alone."""

import concurrent.futures
import os
import shutil
from pathlib import Path

import torch
from torch import nn

from qtensor import AdamW8bit, HostMirror, fuse_, latest_checkpoint, resume
from qtensor.checkpoint.async_save import writer
from qtensor.checkpoint.async_save.locks import RunLock
from qtensor.checkpoint.async_save.origin import Origin
from qtensor.checkpoint.async_save.snapshot import Snapshotter
from tests.checkpoint.helpers import build, names_in, save_in_process, shard, stock_load, train


def launch(parent, names, *, start=None, weights_only=False, keep=2):
    model = nn.Linear(2, 2)
    optimizer = AdamW8bit(model.parameters())
    if start:
        resume(start, model, *([] if weights_only else [optimizer]))
    buffer = fuse_(model, optimizer)
    for name in names.split():
        save_in_process(buffer, parent / name, keep=keep, pin=name == "best")
    return " ".join(names_in(parent))


def test_keep_deletes_only_this_runs_checkpoints_also_after_a_resume(tmp_path):
    assert launch(tmp_path, "a1") == "a1"
    assert launch(tmp_path, "b1 b2 b3") == "a1 b2 b3"
    assert launch(tmp_path, "b4", start=tmp_path) == "a1 b3 b4"
    assert launch(tmp_path, "b5 b6", start=tmp_path) == "a1 b5 b6"


def test_branches_and_fine_tunes_are_runs_of_their_own(tmp_path):
    launch(tmp_path, "best")
    launch(tmp_path, "a1", start=tmp_path / "best")
    assert launch(tmp_path, "b1 b2", start=tmp_path / "best", keep=1) == "a1 b2 best"
    assert launch(tmp_path, "c1 c2", start=tmp_path / "a1", weights_only=True, keep=1) == "a1 b2 best c2"


def test_a_branch_spares_what_its_trunk_saved_later(tmp_path):
    launch(tmp_path, "a1 a2 a3", keep=3)
    assert launch(tmp_path, "b1", start=tmp_path / "a2", keep=1) == "a3 b1"
    assert launch(tmp_path, "b2", start=tmp_path, keep=1) == "a3 b2"


def save_two_runs(parent):
    for seed, name in enumerate(["own", "other"]):
        run = build(seed=seed)
        train(*run, range(1))
        save_in_process(fuse_(*run), parent / name)


def go_on_after_a_stock_load(parent, wrap=None, *, loads=True):
    run = build(wrap=wrap)
    buffer = fuse_(*run)
    origin = Origin(buffer._state)  # before the load, as under torchtitan
    if loads:
        stock_load(parent / "own", *run)
    train(*run, range(1))
    origin.continue_run(parent)
    save_in_process(buffer, parent / ("next" if loads else "fresh"), keep=1)


def test_keep_goes_on_after_a_stock_load_at_another_world_size_but_not_in_a_repeat_of_the_run(ranks, tmp_path):
    save_two_runs(tmp_path)
    go_on_after_a_stock_load(tmp_path, loads=False)
    assert names_in(tmp_path) == ["fresh", "other", "own"]
    shutil.rmtree(tmp_path / "fresh")
    ranks.run(2, go_on_after_a_stock_load, tmp_path, shard)
    assert names_in(tmp_path) == ["next", "other"]


def test_a_checkpoint_can_be_pinned_and_unpinned_afterwards(tmp_path):
    launch(tmp_path, "best 1 2")
    (tmp_path / "1" / "pinned").touch()
    (tmp_path / "best" / "pinned").unlink()
    assert launch(tmp_path, "3 4", start=tmp_path) == "1 3 4"


def test_a_released_checkpoint_is_deleted_only_by_a_run_that_resumed_from_it(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "golden" / "v2", tmp_path, dirs_exist_ok=True)
    assert launch(tmp_path, "a", keep=1) == "a checkpoint-v2"
    resume(tmp_path / "checkpoint-v2", model := nn.Linear(2, 1, bias=False))
    save_in_process(fuse_(model), tmp_path / "b", keep=1)
    assert names_in(tmp_path) == ["a", "b"]


def take_lock(folder):
    try:
        RunLock.shared(folder).release()
    except FileExistsError as error:
        return str(error)


def test_a_second_writer_is_refused_until_the_first_has_left(ranks, tmp_path):
    with RunLock(tmp_path) as lock:
        assert RunLock.shared(tmp_path) is lock
        assert "Another run is saving" in ranks.run(1, take_lock, tmp_path)[0]
    assert ranks.run(1, take_lock, tmp_path) == [None] and not names_in(tmp_path)


def test_a_save_whose_trainer_has_died_is_discarded(tmp_path):
    snapshotter = Snapshotter(fuse_(nn.Linear(2, 2)))
    assert "trainer has died" in str(writer.write(snapshotter.take(tmp_path / "a", None, None), lambda: False))
    assert not names_in(tmp_path)


def test_a_restarted_job_sees_a_save_that_was_being_committed_when_its_trainer_died(tmp_path):
    snapshotter, searches = Snapshotter(fuse_(nn.Linear(2, 2))), []

    def die_just_after_the_check():
        searches.append(thread.submit(latest_checkpoint, tmp_path))
        concurrent.futures.wait(searches, timeout=0.1)
        return True

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert writer.write(snapshotter.take(tmp_path / "a", None, None), die_just_after_the_check) is None
    assert searches[0].result() == tmp_path / "a"


def forked(action, meanwhile=lambda: None):
    """Fork, run `meanwhile` here, and then return whether `action` holds in the child."""
    reader, signal = os.pipe()
    if not (child := os.fork()):
        try:
            os._exit(not (os.read(reader, 1) and action()))
        finally:
            os._exit(2)
    meanwhile()
    os.write(signal, b".")
    os.close(reader), os.close(signal)
    return os.waitpid(child, 0)[1] == 0


def fork_fused_models(folder):
    def fused(prepare=lambda model: model):
        model = prepare(nn.ParameterDict({"x": torch.ones(3)}))
        return model, fuse_(model)

    def load():
        model.load_state_dict({"x": torch.zeros(3)})
        mirror = HostMirror(buffer.handle())
        mirror.copy()
        return not mirror.state_dict()["model"]["x"].any()

    model, buffer = fused()
    assert forked(load) and model["x"].eq(1).all()
    assert forked(lambda: model["x"].eq(1).all(), meanwhile=lambda: model["x"].data.fill_(2))
    buffer.handle()
    assert forked(load) and model["x"].eq(2).all()
    model, buffer = fused(nn.Module.share_memory)
    assert forked(load) and model["x"].eq(0).all()

    with RunLock(folder):
        assert forked(lambda: take_lock(folder))


def test_a_forked_child_shares_a_fused_model_only_if_it_would_share_a_plain_one(ranks, tmp_path):
    ranks.run(1, fork_fused_models, tmp_path)
