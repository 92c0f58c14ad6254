import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from qtensor import AdamW8bit, Int8DynamicConfig, Int8StaticConfig, quantize_
from tests.tiny_models import activations, mlp


def unfrozen():
    quantize_(model := mlp(), Int8DynamicConfig())
    return model.requires_grad_(True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.LBFGS, {}),
        (AdamW8bit, {}),
    ],
)
def test_any_optimizer_refuses_an_unfrozen_weight_by_name_before_it_steps(kind, options):
    model = unfrozen()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"0\.weight is an unfrozen Int8Weight.*requires_grad_\(False\)"):
        kind(model.named_parameters(), **options).step(lambda: model(activations()[0]).sum().backward())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize("alias", [lambda weight: weight, lambda weight: weight.data, torch.detach])
def test_a_hand_written_step_is_refused(alias):
    model = unfrozen()
    model(activations()[0]).sum().backward()
    weight = model[0].weight
    with torch.no_grad(), pytest.raises(ValueError, match="unfrozen Int8Weight"):
        alias(weight).sub_(weight.grad, alpha=1e-3)


def test_an_optimizer_that_holds_only_float_parameters_still_steps():
    model = unfrozen()
    bias = model[2].bias
    expected = bias.detach() - 24
    model(activations()[0]).sum().backward()
    torch.optim.SGD([bias], lr=1).step()
    torch.testing.assert_close(bias, expected)


def step_sharded():
    model = fully_shard(unfrozen(), mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    with pytest.raises(ValueError, match=r"Parameter 0 of group 0, of shape \[100, 48\], is an unfrozen Int8Weight"):
        torch.optim.AdamW(model.parameters()).step()


def test_a_sharded_unfrozen_weight_is_refused(ranks):
    ranks.run(2, step_sharded)


@pytest.mark.parametrize("keep_vars", [False, True])
def test_int8_weights_that_are_assigned_to_a_float_model_are_frozen(keep_vars):
    quantize_(source := mlp(), Int8StaticConfig(activations()))
    model = mlp(seed=1)
    model.load_state_dict(source.state_dict(keep_vars=keep_vars), assign=True)
    assert [name for name, param in model.named_parameters() if param.requires_grad] == ["0.bias", "2.bias"]
    assert isinstance(model[0].weight, nn.Parameter)
    assert "FrozenLinear" in model(activations()[0]).grad_fn.name()  # the fast path
