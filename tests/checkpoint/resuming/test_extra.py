"""`extra` comes back whole."""

import argparse
import collections
import copy
import dataclasses
import datetime
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from qtensor import fuse_, resume
from tests.checkpoint.helpers import assert_same, build, save_in_process, shard, state_of, values_in


def tiny():
    torch.manual_seed(0)
    return nn.Linear(1, 1)


def round_trip(folder, saved, extra, layout="default"):
    if layout == "stock":
        dcp.save({"model": tiny(), **saved}, checkpoint_id=folder / "a")
    else:
        save_in_process(fuse_(tiny()), folder / "a", extra=saved, layout=layout)
    resume(folder, tiny(), extra=extra)
    return extra


class Box:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


KEYS = st.sampled_from(["a", "b", "7", 1, -2, None, (3, 4)])
LEAVES = st.none() | st.booleans() | st.integers() | st.binary(max_size=2) | st.frozensets(st.integers(), max_size=2)
TREES = st.recursive(
    LEAVES, lambda tree: st.lists(tree, max_size=3) | st.tuples(tree) | st.dictionaries(KEYS, tree), max_leaves=6
)


@settings(max_examples=20)
@given(saved=st.dictionaries(KEYS, TREES, min_size=1), earlier=TREES)
def test_any_structure_comes_back_whatever_the_dict_held_before(saved, earlier, tmp_path_factory):
    extra = {next(iter(saved)): earlier}
    assert round_trip(tmp_path_factory.mktemp("run"), saved, extra) == saved


def schedule(steps):
    optimizer = torch.optim.SGD(tiny().parameters(), lr=1.0)
    phases = [lr_scheduler.ConstantLR(optimizer, 0.5, 2), lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.1)]
    scheduler = lr_scheduler.SequentialLR(optimizer, phases, [2])
    for _ in range(steps):
        optimizer.step(), scheduler.step()
    return scheduler


@pytest.mark.parametrize("layout", ["default", "torchtitan", "stock"])
def test_stateful_objects_load_integer_keys_and_keys_that_appeared_later(layout, tmp_path):
    state = {"seen": {3: 1, 5: torch.ones(2)}, "late": [{"a": 1}], "empty": {}}
    scheduler, box = schedule(0), Box({"seen": {}, "empty": {}})
    extra = {"scheduler": scheduler, "box": box}
    round_trip(tmp_path, {"scheduler": schedule(3), "box": Box(state), "best": 0.5}, extra, layout)
    assert extra == {"scheduler": scheduler, "box": box, "best": 0.5}
    assert scheduler.state_dict() == schedule(3).state_dict()
    torch.testing.assert_close(box.state, state)


def test_a_streaming_dataset_goes_on_from_its_position(tmp_path):
    datasets = pytest.importorskip("datasets")

    def stream():
        return datasets.Dataset.from_dict({"n": range(20)}).to_iterable_dataset(4).map(dict, batched=True, batch_size=3)

    saved, resumed = stream(), stream()
    rows = iter(saved)
    assert [next(rows)["n"] for _ in range(7)] == list(range(7))
    round_trip(tmp_path, {"data": saved}, {"data": resumed})
    assert [row["n"] for row in resumed] == list(range(7, 20))


def resume_stream_of_one_rank(folder):
    import datasets.distributed

    whole = datasets.Dataset.from_dict({"n": range(20)}).to_iterable_dataset(4)
    share = datasets.distributed.split_dataset_by_node(whole, dist.get_rank(), 2)
    with pytest.raises(ValueError, match=r"extra\.data is a position in the data of 1 ranks, and this job has 2"):
        resume(folder, tiny(), extra={"data": share})
    with pytest.warns(UserWarning, match="right only if it counts the whole job's data"):
        resume(folder, tiny(), extra={"data": whole})
    assert next(iter(whole)) == {"n": 7}


def test_a_position_is_not_applied_to_another_share_of_a_stream(ranks, tmp_path):
    stream = pytest.importorskip("datasets").Dataset.from_dict({"n": range(20)}).to_iterable_dataset(4)
    assert len(list(itertools.islice(stream, 7))) == 7
    save_in_process(fuse_(tiny()), tmp_path / "a", extra={"data": stream})
    ranks.run(2, resume_stream_of_one_rank, tmp_path)


def test_objects_and_tensors_that_the_caller_holds_are_filled_in_place(tmp_path):
    box, tensor, losses = Box(0), torch.zeros(2), []
    extra = {"deep": ({"box": box},), "tensor": tensor, "losses": losses, "grows": torch.zeros(0)}
    saved = {"deep": ({"box": Box(1)},), "tensor": torch.ones(2), "losses": [0.5], "grows": torch.ones(3)}
    round_trip(tmp_path, saved, extra)
    assert (box.state, tensor.tolist(), losses, len(extra["grows"])) == (1, [1, 1], [0.5], 3)


@dataclasses.dataclass
class Progress:
    step: int = 0


def test_random_states_and_the_usual_containers_are_read_without_unsafe_unpickling(tmp_path):
    saved = {
        "python": random.Random(1).getstate(),
        "numpy": np.random.RandomState(1).get_state(),
        "torch": torch.Generator().manual_seed(1),
        "mean": np.float32(0.5),
        "recent": collections.deque([1, 2], maxlen=2),
        "lists": collections.defaultdict(list, a=[1]),
        "progress": Progress(3),
        "options": argparse.Namespace(lr=0.1),
        "started": datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
    }
    extra = round_trip(tmp_path, saved, {"progress": Progress()})
    assert torch.equal(extra.pop("torch").get_state(), saved.pop("torch").get_state())
    np.testing.assert_equal(extra, saved)
    assert extra["recent"].maxlen == 2 and extra["lists"]["b"] == []


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (torch.Generator().manual_seed, lambda generator: torch.rand((), generator=generator)),
        (random.Random, random.Random.random),
        (np.random.default_rng, np.random.Generator.random),
        (np.random.RandomState, np.random.RandomState.rand),
    ],
)
def test_a_generator_that_a_sampler_may_hold_is_filled_in_place(make, draw, tmp_path):
    saved = copy.deepcopy(make(1))
    own = copy.deepcopy(make(2))
    round_trip(tmp_path, {"rng": saved}, {"rng": own})
    assert draw(own) == draw(saved)


def test_an_object_that_refuses_its_state_leaves_everything_as_it_was(tmp_path):
    save_in_process(fuse_(*build()), tmp_path / "a", extra={"step": 3, "box": Box(1), "scheduler": schedule(3)})
    run = build(seed=1)
    scheduler = lr_scheduler.LambdaLR(run[1], lambda step: 1.0)
    extra = {"step": 0, "box": Box(0), "scheduler": scheduler}
    before = state_of(*run)
    with pytest.raises(ValueError, match=r"the LambdaLR in extra\.scheduler refuses its saved state"):
        resume(tmp_path, *run, extra=extra)
    assert_same(state_of(*run), before)
    assert (extra["step"], extra["box"].state, scheduler.last_epoch) == (0, 0, 0)


def test_a_class_that_the_caller_has_not_shown_is_named_and_can_be_allowed(tmp_path):
    with pytest.raises(ValueError, match=r"extra\.progress in .* holds .*Progress.*add_safe_globals"):
        round_trip(tmp_path, {"progress": Progress(3)}, {})
    with torch.serialization.safe_globals([Progress]):
        resume(tmp_path, tiny(), extra=(extra := {}))
    assert extra == {"progress": Progress(3)}


def test_what_the_checkpoint_lacks_is_an_error_for_an_object_and_a_warning_for_a_value(tmp_path):
    with pytest.warns(UserWarning, match="has no best, so extra keeps"):
        assert round_trip(tmp_path, {"step": 1}, {"step": 0, "best": 9}) == {"step": 1, "best": 9}
    with pytest.raises(ValueError, match="it has no state for scheduler"):
        resume(tmp_path, tiny(), extra={"scheduler": schedule(0)})


def test_a_module_in_extra_is_checked_before_anything_changes(tmp_path):
    extra = {"step": 0, "ema": nn.Linear(2, 3, bias=False)}
    with pytest.raises(ValueError, match=r"extra\.ema\.weight is missing on one side, or has another shape"):
        round_trip(tmp_path, {"step": 1, "ema": nn.Linear(2, 2, bias=False)}, extra)
    assert extra["step"] == 0


def own_values(rank):
    data = {"position": 10 + rank, "pending": torch.arange(3) if rank else None, "buffer": torch.ones(rank + 1)}
    return {"step": 5, "data": data, "rng": torch.tensor(rank)} | ({} if rank else {"log": 1})


def resume_own_values(folder):
    saved, box = own_values(dist.get_rank()), Box({})
    extra = round_trip(folder, saved | {"data": Box(saved["data"])}, {"data": box})
    torch.testing.assert_close(extra | {"data": box.state}, saved | {"log": 1})


def test_each_rank_gets_its_own_values_and_another_world_size_gets_nobodys(ranks, tmp_path):
    ranks.run(2, resume_own_values, tmp_path)
    with pytest.raises(ValueError, match="each of its 2 ranks had its own data, rng, and this job has 1"):
        resume(tmp_path, tiny(), extra={"data": Box({})})
    with pytest.warns(UserWarning, match="Part of extra is not restored"):
        resume(tmp_path, tiny(), extra=(extra := {"step": 0}))
    assert extra == {"step": 5, "log": 1}
    dcp.load(state := {"extra": {"rng": torch.tensor(9)}}, checkpoint_id=tmp_path / "a")
    assert state["extra"]["rng"] == 0


def resume_sharded_average(folder):
    average, resumed = (build(seed=seed, wrap=shard)[0] for seed in (0, 1))
    round_trip(folder, {"ema": average}, {"ema": resumed})
    assert_same(values_in(resumed.state_dict()), values_in(average.state_dict()))


def test_a_sharded_module_in_extra_resumes_at_any_world_size(ranks, tmp_path):
    ranks.run(2, resume_sharded_average, tmp_path)
    resume(tmp_path, tiny(), extra={"ema": (alone := build(seed=1)[0])})
    assert_same(alone.state_dict(), build()[0].state_dict())
