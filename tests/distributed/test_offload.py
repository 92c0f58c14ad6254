"""FSDP2's CPU offload on two real ranks, each with a mock accelerator."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from qtensor import AdamW8bit, Muon8bit, fuse_, step_in_backward
from qtensor.distributed.dtensor import local
from tests.ranks import Ranks
from tests.tiny_models import relative_error


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 3, bias=False))  # the second splits unevenly


def train(model, make, in_backward, batches):
    optimizer = make(model.parameters())
    if in_backward:
        step_in_backward(optimizer, max_grad_norm=1.0)
    fuse_(model, optimizer)
    for batch in batches:
        model(batch).square().sum(1).mean().backward()
        if not in_backward:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def compare_with_one_process():
    from tests.accelerator import collectives, device  # noqa: F401

    _library = collectives.register()
    mesh, rank = dist.init_device_mesh("mock", (2,)), dist.get_rank()
    batches = torch.randn(3, 128, 64)
    for make, in_backward in ((AdamW8bit, False), (AdamW8bit, True), (Muon8bit, False)):
        model = network()
        for module in (*model, model):
            fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy())
        train(model, make, in_backward, batches.chunk(2, dim=1)[rank].to("mock"))
        whole = train(network(), make, in_backward, batches)
        for ours, *others in zip(model.parameters(), whole.parameters(), network().parameters(), strict=True):
            expected, start = (each.chunk(2)[rank] for each in others)
            assert local(ours).is_pinned() and relative_error(local(ours) - start, expected - start) < 0.02


def test_two_offloaded_ranks_train_as_one_process_does():
    with contextlib.closing(Ranks()) as ranks:  # its own, since a process keeps the mock device for good
        ranks.run(2, compare_with_one_process)
