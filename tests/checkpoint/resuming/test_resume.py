"""`resume` on the model and the optimizers."""

import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.nn.parallel import DistributedDataParallel

from qtensor import (
    AdamW8bit,
    Int8DynamicConfig,
    Int8Weight,
    Lion8bit,
    SGD8bit,
    fuse_,
    latest_checkpoint,
    quantize_,
    resume,
)
from tests.checkpoint.helpers import (
    Lora,
    Net,
    assert_same,
    backward,
    build,
    save_in_process,
    shard,
    state_of,
    stock_load,
    stock_state,
    train,
)
from tests.checkpoint.pipeline import Pipeline
from tests.formats.helpers import flip_bit

GOLDEN = Path(__file__).parents[1] / "golden"
SETUPS = {
    "8-bit": {},
    "master weights": {"dtype": torch.bfloat16, "master_weight_bits": 32},
    "int8 base": {"model": Lora},
    "AdamW": {"optimizer": torch.optim.AdamW},
    "SGD": {"optimizer": torch.optim.SGD, "momentum": 0.9},
}


def trained(**options):
    run = build(**options)
    train(*run, range(2))
    run[1].param_groups[0]["lr"] /= 2
    return run


def assert_trains_alike(resumed, run):
    for pair in (run, resumed):
        train(*pair, range(2, 4))
    assert_same(state_of(*resumed), state_of(*run))


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("options", SETUPS.values(), ids=SETUPS)
def test_a_run_resumes_to_the_same_bits(options, is_fused, tmp_path):
    run, resumed = trained(**options), build(seed=1, **options)
    save_in_process(fuse_(*run), tmp_path / "a")
    buffer = fuse_(*resumed) if is_fused else None
    assert resume(str(tmp_path), *resumed) == tmp_path / "a"
    assert_trains_alike(resumed, run)
    del buffer


def test_a_first_launch_finds_nothing_and_changes_nothing(tmp_path):
    (tmp_path / "logs").mkdir()
    extra = {"step": 0}
    assert resume(tmp_path / "absent", *build(), extra=extra) is resume(tmp_path, *build(), extra=extra) is None
    assert extra == {"step": 0} and os.listdir(tmp_path) == ["logs"]


def test_the_weights_load_alone(tmp_path):
    run, model = trained(), Net()
    resume(save_in_process(fuse_(*run), tmp_path / "a"), model)
    assert_same(model.state_dict(), run[0].state_dict())


def test_8_bit_state_resumes_in_pytorchs_optimizer_as_floats(tmp_path):
    run, (model, optimizer) = trained(), build(torch.optim.AdamW)
    resume(save_in_process(fuse_(*run), tmp_path / "a"), model, optimizer)
    assert type(optimizer.state[model.hidden.weight]["exp_avg"]) is torch.Tensor
    assert_same(state_of(model, optimizer), state_of(*run))


def test_int8_weights_bring_their_rotation_into_a_fused_model_and_its_next_checkpoint(tmp_path):
    def quantized(seed, rotate):
        torch.manual_seed(seed)
        quantize_(model := nn.Sequential(nn.Linear(64, 8)), Int8DynamicConfig(rotate=rotate))
        return model

    saved, fused, last, inputs = quantized(0, False), quantized(1, True), quantized(2, True), torch.randn(3, 64)
    buffer = fuse_(fused)
    resume(save_in_process(fuse_(saved), tmp_path / "a"), fused)
    resume(save_in_process(buffer, tmp_path / "b"), last)
    assert torch.equal(last(inputs), saved(inputs))


def flat(model, optimizer):
    return get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))


LAYOUTS = {
    "get_state_dict": stock_state,
    "the tutorial's": lambda *run: {"app": stock_state(*run)},
    "objects": lambda model, optimizer: {"model": model, "optimizer": optimizer},
    "compiled": lambda model, optimizer: {"net": torch.compile(model).state_dict(), "opt": optimizer.state_dict()},
    "flattened": lambda *run: dict(zip(("weights", "optimizers"), flat(*run), strict=True)),
    "torchtitan": lambda *run: flat(*run)[0] | {"optimizer": flat(*run)[1]},
    "beside an average": lambda *run: stock_state(*run) | {"ema": Net().state_dict()},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_stock_checkpoint_resumes_in_any_usual_layout(layout, tmp_path):
    run, resumed, extra = trained(), build(seed=1), {}
    dcp.async_save(layout(*run) | {"step": 2}, checkpoint_id=tmp_path / "a").result()
    assert resume(tmp_path, *resumed, extra=extra) == tmp_path / "a" and extra["step"] == 2
    assert_trains_alike(resumed, run)


def two_optimizers(seed=0):
    torch.manual_seed(seed)
    model = Net()
    matrices, vectors = ([param for param in model.parameters() if param.ndim == ndim] for ndim in (2, 1))
    return model, AdamW8bit(matrices, lr=0.1 / (seed + 1)), AdamW8bit(vectors, lr=0.02 / (seed + 1))


@pytest.mark.parametrize("is_stock", [True, False])
def test_optimizers_resume_in_any_order(is_stock, tmp_path):
    (model, *optimizers), (resumed, *fresh) = two_optimizers(), two_optimizers(1)
    backward(model, 0)
    for optimizer in optimizers:
        optimizer.step(), optimizer.zero_grad()
    if is_stock:
        dcp.save({"model": model, "a": optimizers[0], "b": optimizers[1]}, checkpoint_id=tmp_path / "a")
    else:
        save_in_process(fuse_(model, *optimizers), tmp_path / "a")
    resume(tmp_path, resumed, *reversed(fresh))
    assert_same(state_of(resumed, fresh), state_of(model, optimizers))


def optimizers_of(pipeline):
    return [optimizer for pair in pipeline.optimizers for optimizer in pair]


def resume_stages(folder):
    run = Pipeline([[[0], [2]], [[1]]][dist.get_rank()], seed=1)
    resume(folder, run.parts, *reversed(optimizers_of(run)))
    return run.values()


@pytest.mark.parametrize("layout", ["default", "torchtitan"])
def test_parts_resume_under_another_split_on_ranks_that_hold_different_numbers(layout, ranks, tmp_path):
    run = Pipeline([[0, 1], [2]]).train(range(2))
    first, second = ranks.run(2, resume_stages, save_in_process(run.fuse(), tmp_path / "a", layout=layout))
    assert_same(first | second, run.values())


def save_sharded(folder, options, is_stock):
    run = trained(wrap=shard, **options)
    dcp.save(stock_state(*run), checkpoint_id=folder) if is_stock else save_in_process(fuse_(*run), folder)
    return state_of(*run)


def resume_sharded(folder, options):
    run = build(seed=1, wrap=shard, **options)
    resume(folder, *run)
    state = state_of(*run)
    train(*run, [2])
    return state


@pytest.mark.parametrize(("setup", "is_stock"), [("master weights", False), ("int8 base", False), ("SGD", True)])
def test_two_ranks_resume_on_three_and_on_one(setup, is_stock, ranks, tmp_path):
    expected = ranks.run(2, save_sharded, tmp_path / "a", SETUPS[setup], is_stock)[0]
    assert_same(ranks.run(3, resume_sharded, tmp_path, SETUPS[setup])[0], expected)
    resume(tmp_path, *(alone := build(seed=1, **SETUPS[setup])))
    assert_same(state_of(*alone), expected)


def resume_replicas(folder):
    run, resumed = build(wrap=DistributedDataParallel), build(seed=1)
    train(*run, [dist.get_rank()])
    resume(save_in_process(fuse_(*run), folder), *resumed)
    assert_same(state_of(*resumed), state_of(*run))
    return resumed[0].norm.running_mean


def test_each_rank_gets_its_own_running_statistics_back(ranks, tmp_path):
    assert not torch.equal(*ranks.run(2, resume_replicas, tmp_path / "a"))


def with_layer(name, layer):
    model = Net()
    setattr(model, name, layer)
    return model


def without_bias(params, lr):
    return AdamW8bit([param for param in params if param.shape != (1,)], lr=lr)


MISMATCHES = {
    r"it lacks late\.bias, late\.weight": {"model": lambda: with_layer("late", nn.Linear(2, 2))},
    r"it lacks late\.weight": {"model": lambda: with_layer("late", nn.Embedding(2, 2).requires_grad_(False))},
    r"the model lacks gate\.bias": {"model": lambda: with_layer("gate", nn.Linear(64, 1, bias=False))},
    r"its gate\.bias has the shape \[1\], and the model's has the shape \[2\]": {
        "model": lambda: with_layer("gate", nn.Linear(64, 2))
    },
    r"optimizer state for gate\.bias, which no optimizer here steps": {"optimizer": without_bias},
    "was not stepped by a Lion8bit": {"optimizer": Lion8bit},
    "was not stepped by a SGD8bit": {"optimizer": SGD8bit},
    "was not stepped by a NAdam": {"optimizer": torch.optim.NAdam},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_in_process(fuse_(*trained()), tmp_path_factory.mktemp("run") / "a", extra={"step": 2})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("message", MISMATCHES)
def test_a_mismatch_is_named_before_anything_changes(message, saved):
    run, extra = build(seed=1, **MISMATCHES[message]), {"step": 0}
    before = state_of(*run)
    with pytest.raises(ValueError, match=message):
        resume(saved, *run, extra=extra)
    assert_same(state_of(*run), before)
    assert extra == {"step": 0}


def dynamic_lora():
    model = Lora()
    model.base.weight = nn.Parameter(Int8Weight.from_float(torch.randn(67, 64)), requires_grad=False)
    return model


@pytest.mark.parametrize(
    ("saved_model", "model", "message"),
    [
        (Lora, dynamic_lora, r"its base\.weight does not fit the model's: .* static input scale"),
        (lambda: with_layer("head", nn.Linear(64, 67, bias=False)), Net, r"embedding\.weight, head\.weight are tied"),
    ],
)
def test_weights_of_the_right_shapes_that_cannot_be_loaded_change_nothing(saved_model, model, message, tmp_path):
    save_in_process(fuse_(*trained(model=saved_model)), tmp_path / "a")
    run = build(seed=1, model=model)
    before = state_of(*run)
    with pytest.raises(ValueError, match=message):
        resume(tmp_path, *run)
    assert_same(state_of(*run), before)


def test_the_first_optimizer_is_not_loaded_if_the_second_refuses(tmp_path):
    model = nn.Linear(2, 2)
    optimizers = AdamW8bit([model.weight], lr=0.5), torch.optim.Adamax([model.bias])
    model(torch.ones(2)).sum().backward()
    optimizers[1].step()
    save_in_process(fuse_(model, *optimizers), tmp_path / "a")
    first = AdamW8bit([model.weight], lr=0.25)
    with pytest.raises(ValueError, match="it has no exp_avg_sq"):
        resume(tmp_path, model, first, AdamW8bit([model.bias]))
    assert first.param_groups[0]["lr"] == 0.25


def test_a_stock_checkpoint_with_frozen_parameters_must_have_them_all(tmp_path):
    dcp.save({"model": Net()}, checkpoint_id=tmp_path / "a")
    with pytest.raises(ValueError, match=r"lacks late\.bias, late\.weight"):
        resume(tmp_path, with_layer("late", nn.Linear(2, 2)).requires_grad_(False))


def test_groups_that_were_saved_apart_are_not_given_one_rate(tmp_path):
    with pytest.raises(ValueError, match="share a group here, and were saved in two"):
        resume(save_in_process(fuse_(*two_optimizers()), tmp_path / "a"), *build())


def test_an_optimizer_is_not_left_fresh_by_a_checkpoint_of_weights(tmp_path):
    with pytest.raises(ValueError, match="it holds no optimizer"):
        resume(save_in_process(fuse_(Net()), tmp_path / "a"), *build())


def test_a_model_on_the_meta_device_is_refused(saved):
    with pytest.raises(ValueError, match="is on the meta device"):
        resume(saved, Net().to("meta"))


def damage(folder):
    content = (folder / "__0_0.distcp").read_bytes()
    flip_bit(folder / "__0_0.distcp", 8 * content.index(b"_rebuild_tensor"))


@pytest.mark.parametrize("is_stock", [True, False])
def test_damage_is_passed_over_and_never_taken_for_a_first_launch(is_stock, tmp_path):
    model = nn.Linear(2, 2)
    for name in ("step-1", "step-2"):
        folder = tmp_path / name
        dcp.save({"model": model}, checkpoint_id=folder) if is_stock else save_in_process(fuse_(model), folder)
    damage(tmp_path / "step-2")
    with pytest.raises(ValueError, match=r"step-2.*does not match its checksum"):
        resume(tmp_path / "step-2", model)
    with pytest.warns(UserWarning, match="Passing over"):
        assert resume(tmp_path, model) == tmp_path / "step-1"
        damage(tmp_path / "step-1")
        with pytest.raises(ValueError, match=r"No checkpoint in .* is intact"):
            resume(tmp_path, model)


def test_stock_checkpoints_are_ordered_by_their_numbers_or_else_by_time(tmp_path):
    model = nn.Linear(2, 2)
    for name in ("step-10", "step-9", "step-11"):
        dcp.save({"model": model}, checkpoint_id=tmp_path / name)
    (tmp_path / "step-11" / ".metadata").unlink()  # as after a kill
    assert latest_checkpoint(tmp_path) == tmp_path / "step-10"
    with pytest.warns(UserWarning, match="step-11 was damaged"):
        assert save_in_process(fuse_(model), tmp_path / "step-11") == latest_checkpoint(tmp_path)
    dcp.save({"model": model}, checkpoint_id=tmp_path / "last")
    os.utime(tmp_path / "last" / ".metadata", (2**32, 2**32))
    assert latest_checkpoint(tmp_path) == tmp_path / "last"


def test_a_folder_of_runs_or_of_a_model_is_not_taken_for_a_first_launch(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "checkpoints" / "a")
    with pytest.raises(ValueError, match=r"holds no checkpoint itself, but .*checkpoints does"):
        resume(tmp_path, *build())
    with pytest.raises(ValueError, match="is a model's folder"):
        resume(GOLDEN.parents[1] / "formats" / "golden" / "model-v3", *build())


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("place", ["value", "metadata"])
def test_no_code_in_a_checkpoint_runs(place, tmp_path):
    model = nn.Linear(2, 2)
    dcp.save({"model": model, "note": Touch(tmp_path / "ran")}, checkpoint_id=tmp_path / "a")
    if place == "metadata":
        (tmp_path / "a" / ".metadata").write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    with pytest.raises(ValueError, match="mkdir"):
        resume(tmp_path / "a", model, extra={})
    assert not (tmp_path / "ran").exists()


def test_a_signal_handler_sees_the_run_fully_restored(saved):
    run, seen = build(seed=1), []
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.append(state_of(*run)))
    run[1].register_load_state_dict_post_hook(lambda _: signal.raise_signal(signal.SIGUSR1))
    try:
        resume(saved, *run)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert_same(seen[0], state_of(*trained()))


class Counting(nn.Linear):
    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, counts):
        self.counts = counts


@pytest.mark.parametrize("counts", [{7: 1, 8: [2]}, 3, {}])
def test_a_modules_extra_state_resumes(counts, tmp_path):
    model, resumed = Counting(2, 2), Counting(2, 2)
    model.counts, resumed.counts = counts, {}
    resume(save_in_process(fuse_(model), tmp_path / "a"), resumed)
    assert resumed.counts == counts


def test_a_version_1_checkpoint_resumes():
    """It holds one step, at lr=0.25, from zero weights and with gradients of 1."""
    model = nn.Linear(64, 64, dtype=torch.bfloat16)
    optimizer, extra = AdamW8bit(model.parameters(), master_weight_bits=24), {}
    resume(GOLDEN / "checkpoint-v1", model, optimizer, extra=extra)
    assert extra == {"step": 1} and optimizer.param_groups[0]["lr"] == 0.25
    stock = nn.Linear(64, 64, dtype=torch.bfloat16)
    expected = stock_load(GOLDEN / "checkpoint-v1", stock, AdamW8bit(stock.parameters(), master_weight_bits=24))
    assert model.weight.eq(-0.25).all()
    assert_same(state_of(model, optimizer), state_of(*expected))


def test_version_2_checkpoints_resume_in_both_layouts():
    model, extra = nn.Linear(2, 1, bias=False), {}
    resume(GOLDEN / "v2", model, extra=extra)
    assert (model.weight.tolist(), extra) == ([[0.5, -2]], {"step": 7})
    model, extra = nn.Linear(2, 2, bias=False), {}
    resume(GOLDEN / "torchtitan", model, optimizer := AdamW8bit(model.parameters()), extra=extra)
    torch.testing.assert_close(optimizer.state[model.weight]["exp_avg"], torch.full((2, 2), 0.1))
    assert optimizer.param_groups[0]["lr"] == 0.25 and extra == {"train_state": {"step": 1}}


def golden_model(bias):
    model = nn.Linear(2, 1)
    model.weight.data, model.bias.data = torch.tensor([[0.5, -2]]), torch.tensor([bias])
    model.bias.requires_grad_(False)
    return model


def resume_golden():
    model, extra = golden_model(3.0), {}
    model.weight.data.zero_()
    resume(GOLDEN / "v3", model, extra=extra)
    with pytest.raises(ValueError, match="another frozen base"):
        resume(GOLDEN / "v3", golden_model(4.0))
    return model.weight.tolist(), extra


def test_a_version_3_checkpoint_resumes_each_ranks_own_extra_on_its_base(ranks):
    expected = [([[0.5, -2]], {"step": 7, "seen": {1: rank, 2: {}}}) for rank in range(2)]
    assert ranks.run(2, resume_golden) == expected


def test_a_checkpoint_that_does_not_list_its_base_resumes_with_a_warning(tmp_path):
    dcp.save({"model": {"weight": torch.ones(1, 2)}}, checkpoint_id=tmp_path)
    with pytest.warns(UserWarning, match="neither values nor digests for the frozen bias"):
        resume(tmp_path, model := golden_model(3.0))
    assert model.weight.eq(1).all() and model.bias == 3
    with pytest.raises(ValueError, match="it lacks bias"):
        resume(tmp_path, nn.Linear(2, 1))
