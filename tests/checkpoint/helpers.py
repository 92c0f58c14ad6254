import contextlib
import copy
import os
import resource
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from qtensor import AdamW8bit, Int8Weight
from qtensor._compat import flatten_state_dict
from qtensor.checkpoint.async_save import writer
from qtensor.checkpoint.async_save.snapshot import Snapshotter
from qtensor.tensors.base import TensorSubclass


class Net(nn.Module):
    """A model with tied weights, 8-bit and fp32 moments, rows that no world size divides, and buffers of two dtypes."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(67, 64)
        self.hidden = nn.Linear(64, 64)
        self.norm = nn.BatchNorm1d(64)
        self.gate = nn.Linear(64, 1)
        self.head = nn.Linear(64, 67, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.norm(self.hidden(self.embedding(tokens)))
        return self.head(x * self.gate(x).sigmoid())


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.base = nn.Embedding(67, 64), nn.Linear(64, 67, bias=False)
        weight = Int8Weight.from_float(self.base.weight, input_scale=0.03 + 0.01 * torch.rand(()))
        self.base.weight = nn.Parameter(weight, requires_grad=False)
        self.down, self.up = nn.Linear(64, 4, bias=False), nn.Linear(4, 67, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.base(x) + self.up(self.down(x))


def shard(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for name in ("hidden", "gate", "base"):
        if hasattr(model, name):
            fully_shard(getattr(model, name), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def build(optimizer=AdamW8bit, *, model=Net, seed=0, dtype=torch.float32, device="cpu", wrap=None, **options):
    torch.manual_seed(seed)
    model = model().to(device, dtype)
    model = wrap(model) if wrap else model
    return model, optimizer(model.parameters(), lr=1e-2, **options)


def backward(model, step):
    tokens = torch.randint(67, (16,), generator=torch.Generator().manual_seed(step))
    tokens = tokens.to(next(model.parameters()).device)
    nn.functional.cross_entropy(model(tokens).float(), tokens.roll(1)).backward()


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()


def values_in(state):
    """Flatten and copy a state dict, with every tensor full and plain."""

    def plain(value):
        if not isinstance(value, torch.Tensor):
            return copy.deepcopy(value)
        value = value.full_tensor() if isinstance(value, DTensor) else value
        return (value.dense() if isinstance(value, TensorSubclass) else value).detach().to("cpu", copy=True)

    return {name: plain(value) for name, value in flatten_state_dict(state)[0].items()}


def stock_state(model, optimizer):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def state_of(model, optimizer):
    return values_in(stock_state(model, optimizer))


def assert_same(found, expected):
    assert expected and found.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert found[name].dtype == value.dtype and torch.equal(found[name], value), name
        else:
            assert found[name] == value, name


def stock_load(folder, model, optimizer, extra=None):
    """Load a checkpoint with stock PyTorch alone."""
    state = stock_state(model, optimizer) | ({"extra": extra} if extra else {})
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    return model, optimizer


def saved_state(folder, *args, **options):
    return state_of(*stock_load(folder, *build(*args, seed=1, **options)))


def save_in_process(buffer, folder, *, keep=None, extra=None, layout="default", pin=False):
    """Save with the worker's part done in this process, since a worker takes seconds to start."""
    snapshotter = Snapshotter(buffer, layout)
    job = snapshotter.take(Path(folder), keep, extra)._replace(pin=pin)
    assert snapshotter.finish()
    if failure := writer.write(job):
        raise failure
    return job.folder


def is_in_buffer(buffer, tensor):
    tensor = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    tensor = getattr(tensor, "codes", tensor)
    tensor = tensor.dense() if isinstance(tensor, TensorSubclass) else tensor
    allocations = [allocation.bytes for allocation in buffer._storage.allocations.values()]
    return any(0 <= tensor.data_ptr() - memory.data_ptr() < memory.nbytes for memory in allocations)


def shared_files(process="self"):
    """Return the inodes of the shared memory that a process has mapped."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:qtensor" in line}


def memory_bytes(field, process="self"):
    (line,) = (line for line in Path(f"/proc/{process}/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.0005)


@contextlib.contextmanager
def file_size_limit(nbytes, process=0):
    """Simulate a full disk, or too little shared memory, for one process."""
    before = resource.prlimit(process, resource.RLIMIT_FSIZE)
    resource.prlimit(process, resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.prlimit(process, resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def copy_threads_blocked(mirror):
    """Occupy the mirror's threads, so that only `wait` copies chunks."""
    release = threading.Event()
    try:
        for _ in range(64):
            mirror._queue._threads.submit(release.wait)
        yield
    finally:
        release.set()


def names_in(folder):
    return sorted(os.listdir(folder))
