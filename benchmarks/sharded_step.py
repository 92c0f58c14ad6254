"""An optimizer step on DTensors, compared with one on the local shards as plain tensors: SmolLM2-135M on 2 gloo ranks.

python -m benchmarks.sharded_step
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from qtensor import AdamW8bit

from . import common
from .common import Row
from .optimizer import model_shapes, optimizer_on

RANKS = 2


def on_rank(rank: int, shapes: Sequence[Sequence[int]], folder: Path) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    params = [torch.nn.Parameter(distribute_tensor(torch.randn(shape), mesh, [Shard(0)])) for shape in shapes]
    for param in params:
        param.grad = param.detach().clone()
    plain = optimizer_on([param.to_local().shape for param in params], AdamW8bit)  # type: ignore[attr-defined]
    times = common.median_times({"sharded": AdamW8bit(params).step, "plain": plain.step}, 21)
    (folder / f"ratio-{rank}").write_text(str(times["sharded"] / times["plain"]))
    dist.destroy_process_group()


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (model_shapes(options.toy), Path(folder)), nprocs=RANKS)
        ratio = max(float(file.read_text()) for file in Path(folder).glob("ratio-*"))
    yield Row("Sharded step time / the same on plain local tensors", ratio, 1.15)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
