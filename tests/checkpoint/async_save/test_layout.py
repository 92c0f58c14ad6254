"""torchtitan's layout, and `Stateful` objects in `extra`."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim.lr_scheduler import StepLR

from qtensor import AdamW8bit, AsyncCheckpointer, fuse_, latest_checkpoint
from qtensor.checkpoint.async_save import writer
from qtensor.checkpoint.async_save.snapshot import Snapshotter
from tests.checkpoint.helpers import assert_same, build, names_in, save_in_process, shard, stock_load, train
from tests.checkpoint.pipeline import Pipeline


class Progress:
    def __init__(self, step):
        self.state = {"step": step, "seen": torch.full((2,), step)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def titan_state(run, progress):
    """What torchtitan's checkpoint manager passes to `dcp.save` and `dcp.load`."""
    state = run.state_dict()
    return {**state["model"], "optimizer": state["optim"], "train_state": progress}


def titan_resume(folder, run):
    state = titan_state(run, progress := Progress(0))
    dcp.load(state, checkpoint_id=folder)
    run.load_state_dict({"model": state, "optim": state["optimizer"]})
    return progress.state["step"]


def test_a_torchtitan_folder_describes_what_a_stock_save_of_its_state_does(tmp_path):
    dcp.save(titan_state(Pipeline([[0], [1]]), Progress(1)), checkpoint_id=tmp_path / "stock")
    extra = {"train_state": Progress(1)}
    save_in_process(Pipeline([[0], [1]]).fuse(), tmp_path / "ours", extra=extra, layout="torchtitan")
    stock, ours = (dcp.FileSystemReader(tmp_path / name).read_metadata() for name in ("stock", "ours"))
    assert ours.state_dict_metadata == stock.state_dict_metadata and ours.planner_data == stock.planner_data


def test_a_worker_writes_a_torchtitan_folder_that_resumes_to_the_same_bits(tmp_path):
    run, resumed = Pipeline([[0, 1]]), Pipeline([[0, 1]], seed=1)
    with AsyncCheckpointer(fuse_(run.parts[0], *run.optimizers[0]), layout="torchtitan") as checkpointer:
        run.train(range(2))
        checkpointer.save(tmp_path / "step-2", extra={"train_state": Progress(2)})
        run.train(range(2, 4))
    assert titan_resume(latest_checkpoint(tmp_path), resumed) == 2
    assert_same(resumed.train(range(2, 4)).values(), run.values())


def save_sharded(folder):
    run = Pipeline([[0], [1]], wrap=shard)
    buffer = run.fuse()
    run.train(range(2))
    save_in_process(buffer, folder, extra={"train_state": Progress(2)}, layout="torchtitan")
    return run.values()


def test_a_sharded_torchtitan_folder_resumes_in_one_process(ranks, tmp_path):
    expected, resumed = ranks.run(2, save_sharded, tmp_path / "a")[0], Pipeline([[0, 1]], seed=1)
    assert titan_resume(tmp_path / "a", resumed) == 2
    assert_same(resumed.values(), expected)


def save_what_ranks_disagree_on(parent):
    torch.manual_seed(dist.get_rank())
    buffer = fuse_(nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"different parameters under one name.*: bias, weight"):
        save_in_process(buffer, parent / "a", layout="torchtitan")
    with pytest.raises(ValueError, match="different layouts"):
        save_in_process(buffer, parent / "a", layout=["default", "torchtitan"][dist.get_rank()])


def test_ranks_must_agree_on_top_level_parameters_and_on_the_layout(ranks, tmp_path):
    ranks.run(2, save_what_ranks_disagree_on, tmp_path)
    assert not names_in(tmp_path)


def test_a_golden_torchtitan_folder_has_the_keys_that_are_written_today(tmp_path):
    """It holds one step, at lr=0.25, from zero weights and with gradients of 1."""
    golden = latest_checkpoint(Path(__file__).parents[1] / "golden" / "torchtitan")
    state = {
        "weight": torch.zeros(2, 2),
        "optimizer": {"state.weight.exp_avg": torch.zeros(2, 2), "param_groups.weight.lr": 0.0},
        "train_state": {"step": 0},
    }
    dcp.load(state, checkpoint_id=golden)
    torch.testing.assert_close(state["weight"], torch.full((2, 2), -0.25))
    torch.testing.assert_close(state["optimizer"]["state.weight.exp_avg"], torch.full((2, 2), 0.1))
    assert state["optimizer"]["param_groups.weight.lr"] == 0.25 and state["train_state"] == {"step": 1}

    model = nn.Linear(2, 2, bias=False)
    buffer = fuse_(model, AdamW8bit(model.named_parameters()))
    today = save_in_process(buffer, tmp_path / "a", extra={"train_state": {"step": 1}}, layout="torchtitan")
    old, new = (dcp.FileSystemReader(folder).read_metadata().planner_data for folder in (golden, today))
    assert old.items() <= new.items() and "optimizer.param_groups.weight.param_names" not in new


@pytest.mark.parametrize(
    ("extra", "error", "message"),
    [
        ({"optimizer": 1}, ValueError, "extra has the key 'optimizer'.*Leave it out"),
        ({"model": 1}, ValueError, "extra has the key 'model'"),
        ({"gate.bias": 1}, ValueError, "extra has the key 'gate.bias'"),
        ({"gate": {"bias": 1}}, ValueError, "gate.bias"),
        (3, TypeError, "extra is a int.*Pass a dict"),
    ],
)
def test_an_extra_that_does_not_fit_at_the_top_level_is_refused(extra, error, message, tmp_path):
    with pytest.raises(error, match=message):
        save_in_process(fuse_(*build()), tmp_path / "a", extra=extra, layout="torchtitan")
    assert not names_in(tmp_path)


def test_an_unknown_layout_is_refused():
    with pytest.raises(ValueError, match=r"layout='titan'.*'default', 'torchtitan'"):
        AsyncCheckpointer(fuse_(*build()), layout="titan")


class Container(torch.optim.Optimizer):
    """Like torchtitan's, whose `state_dict` takes a step to create the state."""

    def __init__(self, *optimizers):
        self.optimizers = list(optimizers)
        super().__init__(optimizers[0].param_groups[0]["params"], {})

    def __iter__(self):
        return iter(self.optimizers)

    def state_dict(self):
        raise AssertionError


def test_a_container_of_optimizers_must_be_unpacked():
    model, optimizer = build()
    with pytest.raises(TypeError, match=r"Container is a container.*\*container"):
        fuse_([model], Container(optimizer))
    fuse_([model], *Container(optimizer))


def test_a_scheduler_in_extra_resumes_its_schedule(tmp_path):
    run, resumed = build(), build(seed=1)
    schedule, fresh = (StepLR(optimizer, 4, gamma=0.5) for _, optimizer in (run, resumed))
    buffer = fuse_(*run)
    for step in range(3):
        train(*run, [step]), schedule.step()
    extra = {"schedule": fresh.state_dict()}
    stock_load(save_in_process(buffer, tmp_path / "a", extra={"schedule": schedule}), *resumed, extra)
    fresh.load_state_dict(extra["schedule"])
    train(*resumed, [3]), fresh.step()
    assert resumed[1].param_groups[0]["lr"] == 0.005


@pytest.mark.parametrize(
    "nest", [lambda x: x, lambda x: {"a": {"b": x}}, lambda x: [1, x], lambda x: {"a": (x, 1)}], ids=range(4)
)
def test_a_stateful_at_any_depth_is_saved_as_it_was_at_the_call(nest, tmp_path):
    progress, snapshotter = Progress(1), Snapshotter(fuse_(nn.Linear(2, 2)))
    job = snapshotter.take(tmp_path / "a", None, extra := nest(progress))
    progress.state["step"] = 2
    progress.state["seen"].fill_(2)
    assert writer.write(job) is None and extra == nest(progress)
    state = {"extra": nest(Progress(0).state)}
    dcp.load(state, checkpoint_id=tmp_path / "a")
    torch.testing.assert_close(state["extra"], nest({"step": 1, "seen": torch.tensor([1, 1])}))


class Totals(dict):
    def state_dict(self):
        return {"tokens": sum(self["tokens"])}

    def load_state_dict(self, state):
        self["tokens"] = [state["tokens"]]


def test_a_top_level_stateful_that_is_also_a_dict_resumes_from_its_state_dict(tmp_path):
    extra, resumed = {"totals": Totals(tokens=[1, 2])}, Totals(tokens=[])
    folder = save_in_process(fuse_(nn.Linear(2, 2)), tmp_path / "a", extra=extra, layout="torchtitan")
    dcp.load({"totals": resumed}, checkpoint_id=folder)
    assert resumed == {"tokens": [3]}


def test_a_stateful_inside_a_state_dict_is_refused(tmp_path):
    progress = Progress(1)
    progress.state["inner"] = nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"extra\.a\.inner is a Linear.*Put its state_dict\(\) there"):
        save_in_process(fuse_(nn.Linear(2, 2)), tmp_path / "a", extra={"a": progress})


def test_a_state_dict_that_fails_is_named(tmp_path):
    progress = Progress(1)
    del progress.state
    with pytest.raises(AttributeError, match=r"state_dict\(\) of extra\.loaders\.0"):
        save_in_process(fuse_(nn.Linear(2, 2)), tmp_path / "a", extra={"loaders": [progress]})
    assert not names_in(tmp_path)
