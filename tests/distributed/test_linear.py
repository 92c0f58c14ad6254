"""The int8 backward pass of sharded layers."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import distribute_tensor

from qtensor import dequantized_backward
from qtensor.tensors.strict import strict_mode
from tests.distributed.test_int8_models import line, own, quantized, shard
from tests.tiny_models import activations, relative_error


def gradient(model, x):
    x = x.clone().requires_grad_()
    (model(x) * x.detach().flip(-1)).sum().backward()
    return x.grad


def errors_of_gradient(recipe, layout, hidden):
    x = activations(seed=5)[0]
    with dequantized_backward():
        expected = own(gradient(quantized(recipe, hidden=hidden), x), layout)
    model = shard(quantized(recipe, hidden=hidden), layout)
    with strict_mode():
        return [relative_error(gradient(run, own(x, layout)), expected) for run in (model, checkpoint_wrapper(model))]


@pytest.mark.parametrize(
    ("recipe", "layout", "world_size", "hidden"),
    [
        ("static", "tp", 2, 120),
        ("rotated dynamic", "int8 sequence", 2, 128),
        ("rotated dynamic", "sequence", 3, 120),  # the shards cut rotation blocks
        ("rotated", "fsdp", 3, 120),
        ("rotated dynamic", "2d", 4, 120),
    ],
)
def test_a_sharded_backward_pass_is_int8_and_near_the_dequantized_one(ranks, recipe, layout, world_size, hidden):
    for errors in ranks.run(world_size, errors_of_gradient, recipe, layout, hidden):
        assert all(1e-3 < error < 0.02 for error in errors)


def error_of_penalty(hidden):
    def penalty_gradient(model, x):
        model[1] = torch.nn.Tanh()
        (grad,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    x, whole = activations(seed=5)[0], quantized("rotated", hidden=hidden)
    sharded = shard(quantized("rotated", hidden=hidden), "tp")
    replicated = distribute_tensor(x.clone(), line())  # PyTorch cannot differentiate `from_local` twice
    with dequantized_backward():
        return relative_error(penalty_gradient(sharded, replicated).full_tensor(), penalty_gradient(whole, x))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="not even a float model can be differentiated twice")
@pytest.mark.parametrize("hidden", [128, 120])
def test_a_gradient_penalty_passes_through_tensor_parallelism(ranks, hidden):
    assert max(ranks.run(2, error_of_penalty, hidden)) < 1e-3


def write_between_the_passes():
    model = shard(quantized("dynamic"), "tp")
    output = model(activations()[0].requires_grad_())
    model[2].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_write_to_a_sharded_weight_between_the_two_passes_raises(ranks):
    ranks.run(2, write_between_the_passes)
