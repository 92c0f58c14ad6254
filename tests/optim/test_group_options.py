"""Every option that the constructor takes also works for one parameter group."""

import inspect

import pytest
import torch
import torch.distributed.checkpoint as dcp

from qtensor import Adam8bit, AdamW8bit
from tests.optim.helpers import assert_same_bits, parameters, reloaded, train

OPTIONS = {
    "lr": 0.5,
    "betas": (0.5, 0.6),
    "eps": 0.3,
    "weight_decay": 5.0,
    "amsgrad": True,
    "maximize": True,
    "block_size": 32,
    "bf16_stochastic_round": False,
    "master_weight_bits": 32,
    "decoupled_weight_decay": True,
}
WITHOUT_EFFECT_ON_A_CPU = {"params", "foreach", "fused", "capturable", "differentiable"}


def two_groups(own, **defaults):
    params = parameters((64, 256), (64, 256), dtype=torch.bfloat16)
    options = {"lr": 0.02, "weight_decay": 1.0, "betas": (0.9, 0.5)} | defaults
    return Adam8bit([{"params": params[:1]}, {"params": params[1:]} | own], **options), params


def test_the_table_has_every_option():
    assert {*OPTIONS, *WITHOUT_EFFECT_ON_A_CPU} == set(inspect.signature(Adam8bit).parameters)


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_in_a_group_acts_on_that_group_alone_across_a_resume(name):
    option = {name: OPTIONS[name]}
    (first, params), (everywhere, with_it), (nowhere, without_it) = (
        two_groups(option),
        two_groups({}, **option),
        two_groups({}),
    )
    train(first, range(2))
    resumed = Adam8bit([{"params": params[:1]}, {"params": params[1:]} | option])
    resumed.load_state_dict(reloaded(first.state_dict()))
    train(resumed, range(2, 5))
    for optimizer in (everywhere, nowhere):
        train(optimizer, range(5))
    assert_same_bits(params, [without_it[0], with_it[1]])
    assert not torch.equal(with_it[1], without_it[1])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_group_keeps_its_option_when_a_checkpoint_lacks_it(tmp_path):
    (saved, _), (optimizer, params) = two_groups({}), two_groups({"master_weight_bits": 24})
    train(saved, range(2))
    optimizer.load_state_dict(saved.state_dict())
    assert ["master_high" in optimizer.state[param] for param in params] == [False, True]

    train(saved, [2])
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(optimizer.state_dict(), checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert optimizer.state[params[1]]["step"] == 3


@pytest.mark.parametrize("option", [{"block_size": 100}, {"master_weight_bits": 16}, {"state_bits": 4}])
def test_a_bad_option_is_refused_when_it_is_given_or_edited(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        AdamW8bit([{"params": parameters((4,))} | option])
    optimizer = AdamW8bit(params := parameters((4,)))
    optimizer.param_groups[0] |= option
    with pytest.raises(ValueError, match=next(iter(option))):
        train(optimizer, [0])
    assert_same_bits(params, parameters((4,)))
