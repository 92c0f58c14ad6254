"""Pipeline stages, replicas that differ, ranks that miss a save, and verification that ranks share."""

import warnings
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import qtensor
from qtensor import AdamW8bit, AsyncCheckpointer, fuse_, latest_checkpoint
from qtensor.checkpoint.async_save import manifest
from qtensor.io import checksums
from tests.checkpoint.helpers import assert_same, build, names_in, save_in_process, state_of, stock_load, train
from tests.formats.helpers import flip_bit


def stage(lr, name=None):
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(OrderedDict({name or f"layer{dist.get_rank()}": nn.Linear(64, 64)}))
    return model, AdamW8bit([{"params": [model[0].weight]}, {"params": [model[0].bias], "weight_decay": 0}], lr=lr)


def trained_stage(lr):
    model, optimizer = stage(lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for _ in range(8):
        model(torch.randn(4, 64)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model, optimizer


def resumed_rates(folder, lr, **options):
    run, options = stage(lr), StateDictOptions(**options)
    state = dict(zip(("model", "optim"), get_state_dict(*run, options=options), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optim"], options=options)
    return [float(group["lr"]) for group in run[1].param_groups]


def resume_stages_of_one_rate(folder):
    run = trained_stage(1e-3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        save_in_process(fuse_(*run), folder)
    weights = [state_of(*pair) for pair in (stock_load(folder, *stage(1e-3)), run)]
    assert_same(*({key: value for key, value in state.items() if "param_groups" not in key} for state in weights))
    return resumed_rates(folder, 1e-3) + resumed_rates(folder, 1e-3, flatten_optimizer_state_dict=True)


def test_stages_on_one_schedule_resume_at_its_rate_by_either_recipe(ranks, tmp_path):
    assert ranks.run(2, resume_stages_of_one_rate, tmp_path / "a") == [pytest.approx([9.549e-5] * 4, 1e-4)] * 2


def resume_stages_of_two_rates(folder, kind):
    with pytest.warns(UserWarning, match="flatten_optimizer_state_dict=True"):
        save_in_process(fuse_(*trained_stage(kind(10.0 ** -(3 + dist.get_rank())))), folder)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key .* optim\.param_groups\.0\.lr"):
        resumed_rates(folder, kind(1.0))
    return resumed_rates(folder, kind(1.0), flatten_optimizer_state_dict=True)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_stages_each_resume_at_their_own_rate_and_never_at_anothers(kind, ranks, tmp_path):
    rates = ranks.run(2, resume_stages_of_two_rates, tmp_path / "a", kind)
    assert rates == [pytest.approx([9.549e-5] * 2, 1e-4), pytest.approx([9.549e-6] * 2, 1e-4)]


def save_stages_with_one_name(parent):
    with pytest.raises(ValueError, match=r"different parameters under one name.*model\.layer\.weight"):
        save_in_process(fuse_(*stage(1e-3, "layer")), parent / "a")


def test_different_parameters_under_one_name_are_refused(ranks, tmp_path):
    ranks.run(2, save_stages_with_one_name, tmp_path)
    assert not names_in(tmp_path)


class Interrupting(dict):
    def items(self):
        raise KeyboardInterrupt


def differ_and_miss_saves(parent):
    rank, run = dist.get_rank(), build(wrap=DistributedDataParallel)
    with AsyncCheckpointer(fuse_(*run)) as checkpointer:
        train(*run, [rank])
        checkpointer.save(parent / "1", extra={"loss": rank / 2}).result()
        qtensor.resume(parent, *run, extra=(extra := {}))
        assert extra == {"loss": rank / 2}

        for step, is_entered in ((2, True), (4, False)):
            if rank == 0:
                missed = checkpointer.save(parent / str(step))
            elif is_entered:
                with pytest.raises(KeyboardInterrupt):
                    checkpointer.save(parent / str(step), extra=Interrupting())
            train(*run, [step])
            assert rank or missed.exception(60)
            checkpointer.save(parent / str(step + 1)).result(60)


def test_values_that_differ_are_kept_and_a_save_that_one_rank_missed_costs_only_that_save(ranks, tmp_path):
    ranks.run(2, differ_and_miss_saves, tmp_path)
    assert names_in(tmp_path) == ["1", "3", "5"]


def share_verification(parent):
    read, file_checksum = [], checksums.file_checksum
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "BLOCK_BYTES", 4096)
        buffer = fuse_(*build(wrap=DistributedDataParallel))
        for name in "ab":
            save_in_process(buffer, parent / name)
        patch.setattr(checksums, "file_checksum", lambda *block: read.append(block) or file_checksum(*block))
        assert latest_checkpoint(parent, group=dist.group.WORLD) == parent / "b"
    if dist.get_rank() == 0:
        assert latest_checkpoint(parent) == parent / "b"  # without a group, it is no collective
        flip_bit(parent / "b" / "__0_0.distcp", 3)
    dist.barrier()
    with pytest.warns(UserWarning, match="does not match its checksum"):
        assert latest_checkpoint(parent, group=dist.group.WORLD) == parent / "a"
    return [(path, start) for path, start, _ in read]


def test_ranks_each_read_half_of_a_checkpoint_and_agree_on_the_latest(ranks, tmp_path):
    first, second = ranks.run(2, share_verification, tmp_path)
    paths = [path for path in (tmp_path / "b").iterdir() if path.name != "qtensor.json"]
    assert sorted(first + second) == sorted((path, at) for path in paths for at in range(0, path.stat().st_size, 4096))
    assert abs(len(first) - len(second)) <= 1
