"""Checkpoints that leave the frozen parameters out."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qtensor import AdamW8bit, fuse_, resume
from qtensor.checkpoint.buffer.digests import _digest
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


def save_and_resume(folder, include_model, options):
    run, resumed, uninterrupted = (build(**options) for _ in range(3))
    buffer = fuse_(*run, include_model=include_model, trainable_only=True)
    train(*run, range(2))
    save_in_process(buffer, folder)
    assert all(is_in_buffer(buffer, param) == (include_model and param.requires_grad) for param in run[0].parameters())
    buffer = fuse_(*resumed, include_model=include_model, trainable_only=True)
    resume(folder, *resumed)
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
    resume(parent / "a", *runs[1])
    save_in_process(fuse_(*runs[1], trainable_only=True), parent / "b")
    resume(parent / "b", *runs[2])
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


def edit_one_element(model):
    model.hidden.weight.data[3, 7] *= -1


def swap_two_rows(model):
    model.hidden.weight.data[[0, 1]] = model.hidden.weight.data[[1, 0]]


def swap_two_columns(model):
    model.hidden.weight.data[:, [0, 2]] = model.hidden.weight.data[:, [2, 0]]


@pytest.mark.parametrize("edit", [edit_one_element, swap_two_rows, swap_two_columns])
def test_a_write_to_the_base_that_leaves_no_trace_is_stored(edit, tmp_path):
    run, resumed = build(model=partly_frozen), build(model=partly_frozen)
    buffer = fuse_(*run, trainable_only=True)
    edit(run[0])
    with pytest.warns(UserWarning, match="hidden.weight: frozen, but written to"):
        save_in_process(buffer, tmp_path / "a")
    resume(tmp_path, *resumed)
    assert torch.equal(resumed[0].hidden.weight, run[0].hidden.weight)
    assert "hidden.bias" not in saved_names(tmp_path / "a")


@pytest.mark.filterwarnings("ignore:.*written to after fuse_")
def test_a_merged_adapter_is_stored(tmp_path):
    peft = pytest.importorskip("peft")

    def lora():
        return peft.get_peft_model(Net(), peft.LoraConfig(target_modules=["hidden"], init_lora_weights=False))

    (model, _), (resumed, _) = build(model=lora), build(model=lora)
    buffer = fuse_(model, trainable_only=True)
    model.merge_adapter()
    assert not torch.equal(resumed.hidden.weight, model.hidden.weight)
    resume(save_in_process(buffer, tmp_path / "a"), resumed)
    assert torch.equal(resumed.hidden.weight, model.hidden.weight)


def double_the_scales(model):
    model.base.weight.scale.mul_(2)


@pytest.mark.parametrize(("model", "edit"), [(partly_frozen, edit_one_element), (Lora, double_the_scales)])
def test_another_base_is_refused_before_anything_changes(model, edit, tmp_path):
    run, other = build(model=model), build(model=model)
    train(*run, [0]), edit(other[0])
    before = state_of(*other)
    with pytest.raises(ValueError, match=r"another frozen base, which differs in (hidden|base)\.weight\."):
        resume(save_in_process(fuse_(*run, trainable_only=True), tmp_path / "a"), *other)
    assert_same(state_of(*other), before)
    assert resume(tmp_path, *other, check_base=False)


def save_sharded(folder, model):
    save_in_process(fuse_(*build(model=model, wrap=shard), trainable_only=True), folder)


@pytest.mark.parametrize("model", [partly_frozen, adapters_only])
def test_a_base_is_recognized_at_another_world_size(model, ranks, tmp_path):
    ranks.run(2, save_sharded, tmp_path / "a", model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert resume(tmp_path, *build(model=model))
    with pytest.raises(ValueError, match="another frozen base"):
        resume(tmp_path, *build(model=model, seed=1))


@given(st.lists(st.integers(2, 11), min_size=1, max_size=3), st.sampled_from([torch.int8, torch.half]), st.data())
def test_the_digests_of_shards_add_up_to_that_of_the_whole(shape, dtype, data):
    whole = torch.randint(-99, 99, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    dim = data.draw(st.integers(0, len(shape) - 1))
    cut = data.draw(st.integers(1, shape[dim] - 1))
    first, second = whole.tensor_split([cut], dim)
    parts = _digest(first, [0] * len(shape)), _digest(second, [cut * (axis == dim) for axis in range(len(shape))])
    assert [sum(pair) % 2**64 for pair in zip(*parts, strict=True)] == [
        n % 2**64 for n in _digest(whole, [0] * len(shape))
    ]
