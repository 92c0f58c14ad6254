import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from qtensor import AsyncCheckpointer, fuse_, latest_checkpoint
from tests.checkpoint.helpers import (
    Lora,
    assert_same,
    build,
    file_size_limit,
    is_in_buffer,
    memory_bytes,
    names_in,
    save_in_process,
    saved_state,
    shard,
    state_of,
    stock_load,
    train,
)

SETUPS = {
    "DDP": {"wrap": DistributedDataParallel},
    "FSDP2": {"wrap": shard},
    "FSDP2, master weights": {"wrap": shard, "dtype": torch.bfloat16, "master_weight_bits": 24},
    "FSDP2, AdamW": {"wrap": shard, "optimizer": torch.optim.AdamW},
    "FSDP2, int8 base": {"wrap": shard, "model": Lora},
}


def own_batches(start, stop):
    return [10 * step + dist.get_rank() for step in range(start, stop)]


def train_and_save(options, steps_before, folder):
    plain, fused = build(**options), build(**options)
    train(*plain, own_batches(0, 3))
    train(*fused, own_batches(0, steps_before))
    buffer = fuse_(*fused)
    train(*fused, own_batches(steps_before, 3))
    assert_same(state_of(*fused), state_of(*plain))
    shards = [getattr(param, "_local_tensor", param) for param in fused[0].parameters() if param.requires_grad]
    assert all(is_in_buffer(buffer, tensor) for tensor in shards if tensor.numel())

    for model, _ in (plain, fused):
        with torch.no_grad():
            model(torch.arange(8))  # FSDP2 leaves the root's parameters gathered
    save_in_process(buffer, folder)
    expected = state_of(*plain)
    for pair in (plain, fused):
        train(*pair, own_batches(3, 5))
    assert_same(state_of(*fused), state_of(*plain))
    return expected


def load_fused(options, folder):
    run = build(seed=1, **options)
    buffer = fuse_(*run)
    owner = buffer.handle().owner
    stock_load(folder, *run)
    assert "model" in options or buffer.handle().owner == owner
    return state_of(*run)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("options", SETUPS.values(), ids=SETUPS)
def test_two_ranks_train_the_same_fused_and_their_checkpoint_loads_on_one(options, steps_before, ranks, tmp_path):
    expected = ranks.run(2, train_and_save, options, steps_before, tmp_path / "a")[0]
    assert_same(saved_state(tmp_path / "a", **options | {"wrap": None}), expected)


def test_a_checkpoint_of_two_ranks_fills_the_buffers_of_three(ranks, tmp_path):
    options = SETUPS["FSDP2, master weights"]
    expected = ranks.run(2, train_and_save, options, 0, tmp_path / "a")[0]
    assert_same(ranks.run(3, load_fused, options, tmp_path / "a")[0], expected)


def save_replicas(folder):
    run = build(wrap=DistributedDataParallel)
    save_in_process(fuse_(*run), folder, extra={f"rank-{dist.get_rank()}": torch.tensor(dist.get_rank() + 1)})


def test_replicas_are_written_once_and_each_rank_can_add_its_own_extras(ranks, tmp_path):
    ranks.run(2, save_replicas, tmp_path / "a")
    assert (tmp_path / "a" / "__1_0.distcp").stat().st_size < 2000
    extra = {"rank-0": torch.tensor(0), "rank-1": torch.tensor(0)}
    stock_load(tmp_path / "a", *build(), extra)
    assert extra == {"rank-0": 1, "rank-1": 2}


def peak_growth_while_fusing_shards():
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1023) for _ in range(48)))
    model, optimizer = build(model=lambda: model, wrap=shard)
    optimizer._initialize_state()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak
    before = memory_bytes("VmRSS")
    buffer = fuse_(model, optimizer)
    return (memory_bytes("VmHWM") - before) / buffer.nbytes


def test_fusing_shards_frees_the_old_ones(ranks):
    assert max(ranks.run(2, peak_growth_while_fusing_shards)) < 0.25


def save_with_workers(parent):
    rank, run = dist.get_rank(), build(wrap=shard)
    with AsyncCheckpointer(fuse_(*run), keep=2) as checkpointer:
        for step in range(4):
            train(*run, own_batches(step, step + 1))
            future = checkpointer.save(parent / str(step))
            dist.barrier()
        expected = state_of(*run)
        train(*run, own_batches(4, 5))
        future.result()

        with pytest.raises(ValueError, match="different folders"):
            checkpointer.save(parent / f"rank-{rank}").result()

        with pytest.raises((RuntimeError, TypeError), match=r"extra\.bad cannot be saved"):
            checkpointer.save(parent / "bad", extra={"bad": (lambda: 0) if rank else 0}).result()

        with pytest.raises(FileNotFoundError, match="file system that all ranks share"):
            checkpointer.save(parent.parent / f"disk-{rank}" / "a").result()

        with file_size_limit(5000 if rank else 2**30, checkpointer._worker.process.pid):
            error = checkpointer.save(parent / "full").exception()
        assert isinstance(error, OSError) and error.__notes__ == ["This happened on rank 1."]

        checkpointer.save(parent.parent / "after" / "a").result()
    return expected


def test_workers_save_beside_the_trainers_barriers_and_one_ranks_error_reaches_all(ranks, tmp_path):
    expected = ranks.run(2, save_with_workers, tmp_path / "run")[0]
    assert names_in(tmp_path / "run") == ["2", "3"] and names_in(tmp_path / "after") == ["a"]
    assert_same(saved_state(latest_checkpoint(tmp_path / "run")), expected)
