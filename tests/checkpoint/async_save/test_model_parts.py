"""Checkpoints of a list of model parts with several optimizers each."""

from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, get_state_dict, set_state_dict

from qtensor import AdamW8bit, fuse_
from tests.checkpoint.helpers import assert_same, is_in_buffer, names_in, save_in_process, shard, stock_load, values_in
from tests.checkpoint.pipeline import FLAT, Pipeline


def test_each_part_resumes_to_the_same_bits_at_its_own_rate(tmp_path):
    run, uninterrupted = Pipeline([[0], [1, 2]]), Pipeline([[0], [1, 2]])
    buffer = run.fuse()
    for each in (run, uninterrupted):
        each.optimizers[1][0].param_groups[0]["lr"] = 0.08
    run.train(range(2))
    assert all(is_in_buffer(buffer, param) for part in run.parts for param in part.parameters())
    resumed = Pipeline([[0], [1, 2]], seed=1).resume(save_in_process(buffer, tmp_path / "a"))
    assert [each.param_groups[0]["lr"] for pair in resumed.optimizers for each in pair] == [0.005, 0.0025, 0.02, 0.0025]
    assert_same(resumed.train(range(2, 4)).values(), uninterrupted.train(range(4)).values())


@pytest.mark.parametrize("split", [[[0, 1]], [[0], [1]]])
def test_the_folder_describes_what_a_stock_flattened_save_does(split, tmp_path):
    dcp.save(Pipeline(split).state_dict(), checkpoint_id=tmp_path / "stock")
    save_in_process(Pipeline(split).fuse(), tmp_path / "ours")
    stock, ours = (dcp.FileSystemReader(tmp_path / name).read_metadata() for name in ("stock", "ours"))
    assert ours.state_dict_metadata == stock.state_dict_metadata and ours.planner_data == stock.planner_data


def test_a_part_never_loads_another_parts_numbered_group(tmp_path):
    run = Pipeline([[0], [1]])
    save_in_process(run.fuse(), tmp_path / "a")
    with pytest.raises(dcp.CheckpointException, match=r"Missing key .* optim\.param_groups\.0"):
        dcp.load({"optim": get_optimizer_state_dict(run.parts[1], run.optimizers[1])}, checkpoint_id=tmp_path / "a")


def test_a_muon_and_an_adamw_of_one_model_resume_to_the_same_bits(tmp_path):
    run, resumed = Pipeline([[0, 1]]), Pipeline([[0, 1]], seed=1)
    buffer = fuse_(run.parts[0], *run.optimizers[0])
    run.train(range(2))
    stock_load(save_in_process(buffer, tmp_path / "a"), resumed.parts[0], resumed.optimizers[0])
    assert_same(resumed.train(range(2, 4)).values(), run.train(range(2, 4)).values())


def resume_as_documented(folder, part, optimizers):
    model_state, optim_state = get_state_dict(part, optimizers, options=FLAT)
    wanted = {key: value for key, value in optim_state.items() if not key.endswith(".param_names")}
    state = {"model": model_state, "optim": wanted}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    optim_state |= state["optim"]
    set_state_dict(part, optimizers, model_state_dict=state["model"], optim_state_dict=optim_state, options=FLAT)


def test_optimizers_of_one_class_resume_one_at_a_time_from_a_list_of_one_part(tmp_path):
    model = nn.Linear(2, 2)
    optimizers = AdamW8bit([model.weight], lr=0.5), AdamW8bit([model.bias], lr=0.25)
    folder = save_in_process(fuse_([model], *optimizers), tmp_path / "a")
    resume_as_documented(folder, model, second := AdamW8bit([model.bias]))
    assert second.param_groups[0]["lr"] == 0.25


def test_named_parameters_keep_their_names_under_another_split(tmp_path):
    parts = [part(a=nn.Linear(2, 2)), part(b=nn.Linear(2, 2))]
    optimizers = [AdamW8bit(each.named_parameters(), lr=0.5) for each in parts]
    folder = save_in_process(fuse_(parts, *optimizers), tmp_path / "a")
    whole = part(a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    resume_as_documented(folder, whole, optimizer := AdamW8bit(whole.named_parameters()))
    (group,) = optimizer.param_groups
    assert group["param_names"] == ["a.weight", "a.bias", "b.weight", "b.bias"] and group["lr"] == 0.5
    assert torch.equal(whole.b.weight, parts[1].b.weight)


def save_stages(folder):
    run = Pipeline([[[0], [2]], [[1]]][dist.get_rank()])
    buffer = run.fuse()
    run.train(range(2))
    save_in_process(buffer, folder)
    return run.values()


def resume_sharded(folder):
    run = Pipeline([[0, 1], [2]], seed=1, wrap=shard)
    for each, pair in zip(run.parts, run.optimizers, strict=True):
        resume_as_documented(folder, each, pair)
    return run.values()


def test_interleaved_stages_resume_under_another_split_and_world_size(ranks, tmp_path):
    first, second = ranks.run(2, save_stages, tmp_path / "a")
    assert_same(Pipeline([[0, 1, 2]], seed=1).resume(tmp_path / "a").values(), first | second)
    assert_same(ranks.run(2, resume_sharded, tmp_path / "a")[0], first | second)


def save_a_list_on_one_rank_only(folder):
    run = Pipeline([[dist.get_rank()]]).train([0])
    save_in_process(run.fuse() if dist.get_rank() else fuse_(run.parts[0], *run.optimizers[0]), folder)
    assert_same(Pipeline([[dist.get_rank()]], seed=1).resume(folder).values(), run.values())


def test_a_rank_with_one_stage_may_pass_it_without_a_list(ranks, tmp_path):
    ranks.run(2, save_a_list_on_one_rank_only, tmp_path / "a")


def part(**layers):
    return nn.Sequential(OrderedDict(layers))


def test_a_weight_that_two_parts_share_is_stored_once_and_named_as_its_optimizers_part_names_it(tmp_path):
    parts = [part(embedding=nn.Linear(8, 8, bias=False)), part(head=nn.Linear(8, 8))]
    parts[1].head.weight = parts[0].embedding.weight
    optimizer = AdamW8bit(parts[1].parameters())
    buffer = fuse_(parts, optimizer)
    offsets = {entry["name"]: entry["offset"] for entry in buffer.table()["entries"]}
    assert offsets["model.embedding.weight"] == offsets["model.head.weight"]
    state = {"optim": get_optimizer_state_dict(parts[1], optimizer, options=FLAT)}
    expected = values_in(state)
    dcp.load(state, checkpoint_id=save_in_process(buffer, tmp_path / "a"))
    assert_same(values_in(state), expected)


def test_a_module_that_two_parts_hold_under_one_name_is_saved(tmp_path):
    shared = nn.Linear(2, 2, bias=False)
    buffer = fuse_([part(embedding=shared), part(embedding=shared)])
    state = {"model": {"embedding.weight": torch.zeros(2, 2)}}
    dcp.load(state, checkpoint_id=save_in_process(buffer, tmp_path / "a"))
    assert torch.equal(state["model"]["embedding.weight"], shared.weight) and len(buffer.table()["entries"]) == 1


def test_parts_that_use_one_name_for_two_tensors_are_refused_before_anything_moves():
    parts = [nn.Linear(2, 2), nn.Linear(2, 2)]
    optimizer, address = AdamW8bit(parts[0].parameters()), parts[0].weight.data_ptr()
    with pytest.raises(ValueError, match=r"parts 0 and 1 each have their own weight.*names in the whole model"):
        fuse_(parts, optimizer)
    assert parts[0].weight.data_ptr() == address and not optimizer.state


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return {"id": id(self)}


def test_parts_whose_extra_states_have_one_name_are_refused(tmp_path):
    with pytest.raises(ValueError, match="each have their own _extra_state"):
        save_in_process(fuse_([WithExtraState(), WithExtraState()]), tmp_path / "a")
    assert not names_in(tmp_path)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        ([], ValueError, "list of model parts is empty"),
        ([nn.ReLU(), "stage"], TypeError, "part 1 is a str"),
        ({}, TypeError, "or a list of its parts, but is a dict"),
    ],
)
def test_what_is_not_a_list_of_modules_is_refused(model, error, message):
    with pytest.raises(error, match=message):
        fuse_(model)
