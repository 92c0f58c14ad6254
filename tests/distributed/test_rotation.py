"""Sharded models whose rotation a checkpoint changes, and whose shards cut through rotation blocks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from qtensor import Int8Weight
from tests.kernels.cases import signed_weight
from tests.tiny_models import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

MERGED = 0.06  # four layers that are rounded four times. The update changes the output by about a half.
X = torch.randn(64, 24, generator=torch.Generator().manual_seed(9))


class Transposed(nn.Module):
    """As GPT-2's Conv1D, whose dim 0 is its input."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)

    def forward(self, x):
        return x @ self.weight


def build(rotation=None, seed=0):
    """The last layer is so small that a rank's shard of it is empty."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(24, 84), nn.Linear(84, 22), Transposed(22, 12), nn.Linear(12, 1, bias=False))
    for layer in model if rotation else ():
        transposed = isinstance(layer, Transposed)
        smoothing = torch.rand(layer.weight.shape[0 if transposed else 1]) + 0.5
        weight = Int8Weight.from_float(layer.weight, smoothing=smoothing, rotation=rotation, transposed=transposed)
        layer.weight = nn.Parameter(weight, requires_grad=False)
    return model


def shard(model, layout):
    if layout == "2d":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["dp"])
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if layout == "tp":
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    dim = 1 if layout == "fsdp dim 1" else 0
    return fully_shard(model, mesh=mesh, shard_placement_fn=lambda param: Shard(min(dim, param.ndim - 1)))


def load(model, folder):
    dcp.load(state := model.state_dict(), checkpoint_id=folder)
    model.load_state_dict(state)
    return model


def output_and_gradient(model):
    x = X.clone().requires_grad_()
    output = model(x)
    output.sum().backward()
    return output.detach(), x.grad


def assert_like(model, expected, tolerance):
    output, gradient = map(relative_error, output_and_gradient(model), output_and_gradient(expected))
    assert output < tolerance and gradient < max(tolerance, 0.04), (output, gradient)


def load_each_rotation(layout, folder):
    model = shard(build(16, seed=1), layout)
    model(X).sum().backward()
    for rotation in (1, 8):
        assert_like(load(model, folder / str(rotation)), build(rotation), 1e-5)
        dcp.save(model.state_dict(), checkpoint_id=folder / f"sharded {rotation}")
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        for name, weight in build(rotation).named_parameters():
            assert isinstance(state[name], Int8Weight) == isinstance(weight, Int8Weight)
            assert torch.equal(state[name], weight)


LAYOUTS = [("tp", 3), ("fsdp", 3), ("fsdp dim 1", 2), ("2d", 4)]


@pytest.mark.parametrize(("layout", "world_size"), LAYOUTS)
def test_a_model_that_has_run_takes_the_rotation_of_each_checkpoint(ranks, tmp_path, layout, world_size):
    for rotation in (1, 8):
        dcp.save(build(rotation).state_dict(), checkpoint_id=tmp_path / str(rotation))
    ranks.run(world_size, load_each_rotation, layout, tmp_path)
    for stored, built in [(1, 16), (8, 1)]:
        assert torch.equal(load(build(built, seed=1), tmp_path / f"sharded {stored}")(X), build(stored)(X))
    floats = load(build(seed=1), tmp_path / "sharded 8")
    assert all(map(torch.equal, floats.parameters(), build(8).parameters()))


def save_unrotated(folder):
    for layout in ("tp", "fsdp"):
        dcp.save(shard(build(1), layout).state_dict(), checkpoint_id=folder / layout)


def load_unrotated(folder):
    for stored, layout in [("tp", "tp"), ("tp", "fsdp"), ("fsdp", "tp")]:
        assert_like(load(shard(build(128, seed=1), layout), folder / stored), build(1), 1e-5)


def test_unrotated_shards_load_into_a_rotated_model_at_another_world_size(ranks, tmp_path):
    ranks.run(2, save_unrotated, tmp_path)
    ranks.run(3, load_unrotated, tmp_path)


def updated(model):
    torch.manual_seed(3)
    for weight in (layer.weight for layer in model):
        update = 0.05 * torch.randn(weight.shape)
        if hasattr(weight, "placements"):
            update = distribute_tensor(update, weight.device_mesh, weight.placements, src_data_rank=None)
        weight.data += update
    return model


def write_floats(layout, folder):
    model = load(shard(build(16, seed=1), layout), folder / "floats")
    assert_like(model, build(), 0.04)
    set_model_state_dict(model, build(16).state_dict(), options=StateDictOptions(full_state_dict=True))
    assert_like(model, build(16), 1e-5)
    if layout != "tp":
        model.reshard()
    assert_like(updated(model), updated(build()), MERGED)
    dcp.save(model.state_dict(), checkpoint_id=folder / "merged")


def load_merged(folder):
    assert_like(load(shard(build(16, seed=1), "tp"), folder / "merged"), updated(build()), MERGED)


@pytest.mark.parametrize(("layout", "world_size"), [("tp", 2), *LAYOUTS[1:]])
def test_cut_shards_take_floats_and_a_merge_and_are_then_resharded(ranks, tmp_path, layout, world_size):
    dcp.save(build().state_dict(), checkpoint_id=tmp_path / "floats")
    ranks.run(world_size, write_floats, layout, tmp_path)
    ranks.run(3, load_merged, tmp_path)


def run_with_signs(layout, folder):
    def with_signs(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(24, 768), nn.Linear(768, 22))
        floats, (codes, scale, smoothing, values) = copy.deepcopy(model), signed_weight(22, 768)
        weight = Int8Weight.from_codes(codes, scale, smoothing=smoothing, rotation=256)
        model[1].weight, floats[1].weight = nn.Parameter(weight, requires_grad=False), nn.Parameter(values)
        return model, floats

    model, floats = with_signs(0)
    dcp.save(shard(model, layout).state_dict(), checkpoint_id=folder)
    assert_like(model, floats, 0.015)
    model = load(shard(with_signs(1)[0], "tp"), folder)
    assert_like(model, floats, 0.015)
    assert_like(updated(model), updated(floats), 0.025)


@pytest.mark.parametrize("layout", ["tp", "fsdp dim 1"])
def test_shards_that_cut_convrots_blocks_of_256_keep_their_signs(ranks, tmp_path, layout):
    ranks.run(2, run_with_signs, layout, tmp_path)


def load_on_one_rank():
    model = shard(nn.Sequential(build(16)[0]), "fsdp")
    if dist.get_rank():
        model[0].weight.to_local().copy_(build(1)[0].weight[42:])
    with pytest.raises(ValueError, match="same checkpoint on every rank"):
        model(X)


def test_shards_with_different_rotations_raise(ranks):
    ranks.run(2, load_on_one_rank)


class Stack(nn.Module):
    def __init__(self, transposed):
        super().__init__()
        torch.manual_seed(0)
        weight = Int8Weight.from_float(torch.randn(2, 24, 24), rotation=16, transposed=transposed)
        self.weight, self.transposed = nn.Parameter(weight, requires_grad=False), transposed

    def forward(self, x):
        return torch.bmm(x, self.weight if self.transposed else self.weight.mT)


def shard_experts():
    mesh, x = init_device_mesh("cpu", (2,)), X.expand(2, -1, -1)
    for transposed in (False, True):
        for dim in (1, 2):
            model = fully_shard(Stack(transposed), mesh=mesh, shard_placement_fn=lambda _, dim=dim: Shard(dim))
            assert torch.equal(model(x), Stack(transposed)(x))
    own = distribute_tensor(Stack(False).weight, mesh, [Shard(2)]).to_local()
    dist.all_reduce(output := torch.bmm(x.chunk(2, dim=2)[dist.get_rank()], own.mT))
    assert relative_error(output, x @ Stack(False).weight.dequantize().mT) < 0.02


def test_experts_are_sharded_on_their_channels(ranks):
    ranks.run(2, shard_experts)
