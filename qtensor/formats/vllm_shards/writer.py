"""Writing a checkpoint as per-rank files for vLLM's `sharded_state` loader, in one pass and a tensor at a time."""

import contextlib
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...io.atomic import check_output_folder, replacing_folder
from ...io.checksums import FileRecords
from ...io.folders import CONFIG, existing_folder
from ...io.safetensors_reader import dtype_name
from ...io.safetensors_writer import MAX_PART_SIZE, PartWriter, size_of
from ..ascend import schema as ascend
from ..ascend.reader import AscendCheckpoint
from ..detection import open_reader
from ..drafts import draft_module, without_drafts
from ..hf_checkpoint import HFCheckpoint
from ..side_files import copy_files, left_out, side_files
from . import compression, shard_folder
from .partition import RankPartition, SourceTensor


def shard(
    source: Path,
    output: Path,
    world_size: int,
    *,
    dtype: torch.dtype | None = None,
    max_part_size: int = MAX_PART_SIZE,
    overwrite: bool = False,
    compress_processes: int | None = None,
) -> list[str]:
    """Shard the checkpoint in `source` over `world_size` ranks, and write the files to `output` atomically.

    With `compress_processes`, msmodelslim's compressor turns W8A8S into W8A8SC, using that many processes per rank.
    Returns the names of what is left out.
    """
    check_output_folder(output, overwrite=overwrite, inputs=[existing_folder(source)])
    if compress_processes:
        compression.check_possible(source)
    checkpoint = open_reader(source)
    if not isinstance(checkpoint, HFCheckpoint):
        raise ValueError(f"{source} is in qtensor's own format. Export it as compressed-tensors or ascend first.")
    dtype = dtype or checkpoint.dtype
    partition = RankPartition(checkpoint, world_size, dtype)
    copied = side_files(source)
    copies = world_size * (2 if compress_processes else 1)
    size = copies * size_of(partition.specs) + sum((source / name).stat().st_size for name in copied)

    with replacing_folder(output, overwrite=overwrite, size=size) as staged:
        copy_files(source, copied, staged)
        ranks = _write_ranks(partition, staged, world_size, max_part_size)
        schemes = dict(checkpoint.scheme_counts())
        if compress_processes:
            sparse = [f"{name}.weight" for name, scheme in partition.schemes.items() if scheme == ascend.SPARSE]
            ranks = compression.compress(staged, ranks, sparse, compress_processes, max_part_size)
            schemes[ascend.COMPRESSED] = schemes.pop(ascend.SPARSE)
        configs = {}
        if isinstance(checkpoint, AscendCheckpoint):
            description = ascend.TIED_HEAD | checkpoint.description
            description = {key: label for key, label in description.items() if key not in partition.drafts}
            configs[ascend.DESCRIPTION] = compression.relabel(description) if compress_processes else description
        dtype_keys = [key for key in ("dtype", "torch_dtype") if key in checkpoint.config] or ["dtype"]
        # Last, since no loader accepts a folder without it.
        configs[CONFIG] = without_drafts(checkpoint.config) | dict.fromkeys(dtype_keys, dtype_name(dtype))
        shard_folder.write_manifest(staged, checkpoint.format, schemes, ranks, configs)
    drafts = {draft_module(key, checkpoint.config) for key in partition.drafts}
    return [f"the draft {name}" for name in sorted(filter(None, drafts))] + left_out(source)


def _write_ranks(partition: RankPartition, folder: Path, world_size: int, max_part_size: int) -> list[FileRecords]:
    """Write all ranks' files at the same time, so that each tensor is read once."""
    specs, ranks = partition.specs, range(world_size)
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(shard_folder.rank_writer(folder, rank, specs, max_part_size)) for rank in ranks]
        threads = stack.enter_context(ThreadPoolExecutor(os.cpu_count()))
        total = size_of(specs) * world_size
        progress = stack.enter_context(tqdm(None, "Sharding", total, False, unit="B", unit_scale=True, disable=None))
        for key in writers[0].order:
            for source in partition.sources[key]:
                list(threads.map(functools.partial(_append, source, source.read()), ranks, writers))
            progress.update(specs[key].nbytes * world_size)
    return [writer.records for writer in writers]


def _append(source: SourceTensor, full: Tensor, rank: int, writer: PartWriter) -> None:
    for tensor in source.shard(full, rank):
        writer.append(tensor)
