import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from qtensor import Int8Weight, OptimState8bit
from tests.traffic import Traffic


def make(kind, shape, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    if kind == "state":
        return OptimState8bit.from_float(values, block_size=16)
    transposed = kind == "transposed weight"
    smoothing = torch.linspace(1, 2, shape[0 if transposed else 1])
    rotation = 8 if kind == "rotated weight" else 1
    return Int8Weight.from_float(
        values, input_scale=0.1, zero_point=5, smoothing=smoothing, transposed=transposed, rotation=rotation
    )


def there_and_back(kind, shape, first, second):
    original, mesh = make(kind, shape), init_device_mesh("cpu", (dist.get_world_size(),))
    sharded = distribute_tensor(original, mesh, [first])
    moved = sharded.redistribute(placements=[second])
    assert type(sharded.to_local()) is type(moved.to_local()) is type(original)
    return sharded.full_tensor(), moved.full_tensor()


placements = st.sampled_from([Shard(0), Shard(1), Replicate()])
kinds = st.sampled_from(["state", "weight", "transposed weight", "rotated weight"])


@settings(max_examples=80, phases=[Phase.explicit, Phase.generate])  # a failure restarts the ranks, so no shrinking
@given(kinds, st.tuples(st.integers(1, 20), st.integers(1, 40)), placements, placements, st.integers(1, 4))
@example("weight", (1, 2), Shard(1), Shard(0), 4)
def test_a_tensor_survives_any_distribution(ranks, kind, shape, first, second, world_size):
    original = make(kind, shape)
    for gathered in (
        tensor for tensors in ranks.run(world_size, there_and_back, kind, shape, first, second) for tensor in tensors
    ):
        assert type(gathered) is type(original)
        if kind == "state" and Shard(1) in (first, second):
            torch.testing.assert_close(
                gathered.dequantize(), original.dequantize(), rtol=0, atol=0.03 * original.abs().max()
            )
        else:
            assert torch.equal(gathered, original)
        if kind != "state":
            assert torch.equal(gathered.smoothing, original.smoothing) and gathered.zero_point == 5


def exchange(kind, name):
    rank, group, whole = dist.get_rank(), dist.group.WORLD, make(kind, (256, 256))
    halves = [half.clone() for half in whole.chunk(2)]
    mine, quarters, blank = halves[rank], whole.chunk(4), torch.zeros_like(halves[0])
    with Traffic() as traffic:
        if name == "all_gather":
            dist.all_gather(parts := [blank, blank.clone()], mine)
            result, expected = torch.cat(parts), whole
        elif name == "all_gather_into_tensor":
            dist.all_gather_into_tensor(result := torch.zeros_like(whole), mine)
            expected = whole
        elif name == "functional all_gather":
            result, expected = functional.all_gather_tensor(mine, 0, group), whole
        elif name == "legacy all_gather":
            result, expected = torch.ops.c10d_functional.all_gather_into_tensor(mine, "", [0, 1], 2), whole
        elif name == "scatter":
            dist.scatter(result := blank, halves if rank == 0 else None)
            expected = mine
        elif name == "all_to_all":
            dist.all_to_all_single(result := blank, mine)
            expected = torch.cat(quarters[rank::2])
        elif name == "functional all_to_all":
            result, expected = functional.all_to_all_single(mine, None, None, group), torch.cat(quarters[rank::2])
        else:
            result = torch.ops._dtensor.shard_dim_alltoall(mine, 0, 1, group.group_name)
            expected = whole.chunk(2, dim=1)[rank]
    assert torch.equal(result + 0, expected)
    return traffic.dtypes


@pytest.mark.parametrize("kind", ["state", "weight"])
@pytest.mark.parametrize(
    "name",
    [
        "all_gather",
        "all_gather_into_tensor",
        "functional all_gather",
        "legacy all_gather",
        "scatter",
        "all_to_all",
        "functional all_to_all",
        "shard_dim",
    ],
)
def test_collectives_move_bytes_and_lose_nothing(ranks, kind, name):
    assert ranks.run(2, exchange, kind, name) == [{torch.uint8}] * 2


def broadcast_to_plain_and_reduce():
    state = make("state", (8, 40))
    received = state if dist.get_rank() == 0 else torch.zeros(8, 40)
    dist.broadcast(received, 0)
    dist.all_reduce(doubled := state.clone())
    return torch.equal(received, state) and torch.equal(doubled, state * 2)


def test_a_broadcast_reaches_a_plain_tensor_and_a_reduction_writes_back(ranks):
    assert all(ranks.run(2, broadcast_to_plain_and_reduce))


def with_plain_single_tensors():
    parts, plain = [make("weight", (8, 40)) for _ in range(2)], torch.ones(8, 40)
    calls = [(dist.all_gather, parts, plain), *((each, plain, parts) for each in (dist.gather, dist.scatter))]
    for collective, *operands in [*calls, (dist.reduce_scatter, plain, parts)]:
        with pytest.raises(TypeError, match="must be quantized too"):
            collective(*operands)


def test_a_list_of_quantized_tensors_beside_a_plain_one_is_refused(ranks):
    ranks.run(2, with_plain_single_tensors)


def distribute_the_first_ranks():
    first, mesh = make("rotated weight", (8, 20)), init_device_mesh("cpu", (2,))
    for placement in (Replicate(), Shard(1)):
        own = Int8Weight.from_float(torch.randn(8, 20), input_scale=7.0) if dist.get_rank() else first
        whole = distribute_tensor(own, mesh, [placement]).full_tensor()
        torch.testing.assert_close(whole._inner, first._inner, rtol=0, atol=0)
        assert whole.rotation == first.rotation


def test_distributing_a_weight_gives_every_rank_its_scales_and_rotation(ranks):
    ranks.run(2, distribute_the_first_ranks)
