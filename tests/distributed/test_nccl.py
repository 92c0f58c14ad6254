"""Synchronous collectives under NCCL, which returns no `Work` for them: on a GPU, and on gloo made to answer alike."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from qtensor import FlatView, Int8DynamicConfig, quantize_
from qtensor.tensors.base import TensorSubclass
from tests.distributed.test_collectives import make
from tests.tiny_models import activations, mlp, relative_error


class AnswersAsNccl(TorchDispatchMode):
    """Finishes each synchronous collective on plain tensors, and returns a null `Work` in place of gloo's."""

    def __init__(self):
        super().__init__()
        self.answered = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(kind, TensorSubclass | DTensor) for kind in types):
            return NotImplemented
        result = op(*args, **kwargs or {})
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | (kwargs or {})
        if op.namespace != "c10d" or given.get("async_op", given.get("asyncOp", True)):
            return result
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        self.answered += 1
        no_work = dist.Work.boxed(None)
        return (*result[:-1], no_work) if isinstance(result, tuple) else no_work


def distribute(device, kind):
    whole, mesh = make(kind, (12, 32)).to(device), init_device_mesh(device, (dist.get_world_size(),))
    for placement in (Shard(0), Shard(1), Replicate()):
        assert torch.equal(distribute_tensor(whole.clone(), mesh, [placement]).full_tensor(), whole)


def call_collectives(device, kind):
    size, rank = dist.get_world_size(), dist.get_rank()
    whole = make(kind, (4 * size * size, 32)).to(device)
    parts = [part.clone() for part in whole.chunk(size)]
    own = parts[rank]
    dist.scatter(scattered := torch.zeros_like(own), parts if rank == 0 else None)
    dist.all_gather(listed := [torch.zeros_like(own) for _ in parts], own)
    dist.all_gather_into_tensor(gathered := torch.zeros_like(whole), own)
    dist.all_to_all_single(exchanged := torch.zeros_like(own), own)
    dist.broadcast(first := own.clone(), 0)
    dist.all_reduce(summed := whole.clone())
    assert torch.equal(scattered, own) and torch.equal(torch.cat(listed), whole) and torch.equal(gathered, whole)
    assert torch.equal(exchanged, torch.cat(whole.chunk(size * size)[rank::size]))
    assert relative_error(first, parts[0]) < 1e-6 and relative_error(summed, size * whole) < 1e-6


def reduce_a_flat_view(device, kind):
    view = FlatView.of(torch.zeros(16, dtype=torch.uint8, device=device), 0, [4], torch.float32).fill_(1)
    dist.all_reduce(view)
    assert view.tolist() == [dist.get_world_size()] * 4


def run_a_sharded_model(device, kind):
    model, x = mlp().to(device), activations()[0].to(device)
    quantize_(model, Int8DynamicConfig())
    expected, mesh = model(x), init_device_mesh(device, (dist.get_world_size(),))
    if kind == "fsdp":
        fully_shard(model, mesh=mesh)
    else:
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    with torch.no_grad():
        assert relative_error(model(x), expected) < 1e-3


CASES = [
    *((case, kind) for case in (distribute, call_collectives) for kind in ("state", "weight")),
    (reduce_a_flat_view, None),
    (run_a_sharded_model, "tensor parallel"),
]


def without_work_objects(case, kind):
    with AnswersAsNccl() as backend:
        case("cpu", kind)
    return backend.answered


@pytest.mark.parametrize(("case", "kind"), CASES)
def test_a_synchronous_collective_may_return_no_work(ranks, case, kind):
    assert all(ranks.run(2, without_work_objects, case, kind))


@pytest.fixture(scope="module")
def nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
    yield
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "kind"), [*CASES, (run_a_sharded_model, "fsdp")])
def test_quantized_tensors_pass_through_nccl(nccl, case, kind):
    case("cuda", kind)
