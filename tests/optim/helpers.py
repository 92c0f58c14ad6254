import io

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from qtensor import OptimState8bit
from qtensor.distributed.dtensor import local


def parameters(*shapes, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def gradient(param, index, step):
    """A gradient that is independent of sharding, and has a trend, so that momentum matters."""
    trend = torch.randn(param.shape, generator=torch.Generator().manual_seed(index))
    noise = torch.randn(param.shape, generator=torch.Generator().manual_seed(1000 * step + index + 1000))
    return (trend + noise).to(param.dtype)


def train(optimizer, steps, scheduler=None):
    for step in steps:
        for index, param in enumerate(param for group in optimizer.param_groups for param in group["params"]):
            if param.requires_grad:
                grad = gradient(param, index, step)
                if isinstance(param, DTensor):
                    grad = distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)
                param.grad = grad
        optimizer.step()
        if scheduler:
            scheduler.step()
    optimizer.zero_grad()


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def is_8bit(moment):
    return isinstance(local(moment), OptimState8bit)


def distance(ours, theirs, start):
    """How far two runs end from each other, as a share of how far the second one moved."""
    ours, theirs, start = (torch.cat([p.detach().float().flatten() for p in side]) for side in (ours, theirs, start))
    return ((ours - theirs).norm() / (theirs - start).norm()).item()


def assert_same_bits(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.dtype == other.dtype and torch.equal(mine, other)
