"""The time and memory of sharding a synthetic 4 GB checkpoint, against copying its folder.

    python -m benchmarks.shard [--toy] [--folder DIR]

It reads memory use from /proc, so it needs Linux, and about 9 GB of disk.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from qtensor.formats.vllm_shards.writer import shard
from qtensor.io.folders import write_json
from qtensor.io.safetensors_writer import size_of, write_tensors
from qtensor.models.decoder import Decoder

RANKS = 4
FULL = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8, "vocab_size": 32000}
TOY = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 2, "vocab_size": 8000}


def write_checkpoint(folder: Path, sizes: dict[str, int]) -> tuple[int, int]:
    """A bf16 Llama of noise. Returns its bytes, and those of its largest tensor."""
    config = {"model_type": "llama", "dtype": "bfloat16", "num_attention_heads": 32, "num_key_value_heads": 8} | sizes
    members = [member for module in Decoder(config, "The config").modules() for member in module.members]
    noise = torch.randn(max(torch.Size(member.shape).numel() for member in members), dtype=torch.bfloat16)
    tensors = {f"{name}.weight": noise[: torch.Size(shape).numel()].view(shape) for name, shape, *_ in members}
    folder.mkdir()
    write_tensors(folder, "model", tensors, size_of(tensors) // 2)
    write_json(folder / "config.json", config)
    return size_of(tensors), noise.nbytes


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_shard(source: Path, output: Path, part_size: int) -> tuple[float, int]:
    """In a fresh process: seconds, and the peak above what the interpreter held. Mapped pages count."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = memory("VmRSS"), time.perf_counter()
    shard(source, output, RANKS, max_part_size=part_size)
    return time.perf_counter() - start, memory("VmHWM") - before


def measure_copy(source: Path, output: Path) -> tuple[float, float]:
    """Seconds until the copy returns, and until it is on the disk, as shards are when `shard` returns."""
    start = time.perf_counter()
    shutil.copytree(source, output)
    returned = time.perf_counter() - start
    for path in output.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return returned, time.perf_counter() - start


def report(what: str, ours: float, limit: float, unit: str) -> None:
    print(f"  {what:<52}{ours:8.2f} {unit:<3} target ≤ {limit:.2f}, {'met' if ours <= limit else 'MISSED'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toy", action="store_true", help="a quick rehearsal, whose figures mean nothing")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    arguments = parser.parse_args()

    shards, copies = [], []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        source, output = Path(scratch, "source"), Path(scratch, "output")
        size, largest = write_checkpoint(source, TOY if arguments.toy else FULL)
        part_size = size // RANKS // 4
        os.sync()
        for _ in range(1 if arguments.toy else 3):
            copies.append(measure_copy(source, output))
            shutil.rmtree(output)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                shards.append(process.submit(measure_shard, source, output, part_size).result())
            shutil.rmtree(output)

    seconds, peak = statistics.median(row[0] for row in shards), max(row[1] for row in shards)
    cached, synced = map(statistics.median, zip(*copies, strict=True))
    print(f"{size / 1e9:.2f} GB, {RANKS} ranks, largest tensor {largest / 1e6:.0f} MB, parts {part_size / 1e6:.0f} MB")
    print(f"  sharding {seconds:.2f} s; copying {synced:.2f} s to the disk, {cached:.2f} s to the page cache alone")
    report("time / copying, both to the disk", seconds / synced, 2, "×")
    report("peak memory (target: 2 × largest tensor + one part)", peak / 1e6, (2 * largest + part_size) / 1e6, "MB")


if __name__ == "__main__":
    main()
