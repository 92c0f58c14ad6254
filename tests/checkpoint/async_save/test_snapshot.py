"""What a checkpoint holds, as stock PyTorch reads it."""

import functools
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from qtensor import AdamW8bit, fuse_, latest_checkpoint
from qtensor.checkpoint.async_save import writer
from qtensor.checkpoint.async_save.snapshot import Snapshotter
from tests.checkpoint.helpers import (
    Lora,
    Net,
    assert_same,
    backward,
    build,
    is_in_buffer,
    names_in,
    save_in_process,
    saved_state,
    state_of,
    stock_load,
    stock_state,
    train,
    values_in,
)


def wrapped(model):
    model.hidden = checkpoint_wrapper(model.hidden)
    return torch.compile(model, backend="eager")


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.distcp"))


@pytest.mark.parametrize("include_model", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": torch.bfloat16, "master_weight_bits": 32}, {"model": Lora}, {"optimizer": torch.optim.AdamW}],
    ids=["8-bit", "master weights", "int8 base", "AdamW"],
)
def test_an_unfused_run_resumes_to_the_same_bits(options, include_model, tmp_path):
    run = build(**options)
    buffer = fuse_(*run, include_model=include_model)
    train(*run, range(2))
    resumed = stock_load(save_in_process(buffer, tmp_path / "a"), *build(seed=1, **options))
    for pair in (run, resumed):
        train(*pair, range(2, 4))
    assert_same(state_of(*resumed), state_of(*run))


def test_the_folder_describes_what_a_stock_save_does(tmp_path):
    plain, fused = build(wrap=wrapped), build(wrap=wrapped)
    dcp.save(stock_state(*plain), checkpoint_id=tmp_path / "stock")
    save_in_process(fuse_(*fused), tmp_path / "ours")
    stock, ours = (dcp.FileSystemReader(tmp_path / name).read_metadata() for name in ("stock", "ours"))
    assert ours.state_dict_metadata == stock.state_dict_metadata and ours.planner_data == stock.planner_data
    assert size_of(tmp_path / "ours") < 1.05 * size_of(tmp_path / "stock")


def test_stock_async_save_reads_fused_state(tmp_path):
    run = build()
    fuse_(*run)
    train(*run, range(2))
    expected = state_of(*run)
    future = dcp.async_save(stock_state(*run), checkpoint_id=tmp_path)
    train(*run, [2])
    future.result()
    assert_same(saved_state(tmp_path), expected)


def test_a_checkpoint_from_before_the_first_step_resumes(tmp_path):
    run = build()
    resumed = stock_load(save_in_process(fuse_(*run), tmp_path / "a"), *build(seed=1))
    for pair in (run, resumed):
        train(*pair, range(2))
    assert_same(state_of(*resumed), state_of(*run))


def test_several_optimizers_are_saved_as_get_state_dict_joins_them(tmp_path):
    def make():
        model = Net()
        matrices, vectors = ([param for param in model.parameters() if param.ndim == ndim] for ndim in (2, 1))
        return model, [AdamW8bit(matrices), torch.optim.SGD(vectors, momentum=0.9)]

    model, optimizers = make()
    buffer = fuse_(model, *optimizers)
    backward(model, 0)
    for optimizer in optimizers:
        optimizer.step()
    assert_same(state_of(*stock_load(save_in_process(buffer, tmp_path / "a"), *make())), state_of(model, optimizers))


def new_group(model, optimizer):
    model.late = nn.Linear(64, 64)
    optimizer.add_param_group({"params": model.late.parameters(), "lr": 0.5})


def new_data(model, optimizer):
    model.hidden.weight.data = torch.full((64, 64), 0.01)


def new_state(model, optimizer):
    optimizer.state.clear()


def other_shared_memory(model, optimizer):
    model.share_memory()


@pytest.mark.parametrize("kind", [AdamW8bit, torch.optim.AdamW])
@pytest.mark.parametrize("change", [new_group, new_data, new_state, other_shared_memory])
def test_reallocated_tensors_are_copied_back_and_saved_with_their_new_values(change, kind, tmp_path):
    run, blank = build(kind), build(kind, seed=1)
    buffer = fuse_(*run)
    snapshotter = Snapshotter(buffer)
    train(*run, [0])
    for pair in (run, blank):
        change(*pair)
    train(*run, [1])
    assert writer.write(snapshotter.take(tmp_path / "a", None, None)) is None
    assert all(is_in_buffer(buffer, param) for param in run[0].parameters())
    assert_same(state_of(*stock_load(tmp_path / "a", *blank)), state_of(*run))


@pytest.mark.parametrize("inference", [False, True])
def test_a_cast_model_is_saved_in_its_new_dtype_and_can_load_again(inference, tmp_path):
    run = build()
    snapshotter = Snapshotter(fuse_(*run))
    train(*run, [0])
    run[0].to(torch.bfloat16)
    train(*run, [1])
    with torch.inference_mode(inference):
        assert writer.write(snapshotter.take(tmp_path / "a", None, None)) is None
    expected = state_of(*run)
    assert_same(saved_state(tmp_path / "a", dtype=torch.bfloat16), expected)
    train(*run, [2])
    assert_same(state_of(*stock_load(tmp_path / "a", *run)), expected)


def test_parameters_that_the_optimizer_no_longer_steps_are_reported(tmp_path):
    model, optimizer = build()
    buffer = fuse_(model, optimizer)
    model.load_state_dict(Net().state_dict(), assign=True)
    with pytest.raises(ValueError, match="build the optimizer again"):
        save_in_process(buffer, tmp_path / "a")
    assert names_in(tmp_path) == []


class Counting(nn.Linear):
    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extras_and_a_tensor_lr_are_those_of_the_moment_of_the_save(tmp_path):
    def make(number):
        model = Counting(2, 2)
        model.calls = number
        extra = {"step": number, "seen": [number], "set": {number}, "rng": [torch.full((2, 3), number).T], "raw": b"a"}
        return model, AdamW8bit(model.parameters(), lr=torch.tensor(float(number))), extra

    model, optimizer, extra = make(1)
    snapshotter = Snapshotter(fuse_(model, optimizer))
    job = snapshotter.take(tmp_path / "a", None, extra)
    model.calls = 2
    optimizer.param_groups[0]["lr"].fill_(2)
    extra["seen"].append(2), extra["set"].add(2), extra["rng"][0].fill_(2)
    assert writer.write(job) is None

    model, optimizer, extra = make(0)
    stock_load(tmp_path / "a", model, optimizer, extra)
    assert_same(values_in(extra), values_in(make(1)[2]))
    assert model.calls == 1 and optimizer.param_groups[0]["lr"] == 1


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (lambda: None, TypeError, r"extra\.thing cannot be saved"),
        (torch.empty(1, device="meta"), ValueError, r"extra\.thing is on the meta device"),
    ],
)
def test_an_extra_that_cannot_be_saved_is_named(value, error, message, tmp_path):
    with pytest.raises(error, match=message):
        save_in_process(fuse_(*build()), tmp_path / "a", extra={"thing": value})


def test_a_version_1_checkpoint_is_found_and_loads():
    """The golden checkpoint holds one step, at lr=0.25, from zero weights and with gradients of 1."""
    model = nn.Linear(64, 64, dtype=torch.bfloat16)
    optimizer, extra = AdamW8bit(model.parameters(), master_weight_bits=24), {"step": 0}
    stock_load(latest_checkpoint(Path(__file__).parents[1] / "golden"), model, optimizer, extra)
    assert extra == {"step": 1} and optimizer.param_groups[0]["lr"] == 0.25
    close = functools.partial(torch.allclose, rtol=1e-4)
    for param in model.parameters():
        state = optimizer.state[param]
        assert param.eq(-0.25).all() and state["step"] == 1
        assert close(state["exp_avg"], torch.tensor(0.1)) and close(state["exp_avg_sq"], torch.tensor(0.001))
