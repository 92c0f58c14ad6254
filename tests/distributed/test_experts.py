"""3-D expert weights under FSDP2, expert parallelism and torch.distributed.checkpoint, on real ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from qtensor import Int8Weight
from qtensor.distributed.dtensor import local
from qtensor.tensors.strict import strict_mode

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

EXPERTS, TOKENS = 4, 3


class Experts(nn.Module):
    """The second weight is transposed and rotated."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        static = {"input_scale": 0.03 + 0.01 * torch.rand(EXPERTS), "zero_point": torch.randint(-9, 9, (EXPERTS,))}
        up = Int8Weight.from_float(torch.randn(EXPERTS, 40, 16), smoothing=torch.rand(EXPERTS, 16) + 0.5, **static)
        down = Int8Weight.from_float(torch.randn(EXPERTS, 40, 16), transposed=True, rotation=8)
        self.up, self.down = nn.Parameter(up, requires_grad=False), nn.Parameter(down, requires_grad=False)

    def forward(self, x):
        offsets = torch.arange(1, len(x) + 1, dtype=torch.int32) * TOKENS
        hidden = F.grouped_mm(x.flatten(0, 1), local(self.up).mT, offs=offsets).relu()
        return torch.bmm(hidden.view(len(x), TOKENS, 40), local(self.down))


def inputs():
    return torch.randn(EXPERTS, TOKENS, 16, generator=torch.Generator().manual_seed(5))


def shard(model, layout):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if layout == "fsdp":
        return fully_shard(model, mesh=mesh)
    for name, weight in model.named_parameters():
        model.register_parameter(name, nn.Parameter(distribute_tensor(weight, mesh, [Shard(layout)]), False))
    return model


def output_and_gradient(model, x):
    x = x.clone().requires_grad_()
    with strict_mode():
        output = model(x)
    output.square().sum().backward()
    return output.detach(), x.grad


def compare_with_unsharded(layout):
    expected, rank = output_and_gradient(Experts(), inputs()), dist.get_rank()
    own = slice(None) if layout == "fsdp" else slice(2 * rank, 2 * rank + 2)
    model = shard(Experts(), layout)
    for _ in range(2):  # FSDP2's second all-gather refills the first one's tensor
        if len(inputs()[own]):
            torch.testing.assert_close(output_and_gradient(model, inputs()[own]), [each[own] for each in expected])


@pytest.mark.parametrize(("layout", "world_size"), [("fsdp", 2), ("fsdp", 3), (0, 2), (0, 3)])
def test_fsdp2_and_expert_parallelism_match_the_unsharded_layer(ranks, layout, world_size):
    ranks.run(world_size, compare_with_unsharded, layout)


def save(layout, folder):
    dcp.async_save(shard(Experts(), layout).state_dict(), checkpoint_id=folder).result()


def load(layout, folder):
    model = shard(Experts(seed=1), layout)
    dcp.load(state := model.state_dict(), checkpoint_id=folder)
    model.load_state_dict(state)
    for name, expected in Experts().named_parameters():
        with strict_mode():
            whole = model.get_parameter(name).full_tensor().clone()
        torch.testing.assert_close(whole._inner, expected._inner, rtol=0, atol=0)
        assert torch.equal(whole, expected)


@pytest.mark.parametrize(
    ("first", "second"), [((3, "fsdp"), (2, 0)), ((2, 0), (3, 1)), ((3, 2), (3, "fsdp")), ((2, 1), (3, 2))]
)
def test_a_checkpoint_loads_exactly_under_any_other_layout(ranks, tmp_path, first, second):
    ranks.run(first[0], save, first[1], tmp_path)
    ranks.run(second[0], load, second[1], tmp_path)


class OpCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


class Mesh:
    def __init__(self, size):
        self.size = lambda: size


@pytest.mark.parametrize("shape", [(8, 16), (2, 8, 16)])
def test_the_ops_of_an_all_gather_do_not_grow_with_the_world_size(shape):
    weight, counts = Int8Weight.from_float(torch.randn(shape), input_scale=0.1), set()
    for ranks in (2, 64):
        size = torch.Size((ranks * shape[0], *shape[1:]))
        with OpCount() as ops:
            parts, metadata = weight.fsdp_pre_all_gather(Mesh(ranks), size, None, None, None)
            whole, _ = weight.fsdp_post_all_gather(
                [torch.cat([part] * ranks) for part in parts], metadata, weight.dtype
            )
        counts.add(ops.count)
        assert torch.equal(whole, torch.cat([weight.dequantize()] * ranks))
    assert len(counts) == 1
