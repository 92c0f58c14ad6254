"""The time and memory of sharding a synthetic 4 GB checkpoint, compared with copying its folder.

    python -m benchmarks.shard [--toy] [--folder DIR]

It reads memory use from /proc, so it needs Linux, and about 9 GB of disk.
"""

import argparse
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from qtensor.formats.engines.config_view import DecoderSpec
from qtensor.formats.vllm_shards.writer import shard
from qtensor.io.folders import write_json
from qtensor.io.safetensors_writer import size_of, write_tensors

from . import common
from .common import Row

RANKS = 4
FULL = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8, "vocab_size": 32000}
TOY = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 2, "vocab_size": 8000}


def write_checkpoint(folder: Path, sizes: dict[str, int]) -> tuple[int, int]:
    """Write a random bf16 Llama, and return its size and that of its largest tensor, in bytes."""
    config = {"model_type": "llama", "dtype": "bfloat16", "num_attention_heads": 32, "num_key_value_heads": 8} | sizes
    layers = list(DecoderSpec(config, "The config").layers())
    noise = torch.randn(max(torch.Size(layer.shape).numel() for layer in layers), dtype=torch.bfloat16)
    tensors = {f"{name}.weight": noise[: torch.Size(shape).numel()].view(shape) for name, shape, *_ in layers}
    folder.mkdir()
    write_tensors(folder, "model", tensors, size_of(tensors) // 2)
    write_json(folder / "config.json", config)
    return size_of(tensors), noise.nbytes


def shard_and_measure(source: Path, output: Path, part_size: int) -> tuple[float, int]:
    """Shard, and return the seconds and the peak memory above the interpreter's. Mapped pages count."""
    times, action = [], partial(shard, source, output, RANKS, max_part_size=part_size)
    peak = common.peak_growth(lambda: times.append(common.seconds(action)))
    shutil.rmtree(output)
    return times[0], peak


def measure_shard(source: Path, output: Path, part_size: int) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        return fresh_process.submit(shard_and_measure, source, output, part_size).result()


def sync_files(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def measure_copy(source: Path, output: Path) -> tuple[float, float]:
    """The seconds until a copy returns, and until it is on the disk, as shards are when `shard` returns."""
    cached = common.seconds(lambda: shutil.copytree(source, output))
    synced = cached + common.seconds(lambda: sync_files(output))
    shutil.rmtree(output)
    return cached, synced


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        source, output = Path(scratch, "source"), Path(scratch, "output")
        size, largest = write_checkpoint(source, TOY if options.toy else FULL)
        part_size = size // RANKS // 4
        os.sync()
        measures = partial(measure_copy, source, output), partial(measure_shard, source, output, part_size)
        copies, shards = common.interleave(measures, 1 if options.toy else 3, warmup=0)

    (cached, synced), (seconds, _) = common.column_medians(copies), common.column_medians(shards)
    print(f"{size / 1e9:.2f} GB, {RANKS} ranks, largest tensor {largest / 1e6:.0f} MB, parts {part_size / 1e6:.0f} MB")
    yield Row.ratio("Sharding time / a copy's, both synced to disk", seconds, synced, "s", 2)
    yield Row.ratio("Sharding time / that of a copy that is not synced", seconds, cached, "s")
    peak, limit = max(peak for _, peak in shards), 2 * largest + part_size
    yield Row("Peak memory, MB (target: 2 × largest tensor + one part)", peak / 1e6, round(limit / 1e6, 2))


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--folder", type=Path, help="a folder on the disk to measure (default: the temporary folder)")
    common.run(benchmark, parser)
