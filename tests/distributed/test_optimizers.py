"""The optimizer under stock DTensor, FSDP2 and torch.distributed.checkpoint, on real ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from qtensor import AdamW8bit, OptimState8bit
from tests.optim.helpers import assert_same_bits, distance, gradient, is_8bit, parameters, train
from tests.tiny_models import mlp, relative_error

SHAPES = (17, 256), (1, 8192), (129, 64), (6, 1024), (128, 576), (32, 16, 3, 3), (7,)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def build(shapes, dtype=torch.float32, dim=0, seed=0, optimizer_class=AdamW8bit, **options):
    params = parameters(*shapes, dtype=dtype, seed=seed)
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        layouts = [[Replicate() if dim is None else Shard(min(dim, param.ndim - 1))] for param in params]
        params = [
            nn.Parameter(distribute_tensor(p.data, mesh, layout)) for p, layout in zip(params, layouts, strict=True)
        ]
    model = nn.ParameterList(params)
    return model, optimizer_class(model.parameters(), lr=1e-2, **options)


def save(model, optimizer, folder, how=None):
    state = dict(zip(["model", "optim"], get_state_dict(model, optimizer), strict=True))
    if how is None:
        dcp.save(state, checkpoint_id=folder)
    else:
        dcp.async_save(state, checkpoint_id=folder, async_checkpointer_type=AsyncCheckpointerType(how)).result()


def load(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optim": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def leg(shapes, steps, source=None, destination=None, options=None, how=None):
    """Resume, train and save. Returns the whole parameters and first moments."""
    model, optimizer = build(shapes, seed=1 if source else 0, **options or {})
    if source:
        load(model, optimizer, source)
    train(optimizer, steps)
    if destination:
        save(model, optimizer, destination, how)
    moments = [optimizer.state[param]["exp_avg"] for param in model]
    assert [moment.shape for moment in moments] == [param.shape for param in model]
    return [whole(param) for param in model], [whole(moment) for moment in moments]


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16, "amsgrad": True}, {"dtype": torch.bfloat16, "master_weight_bits": 24}]
)
def test_two_then_three_then_one_rank_give_the_bits_of_one_process(ranks, tmp_path, options):
    ranks.run(2, leg, SHAPES, range(3), None, tmp_path / "2", options)
    ranks.run(3, leg, SHAPES, range(3, 6), tmp_path / "2", tmp_path / "3", options)
    for resumed, unbroken in zip(
        leg(SHAPES, range(6, 9), tmp_path / "3", None, options), leg(SHAPES, range(9), options=options), strict=True
    ):
        assert_same_bits(resumed, unbroken)


@settings(max_examples=12, phases=[Phase.explicit, Phase.generate])
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(60, 700)),
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    dims=st.tuples(*[st.sampled_from([None, 0, 1])] * 2),
)
@example(shape=(1601, 1280), sizes=(4, 3), dims=(0, 0))
@example(shape=(64, 384), sizes=(2, 2), dims=(0, 1))
@example(shape=(64, 384), sizes=(2, 3), dims=(1, 0))
@example(shape=(2048, 5), sizes=(4, 2), dims=(1, 1))
def test_resharding_costs_at_most_one_requantization(ranks, tmp_path_factory, shape, sizes, dims):
    folder = tmp_path_factory.mktemp("checkpoint")
    _, (saved,) = ranks.run(sizes[0], leg, [shape], range(3), None, folder, {"dim": dims[0]})[0]
    _, (loaded,) = ranks.run(sizes[1], leg, [shape], [], folder, None, {"dim": dims[1]})[0]
    assert is_8bit(saved) == is_8bit(loaded) == (saved.numel() >= 4096)
    if is_8bit(saved):
        shards = saved.dequantize().chunk(sizes[1] if dims[1] == 1 else 1, dim=1)
        saved = torch.cat([OptimState8bit.from_float(shard).dequantize() for shard in shards], dim=1)
    assert torch.equal(loaded, saved)


def replicated():
    model, optimizer = build(SHAPES, torch.bfloat16, dim=None)
    train(optimizer, range(5))
    return [param.to_local().detach() for param in model]


def test_replicas_stay_identical_under_stochastic_rounding(ranks):
    assert_same_bits(*ranks.run(2, replicated))


def with_partial_gradients():
    model, optimizer = build([(64, 256)])
    mesh, expected = model[0].device_mesh, gradient(model[0], 0, 0)
    model[0].grad = DTensor.from_local(expected * (3 if dist.get_rank() else -2), mesh, [Partial()])
    optimizer.step()
    return whole(model[0])


def test_a_partial_gradient_is_reduced_first(ranks):
    torch.testing.assert_close(ranks.run(2, with_partial_gradients)[0], leg([(64, 256)], [0])[0][0])


def test_an_async_save_in_a_thread_resumes(ranks, tmp_path):
    ranks.run(2, leg, SHAPES, range(3), None, tmp_path, None, "thread")
    assert_same_bits(leg(SHAPES, range(3, 5), tmp_path)[0], leg(SHAPES, range(5))[0])


def save_in_a_process(folder):
    from torch.distributed.checkpoint import _async_process_executor

    leg(SHAPES, range(3), None, folder, None, "process")
    _async_process_executor._CHECKPOINT_PROCESS = None  # it belongs to this process group


def test_an_async_save_in_a_process_resumes(ranks, tmp_path):
    ranks.run(2, save_in_a_process, tmp_path)
    assert_same_bits(leg(SHAPES, range(3, 5), tmp_path)[0], leg(SHAPES, range(5))[0])


@pytest.mark.parametrize("classes", [(torch.optim.AdamW, AdamW8bit), (AdamW8bit, torch.optim.AdamW)])
def test_checkpoints_pass_between_fp32_and_8_bit_state(ranks, tmp_path, classes):
    first, second = ({"optimizer_class": kind} for kind in classes)
    start, _ = ranks.run(2, leg, SHAPES, range(5), None, tmp_path, first)[0]
    params, moments = ranks.run(3, leg, SHAPES, range(5, 8), tmp_path, None, second)[0]
    assert distance(params, leg(SHAPES, range(8), options=first)[0], start) < 0.02
    assert is_8bit(moments[0]) == (classes[1] is AdamW8bit)


def test_a_checkpoint_converts_to_one_torch_save_file(ranks, tmp_path):
    _, moments = ranks.run(2, leg, SHAPES, range(3), None, tmp_path / "dcp")[0]
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt", weights_only=True)["optim"]["state"]
    assert_same_bits([state[str(index)]["exp_avg"] for index in range(len(SHAPES))], moments)


def save_state_alone(shape, folder):
    model, optimizer = build([shape])
    train(optimizer, [0])
    dcp.save(get_state_dict(model, optimizer)[1]["state"], checkpoint_id=folder)


@pytest.mark.parametrize("shape", [(2048, 256), (2048, 257)])
def test_moments_take_a_byte_and_a_twentieth_on_disk(ranks, tmp_path, shape):
    ranks.run(2, save_state_alone, shape, tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 1.05 * 2 * shape[0] * shape[1]


def load_and_fail(shapes, folder):
    with pytest.raises(dcp.CheckpointException) as failure:
        leg(shapes, [], folder)
    return str(failure.value)


def test_a_truncated_shard_or_another_shape_raises_on_every_rank(ranks, tmp_path):
    ranks.run(2, leg, [(64, 256)], [0], None, tmp_path)
    assert all("Size mismatch" in message for message in ranks.run(2, load_and_fail, [(64, 320)], tmp_path))
    shard = tmp_path / "__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-3000])
    assert all(ranks.run(2, load_and_fail, [(64, 256)], tmp_path))


def parallelized(kind, seed=0):
    model = mlp(96, 128, seed)
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if kind == "fsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    if kind != "hsdp":
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model if kind == "tp" else fully_shard(model, mesh=mesh if kind == "hsdp" else mesh["dp"])


def fit(model, optimizer, steps, batch=8):
    for step in steps:
        x = torch.randn(batch, 96, generator=torch.Generator().manual_seed(step))
        (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(param).clone() for param in model.parameters()]


STATE_DICT_OPTIONS = [
    {},
    {"cpu_offload": True},
    {"flatten_optimizer_state_dict": True},
    {"full_state_dict": True},
    {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True},
]


def fit_and_resume(kind, folder):
    model = parallelized(kind)
    optimizer = AdamW8bit(model.parameters(), lr=1e-2)
    fit(model, optimizer, range(3))
    save(model, optimizer, folder)
    saved = [copy.deepcopy(get_state_dict(model, optimizer, options=StateDictOptions(**o))) for o in STATE_DICT_OPTIONS]
    unbroken = fit(model, optimizer, range(3, 6))
    for options, state in zip([None, *STATE_DICT_OPTIONS], [None, *saved], strict=True):
        model = parallelized(kind, seed=1)
        optimizer = AdamW8bit(model.parameters())
        if options is None:
            load(model, optimizer, folder)
        else:
            set_model_state_dict(model, state[0], options=StateDictOptions(**options))
            set_optimizer_state_dict(model, optimizer, state[1], options=StateDictOptions(**options))
        resumed = fit(model, optimizer, range(3, 6))
        if kind == "2d" and "full_state_dict" in (options or {}):  # gathering column shards further rounds them again
            assert distance(resumed, unbroken, mlp(96, 128).parameters()) < 0.005
        else:
            assert_same_bits(resumed, unbroken)
        assert is_8bit(optimizer.state[next(model.parameters())]["exp_avg_sq"])
    return unbroken


@pytest.mark.parametrize(
    ("kind", "world_size"), [("ddp", 2), ("fsdp", 2), ("fsdp", 3), ("hsdp", 4), ("tp", 2), ("2d", 4)]
)
def test_each_parallelism_trains_and_resumes_by_every_route(ranks, tmp_path, kind, world_size):
    sharded = ranks.run(world_size, fit_and_resume, kind, tmp_path)[0]
    plain, resumed = mlp(96, 128), mlp(96, 128, seed=1)
    expected = fit(plain, torch.optim.AdamW(plain.parameters(), lr=1e-2), range(6))
    assert distance(sharded, expected, mlp(96, 128).parameters()) < 0.03
    optimizer = AdamW8bit(resumed.parameters())
    load(resumed, optimizer, tmp_path)
    assert relative_error(fit(resumed, optimizer, range(3, 6))[0], sharded[0]) < 0.01


def under_fsdp1():
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        with pytest.raises(ValueError, match=r"FSDP1.*fully_shard"):
            AdamW8bit(model.parameters())
    return True


def test_fsdp1_is_refused_at_the_start(ranks):
    assert all(ranks.run(2, under_fsdp1))


def step_offloaded_shards():
    """As under FSDP2's CPUOffloadPolicy: the mesh is of accelerators, and the shards are on the CPU."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")

    def offloaded(tensor):
        on_meta = DTensor.from_local(tensor.detach().to("meta"), mesh, [Shard(0)])
        result = torch.empty_like(on_meta, device="cpu")
        result.to_local().copy_(tensor.detach())
        return result

    plain = parameters((128, 64), (7,), dtype=torch.bfloat16)
    params = [nn.Parameter(offloaded(param)) for param in plain]
    for param, twin in zip(params, plain, strict=True):
        twin.grad = torch.randn_like(twin)
        param.grad = offloaded(twin.grad)
    for each in (params, plain):
        AdamW8bit(each, lr=1e-2, master_weight_bits=32).step()
    return [torch.equal(param.to_local(), twin) for param, twin in zip(params, plain, strict=True)]


def test_the_state_of_offloaded_shards_stays_on_the_cpu(ranks):
    assert ranks.run(1, step_offloaded_shards) == [[True, True]]
