"""A row-parallel layer whose shards end inside a block of its rotation."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from qtensor import Int8DynamicConfig, Int8StaticConfig, quantize_
from tests.traffic import Traffic


@torch.no_grad()
def sends_only_the_edges():
    torch.manual_seed(0)
    mesh, x = init_device_mesh("cpu", (3,)), torch.randn(2, 8, 3001) * torch.logspace(-1, 1, 3001)
    alone = [dist.new_group([rank]) for rank in range(3)][dist.get_rank()]
    for config in (Int8DynamicConfig(), Int8StaticConfig([x], rotate=True, process_group=alone)):
        quantize_(layer := nn.Linear(3001, 8), config)
        expected, sharded = layer(x), distribute_tensor(x, mesh, [Shard(2)])
        parallelize_module(layer, mesh, RowwiseParallel())
        with Traffic() as traffic:
            output = layer(sharded)
        torch.testing.assert_close(output, expected)
        assert traffic.nbytes < 0.4 * x.nbytes / 3


def test_ranks_exchange_only_the_blocks_that_they_share_and_match_one_process(ranks):
    ranks.run(3, sends_only_the_edges)
