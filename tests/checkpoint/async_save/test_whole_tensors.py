"""Joining the workers' shards on the first of them."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import qtensor
from qtensor.checkpoint.async_save.whole_tensors import WholeTensors
from qtensor.checkpoint.buffer.tensor_metadata import DTensorMetadata
from qtensor.distributed.dtensor import shard_offset
from qtensor.tensors.int8.packed import pack_weight


def join_on_two_ranks():
    mesh = dist.init_device_mesh("cpu", (2,))
    qtensor.quantize_(layer := torch.nn.Linear(64, 32), qtensor.Int8DynamicConfig())
    cases = {
        "uneven rows": (torch.randn(5, 3), Shard(0)),
        "one row": (torch.randn(1, 3), Shard(0)),
        "columns": (torch.randn(2, 3, 5), Shard(2)),
        "replicas": (torch.randn(3), Replicate()),
        "int8": (layer.weight.detach(), Shard(0)),
    }
    spread = {name: distribute_tensor(whole, mesh, [placement]) for name, (whole, placement) in cases.items()}
    metadata = {name: DTensorMetadata(None, each.shape, tuple(shard_offset(each))) for name, each in spread.items()}
    wholes = WholeTensors(cases, {name: each.to_local() for name, each in spread.items()}, metadata)
    if dist.get_rank():
        wholes.serve()
        return
    found = {name: wholes.get(name) for name in cases}
    wholes.close()
    assert torch.equal(pack_weight(found.pop("int8")), pack_weight(layer.weight))
    assert all(torch.equal(tensor, cases[name][0]) for name, tensor in found.items())


def test_rank_0_gets_each_tensor_whole(ranks):
    ranks.run(2, join_on_two_ranks)
