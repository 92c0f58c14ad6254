"""Checkpoints that leave the frozen parameters out."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from qtensor import AdamW8bit, fuse_
from tests.checkpoint.helpers import (
    Lora,
    Net,
    assert_same,
    build,
    is_in_buffer,
    save_in_process,
    shard,
    state_of,
    train,
)

NORM = {f"norm.{name}" for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")}


def partly_frozen():
    """The tied embedding and `hidden` are frozen."""
    model = Net()
    model.embedding.requires_grad_(False), model.hidden.requires_grad_(False)
    return model


def saved_names(folder):
    names = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {name.removeprefix("model.") for name in names if name.startswith("model.")}


def resume_onto_base(folder, model, optimizer):
    """The recipe in docs/reference/checkpoints.md."""
    saved, (model_state, optim_state) = saved_names(folder), get_state_dict(model, optimizer)
    state = {"model": {name: value for name, value in model_state.items() if name in saved}, "optim": optim_state}
    dcp.load(state, checkpoint_id=folder)
    options = StateDictOptions(strict=False)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"], options=options)


def save_and_resume(folder, include_model, options):
    run, resumed, uninterrupted = (build(**options) for _ in range(3))
    buffer = fuse_(*run, include_model=include_model, trainable_only=True)
    train(*run, range(2))
    save_in_process(buffer, folder)
    assert all(is_in_buffer(buffer, param) == (include_model and param.requires_grad) for param in run[0].parameters())
    buffer = fuse_(*resumed, include_model=include_model, trainable_only=True)
    resume_onto_base(folder, *resumed)
    train(*resumed, range(2, 4)), train(*run, range(2, 4)), train(*uninterrupted, range(4))
    assert_same(state_of(*resumed), state_of(*uninterrupted))
    assert_same(state_of(*run), state_of(*uninterrupted))
    assert saved_names(save_in_process(buffer, f"{folder}-again")) == saved_names(folder)
    return saved_names(folder)


CASES = pytest.mark.parametrize(
    ("model", "expected"),
    [(Lora, {"embedding.weight", "down.weight", "up.weight"}), (partly_frozen, {"gate.weight", "gate.bias", *NORM})],
)


@CASES
@pytest.mark.parametrize("include_model", [True, False])
def test_a_run_resumes_to_the_same_bits_without_its_base(model, expected, include_model, tmp_path):
    assert save_and_resume(tmp_path / "a", include_model, {"model": model}) == expected


def adapters_only():
    model = Lora()
    model.embedding.requires_grad_(False)
    return model


def test_a_sharded_int8_base_is_left_out(ranks, tmp_path):
    options = {"model": adapters_only, "wrap": shard}
    assert ranks.run(2, save_and_resume, tmp_path / "a", True, options) == [{"down.weight", "up.weight"}] * 2


def test_the_base_takes_no_room_and_may_be_offloaded():
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(8, 8, device="meta"), nn.Linear(8, 8, bias=False))
    model[:2].requires_grad_(False)
    address = model[0].weight.data_ptr()
    assert fuse_(model, trainable_only=True).nbytes == 8 * 8 * 4
    assert model[0].weight.data_ptr() == address


@pytest.mark.filterwarnings("ignore:.*written to after fuse_")  # plain SGD leaves no other trace
@pytest.mark.parametrize("kind", [AdamW8bit, torch.optim.SGD])
@pytest.mark.parametrize("frozen_again", [False, True])
def test_a_parameter_that_is_unfrozen_between_saves_is_saved(kind, frozen_again, tmp_path):
    run = build(kind, model=partly_frozen)
    buffer = fuse_(*run, trainable_only=True)
    assert "hidden.weight" not in saved_names(save_in_process(buffer, tmp_path / "a"))
    run[0].hidden.weight.requires_grad_(True)
    train(*run, [0])
    run[0].hidden.weight.requires_grad_(not frozen_again)
    state = {"model": {"hidden.weight": torch.zeros(64, 64)}}
    dcp.load(state, checkpoint_id=save_in_process(buffer, tmp_path / "b"))
    assert torch.equal(state["model"]["hidden.weight"], run[0].hidden.weight)
    assert "hidden.bias" not in saved_names(tmp_path / "b")


def resume_twice_after_freezing(parent, wrap):
    runs = [build(model=partly_frozen, wrap=wrap) for _ in range(3)]
    buffer = fuse_(*runs[0], trainable_only=True)
    train(*runs[0], [0])
    for model, _ in runs:
        model.gate.requires_grad_(False)
    save_in_process(buffer, parent / "a")
    buffer = fuse_(*runs[1], trainable_only=True)
    resume_onto_base(parent / "a", *runs[1])
    with pytest.warns(UserWarning, match="gate.weight and 1 more: frozen, but written to"):
        save_in_process(buffer, parent / "b")
    resume_onto_base(parent / "b", *runs[2])
    assert_same(*({k: v for k, v in state_of(*run).items() if k.startswith("model")} for run in (runs[2], runs[0])))


def test_a_parameter_that_was_frozen_after_training_survives_two_resumes(ranks, tmp_path):
    resume_twice_after_freezing(tmp_path / "one", None)
    ranks.run(2, resume_twice_after_freezing, tmp_path / "two", shard)


def test_a_frozen_embedding_that_renormalizes_itself_is_saved(tmp_path):
    model = nn.Embedding(4, 4, max_norm=1).requires_grad_(False)
    assert saved_names(save_in_process(fuse_(model, trainable_only=True), tmp_path / "a")) == {"weight"}


def test_a_frozen_alias_of_a_trainable_parameter_still_follows_it():
    model = nn.Linear(4, 4)
    model.row = nn.Parameter(model.weight.data[1], requires_grad=False)
    fuse_(model, trainable_only=True)
    model.weight.data.fill_(3)
    assert model.row.eq(3).all()
