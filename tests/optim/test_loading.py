import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from qtensor import AdamW8bit
from tests.optim.helpers import assert_same_bits, distance, is_8bit, parameters, reloaded, train

SHAPES = (64, 256), (7,)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_a_resume_in_a_new_process_gives_the_same_bits(tmp_path):
    whole, halted = parameters(*SHAPES, dtype=torch.bfloat16), parameters(*SHAPES, dtype=torch.bfloat16)
    train(AdamW8bit(whole), range(6))
    optimizer = AdamW8bit(halted)
    train(optimizer, range(3))
    torch.save((halted, optimizer.state_dict()), tmp_path / "run.pt")
    script = """
import sys, torch, qtensor
from tests.optim.helpers import train
params, state = torch.load(sys.argv[1], weights_only=True)
optimizer = qtensor.AdamW8bit(params)
optimizer.load_state_dict(state)
assert {value.dtype for state in optimizer.state.values() for value in state.values()} == {torch.float32}
train(optimizer, range(3, 6))
torch.save(params, sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "run.pt"], check=True)
    assert_same_bits(torch.load(tmp_path / "run.pt", weights_only=True), whole)


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"master_weight_bits": 24}, {"master_weight_bits": 32}])
@pytest.mark.parametrize("save", [dcp.save, lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result()])
def test_a_resume_through_dcp_gives_the_same_bits(tmp_path, options, save):
    def build(seed):
        model = nn.ParameterList(parameters(*SHAPES, dtype=torch.bfloat16, seed=seed))
        return model, AdamW8bit(model.parameters(), **options)

    model, optimizer = build(0)
    train(optimizer, range(3))
    save(dict(zip(["model", "optim"], get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    train(optimizer, range(3, 6))

    resumed, optimizer = build(1)
    weights, state = get_state_dict(resumed, optimizer)
    dcp.load({"model": weights, "optim": state}, checkpoint_id=tmp_path)
    set_state_dict(resumed, optimizer, model_state_dict=weights, optim_state_dict=state)
    train(optimizer, range(3, 6))
    assert_same_bits(resumed, model)


def test_a_32_bit_group_stays_so_after_a_resume():
    def build():
        table, other = parameters((1000, 64), (1000, 64))
        return AdamW8bit([{"params": [table], "state_bits": 32}, {"params": [other]}])

    saved, resumed = build(), build()
    train(saved, range(2))
    resumed.load_state_dict(reloaded(saved.state_dict()))
    train(resumed, [2])
    assert [is_8bit(state["exp_avg"]) for state in resumed.state.values()] == [False, True]


def test_state_starts_with_the_first_gradient_and_frozen_state_is_kept():
    def run(resume):
        early, late, frozen = params = parameters(*[(64, 256)] * 3)
        optimizer = AdamW8bit(params)
        late.requires_grad_(False)
        train(optimizer, range(2))
        early.requires_grad_(False), late.requires_grad_(True), frozen.requires_grad_(False)
        if resume:
            saved, optimizer = reloaded(optimizer.state_dict()), AdamW8bit(params)
            optimizer.load_state_dict(saved)
        train(optimizer, range(2, 5))
        early.requires_grad_(True)
        train(optimizer, [5])
        assert [optimizer.state[param]["step"] for param in params] == [3, 4, 2]
        return params

    assert_same_bits(run(resume=True), run(resume=False))


def test_loading_fills_own_storage_and_shares_none():
    source, optimizer = AdamW8bit(parameters(*SHAPES)), AdamW8bit(parameters(*SHAPES))
    train(source, range(3))
    train(optimizer, [9])
    own, before = [dict(state) for state in optimizer.state.values()], copy.deepcopy(source.state_dict()["state"])
    optimizer.load_state_dict(source.state_dict())
    train(optimizer, [3])
    torch.testing.assert_close(source.state_dict()["state"], before, rtol=0, atol=0)
    for state, kept in zip(optimizer.state.values(), own, strict=True):
        assert all(state[key] is kept[key] for key in kept)


def test_load_hooks_see_the_whole_state():
    source, optimizer, seen = AdamW8bit(parameters(*SHAPES)), AdamW8bit(parameters(*SHAPES)), []
    train(source, [0])
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: seen.append(len(state_dict["state"])))
    optimizer.register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    optimizer.load_state_dict(source.state_dict())
    assert seen == [2, 2]


@pytest.mark.parametrize(("first", "second"), [(torch.optim.AdamW, AdamW8bit), (AdamW8bit, torch.optim.AdamW)])
def test_a_run_passes_between_fp32_and_8_bit(first, second):
    params = parameters(*SHAPES)
    optimizer = first(params, lr=1e-2, amsgrad=True)
    train(optimizer, range(10))
    start, taken_over = copy.deepcopy(params), copy.deepcopy(params)
    successor = second(taken_over)
    successor.load_state_dict(reloaded(getattr(optimizer, "float_state_dict", optimizer.state_dict)()))
    train(optimizer, range(10, 15))
    train(successor, range(10, 15))
    assert distance(taken_over, params, start) < 0.02
    assert is_8bit(successor.state[taken_over[0]]["exp_avg"]) == (second is AdamW8bit)


def test_dropping_master_weights_warns():
    source = AdamW8bit(parameters(*SHAPES, dtype=torch.bfloat16), master_weight_bits=32)
    train(source, [0])
    with pytest.warns(UserWarning, match="master_weight_bits"):
        AdamW8bit(parameters(*SHAPES, dtype=torch.bfloat16)).load_state_dict(source.state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(exp_avg=torch.zeros(1)), r"parameter 1 .* has shape \[1\]"),
        (lambda state: state.pop("exp_avg_sq"), "has no exp_avg_sq"),
        (lambda state: state["exp_avg_sq"].neg_(), "negative"),
        (lambda state: state.update(step=-1), "step count"),
        (lambda state: state.update(exp_avg=torch.zeros(7, dtype=torch.uint8)), "is torch.uint8"),
    ],
)
def test_a_bad_state_dict_is_refused_and_changes_nothing(damage, message):
    source, optimizer = torch.optim.AdamW(parameters(*SHAPES), lr=0.5), AdamW8bit(parameters(*SHAPES))
    train(source, range(3))
    train(optimizer, [9])
    saved, before = source.state_dict(), copy.deepcopy(optimizer.state_dict())
    damage(saved["state"][1])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


def test_a_group_without_options_warns_that_it_keeps_its_own():
    optimizer = AdamW8bit([torch.nn.Parameter(torch.ones(3))], lr=0.25)
    with pytest.warns(UserWarning, match="Group 0 of the state dict has no options"):
        optimizer.load_state_dict({"state": {}, "param_groups": [{"params": [0]}]})
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_the_names_of_another_split_are_not_taken():
    optimizer = AdamW8bit(torch.nn.Linear(2, 2).named_parameters())
    (state := optimizer.state_dict())["param_groups"][0]["param_names"] = ["other"]
    optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]
