"""SGD8bit, Lion8bit, Muon8bit, step_in_backward and master weights, on real ranks."""

import copy
import functools
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import qtensor
from qtensor import AdamW8bit, Lion8bit, Muon8bit, SGD8bit, step_in_backward
from qtensor.distributed.whole_matrices import map_whole_matrices_
from qtensor.optim import muon
from qtensor.optim.applied_gradient import applied_gradient_of
from tests.distributed.test_optimizers import build, fit, load, parallelized, save, whole
from tests.optim.helpers import assert_same_bits, distance, is_8bit, train
from tests.tiny_models import mlp

MATRICES = (17, 256), (1, 8192), (129, 64), (4, 32, 48), (5, 3), (128, 320)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def leg(shapes, options, steps, source=None, destination=None):
    model, optimizer = build(shapes, seed=1 if source else 0, **options)
    if source:
        load(model, optimizer, source)
    train(optimizer, steps)
    if destination:
        save(model, optimizer, destination)
    assert any(map(is_8bit, optimizer.state[model[0]].values()))
    return [whole(value) for value in qtensor.master_state_dict(model, optimizer).values()]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (MATRICES, {"optimizer_class": SGD8bit, "momentum": 0.9, "nesterov": True}),
        (MATRICES, {"optimizer_class": Lion8bit, "dtype": torch.bfloat16}),
        (MATRICES, {"optimizer_class": Muon8bit}),
        (MATRICES, {"optimizer_class": Muon8bit, "dtype": torch.bfloat16, "master_weight_bits": 24}),
        ([(6 * 256 * 700,)], {}),  # a flat parameter whose shards end between blocks
    ],
)
def test_two_then_three_then_one_rank_give_the_bits_of_one_process(ranks, tmp_path, shapes, options):
    ranks.run(2, leg, shapes, options, range(2), None, tmp_path / "2")
    ranks.run(3, leg, shapes, options, range(2, 4), tmp_path / "2", tmp_path / "3")
    assert_same_bits(leg(shapes, options, [4], tmp_path / "3"), leg(shapes, options, range(5)))


def test_a_long_vector_whose_shards_cut_blocks_resumes(ranks, tmp_path):
    shapes = [(2**20 + 77,)]
    start = ranks.run(2, leg, shapes, {}, range(2), None, tmp_path)[0]
    unbroken = ranks.run(2, leg, shapes, {}, range(3))[0]
    assert_same_bits(ranks.run(2, leg, shapes, {}, [2], tmp_path)[0], unbroken)
    assert distance(ranks.run(3, leg, shapes, {}, [2], tmp_path)[0], unbroken, start) < 0.02


def map_under_every_placement():
    mesh, calls = init_device_mesh("cpu", (2, 2)), []
    choices = Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2)
    layouts = [[first, second] for first in choices for second in choices]
    cases = [(shape, layout) for shape in [(8, 5), (7, 9), (1, 3), (3, 5, 4)] for layout in layouts]
    cases += [((5, 4, 6), [Shard(0), Shard(2)]), ((2, 4, 6), [Shard(2), Shard(1)])]
    values = [torch.randint(9, shape).float() for shape, _ in cases]

    def distribute(tensors):
        pairs = zip(tensors, cases, strict=True)
        return [distribute_tensor(each.clone(), mesh, layout, src_data_rank=None) for each, (_, layout) in pairs]

    def function(matrix):
        calls.append(matrix.shape)
        return matrix.cumsum(-1).cumsum(-2)

    shards = [tensor.to_local().contiguous() for tensor in distribute(values)]
    map_whole_matrices_(function, shards, distribute(values))
    assert_same_bits(shards, [each.to_local() for each in distribute([v.cumsum(-1).cumsum(-2) for v in values])])
    return len(calls), sum(value.shape[:-2].numel() for value in values)


def test_each_matrix_is_handled_whole_and_once_under_any_placements(ranks):
    calls, matrices = zip(*ranks.run(4, map_under_every_placement), strict=True)
    assert sum(calls) == matrices[0] and max(calls) < 0.35 * matrices[0]


FULL_RANK_BATCH = 512  # orthogonalizing fills a gradient's null space with bf16's rounding errors


class MuonAndAdamW:
    def __init__(self, model, in_backward):
        matrices, vectors = ([param for param in model.parameters() if param.ndim == ndim] for ndim in (2, 1))
        # Column shards have other blocks, and orthogonalizing would lift the difference in their rounding.
        self.optimizers = [Muon8bit([{"params": matrices, "state_bits": 32}], lr=0.02), AdamW8bit(vectors)]
        self.in_backward = in_backward
        self.params, self.zero_grad = matrices + vectors, model.zero_grad
        for optimizer in self.optimizers * in_backward:
            step_in_backward(optimizer)

    def step(self):
        assert all((applied_gradient_of(param) is not None) == self.in_backward for param in self.params)
        for optimizer in self.optimizers:
            optimizer.step()


def fit_muon(kind):
    runs = []
    for in_backward in (False, True):
        with mock.patch.object(muon, "newton_schulz", wraps=muon.newton_schulz) as orthogonalize:
            runs.append(fit(model := parallelized(kind), MuonAndAdamW(model, in_backward), range(3), FULL_RANK_BATCH))
    assert_same_bits(*runs)
    return runs[0], orthogonalize.call_count


@pytest.mark.parametrize(("kind", "world_size"), [("hsdp", 4), ("tp", 2), ("2d", 4)])
def test_muon_shares_its_work_under_each_parallelism_and_in_backward(ranks, kind, world_size):
    params, calls = zip(*ranks.run(world_size, fit_muon, kind), strict=True)
    expected = fit(plain := mlp(96, 128), MuonAndAdamW(plain, False), range(3), FULL_RANK_BATCH)
    assert distance(params[0], expected, mlp(96, 128).parameters()) < 0.03
    assert sorted(calls)[-2:] == [3, 3] and sum(calls) == 6


def accumulate_under_fsdp2():
    runs = []
    for in_backward in (False, True):
        model, mesh = mlp(96, 128), init_device_mesh("cpu", (2,))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        optimizer = MuonAndAdamW(model, in_backward)
        for micro_batch in range(4):
            model.set_requires_gradient_sync(micro_batch % 2 == 1)
            x = torch.randn(8, 96, generator=torch.Generator().manual_seed(10 * dist.get_rank() + micro_batch))
            model(x).square().mean().backward()
            if micro_batch % 2:
                optimizer.step()
                optimizer.zero_grad()
        runs.append([whole(param) for param in model.parameters()])
    return runs


def test_fsdp2_accumulates_gradients_for_a_step_in_backward(ranks):
    assert_same_bits(*ranks.run(2, accumulate_under_fsdp2)[0])


def under_ddp():
    refused = functools.partial(pytest.raises, RuntimeError, match=r"DistributedDataParallel.*fully_shard")
    wrapped = parallelized("ddp")
    gc.freeze()
    with refused():
        step_in_backward(AdamW8bit(wrapped.parameters()))
    gc.unfreeze()
    copied = copy.deepcopy(wrapped)
    with refused():
        step_in_backward(AdamW8bit(copied.parameters()))
    step_in_backward(optimizer := AdamW8bit((model := mlp(96, 128)).parameters()))
    with refused():
        fit(nn.parallel.DistributedDataParallel(model), optimizer, [0])
    return list(model.parameters())


def test_ddp_is_refused_before_a_weight_changes(ranks):
    assert_same_bits(ranks.run(2, under_ddp)[0], mlp(96, 128).parameters())


def start_from_fp32():
    model = fully_shard(mlp(96, 127).bfloat16(), mesh=init_device_mesh("cpu", (2,)))
    optimizer, results = AdamW8bit(model.parameters(), master_weight_bits=32), []
    weights = mlp(96, 127, seed=1).state_dict()
    for _ in range(2):  # whole tensors, and then DTensors
        qtensor.load_master_state_dict(model, optimizer, weights)
        weights = qtensor.master_state_dict(model, optimizer)
        results.append({key: value.full_tensor() for key, value in weights.items()})
    return results


def test_a_sharded_model_starts_from_fp32_weights(ranks):
    expected = mlp(96, 127, seed=1).state_dict()
    torch.testing.assert_close(ranks.run(2, start_from_fp32)[0], [expected] * 2, rtol=2**-23, atol=0)
