"""step_in_backward's max_grad_norm on real ranks, with one process as the judge."""

import math
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from qtensor import Muon8bit, SGD8bit, step_in_backward
from qtensor.distributed.dtensor import local
from tests.distributed.test_optimizers import parallelized, whole
from tests.tiny_models import mlp


def fit(kind):
    """Return each step's norm and update. The loop has no zero_grad."""
    model = parallelized(kind) if kind else mlp(96, 128)
    optimizer = SGD8bit(model.parameters(), lr=1)
    handle, x = step_in_backward(optimizer, 0.01), torch.randn(8, 96, generator=torch.Generator().manual_seed(0))
    results, start = [], [local(param).detach().clone() for param in model.parameters()]
    for factor in (1, 1, 1e6, 1):
        before = torch.cat([whole(param).flatten() for param in model.parameters()])
        (factor * (model(x) - x).square().mean()).backward()
        with pytest.raises(RuntimeError, match="pass max_grad_norm"):
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        results.append((handle.grad_norm, before - torch.cat([whole(param).flatten() for param in model.parameters()])))
        if len(results) == 1:  # it knows no shares, so it depends on the gradients' order, which FSDP2 changes
            for param, value in zip(model.parameters(), start, strict=True):
                local(param.detach()).copy_(value)
    return results


@pytest.mark.parametrize(("kind", "world_size"), [("fsdp", 3), ("tp", 2), ("hsdp", 4), ("2d", 4)])
def test_every_rank_clips_by_the_whole_norm(ranks, kind, world_size):
    first, *others = ranks.run(world_size, fit, kind)
    assert_close(others, [first] * len(others), rtol=0, atol=0)
    assert first[0][1].norm() < 0.02
    for (norm, update), (expected_norm, expected_update) in zip(first[1:], fit(None)[1:], strict=True):
        assert_close(norm, expected_norm, rtol=0.01, atol=0)
        assert (update - expected_update).norm() < 0.02 * 0.01


def step_with_one_bad_shard():
    mesh = init_device_mesh("cpu", (2,))
    bad, good, summed = params = [
        nn.Parameter(distribute_tensor(torch.zeros(4, 4), mesh, [placement]))
        for placement in (Shard(0), Shard(0), Replicate())
    ]
    optimizers = Muon8bit([bad, good]), SGD8bit([summed], lr=1)
    handle = step_in_backward(optimizers, 100.0)
    for param in params:
        param.to_local(grad_placements=[Partial()] if param is summed else None).mul(
            math.nan if param is bad and dist.get_rank() else 1
        ).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    assert handle.grad_norm.isnan() and not local(optimizers[0].state[bad]["momentum_buffer"]).any()
    return [whole(param) for param in params]


def test_a_nan_on_one_rank_skips_that_parameter_on_all(ranks):
    bad, good, summed = ranks.run(2, step_with_one_bad_shard)[0]
    assert not bad.any() and (good < 0).all() and (summed == -2).all()


LATE_IMPORT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
import qtensor
qtensor.step_in_backward(optimizer := qtensor.SGD8bit(model.parameters()))
try:
    model(torch.ones(2)).sum().backward()
except RuntimeError as error:
    print(len(optimizer.state), error)
"""


def test_a_ddp_wrapper_that_is_older_than_the_import_is_refused_before_a_step():
    output = subprocess.check_output([sys.executable, "-c", LATE_IMPORT], text=True)
    assert output.startswith("0 step_in_backward cannot be used with DistributedDataParallel")
