"""Compressing W8A8S shards to W8A8SC with msmodelslim, whose codec needs the CANN toolkit."""

import importlib
import multiprocessing
import multiprocessing.connection
import shutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...io.checksums import FileRecords
from ...io.folders import read_json
from ...io.safetensors_reader import TensorFiles
from ..ascend.schema import COMPRESSED, DESCRIPTION, SPARSE, UNQUANTIZED, VERSION, description_name
from . import shard_folder

_RESULT, _FAILURE = "compressed.safetensors", "failure.txt"


def check_possible(source: Path) -> None:
    """Raise unless `source` is a W8A8S checkpoint and the compressor is installed."""
    name = description_name(source)
    description = {} if name is None else read_json(source, name)
    kind = description.get("model_quant_type", "not an Ascend checkpoint")
    if kind != SPARSE or not any(key.endswith(".weight") and label == SPARSE for key, label in description.items()):
        found = f"is {kind}" if kind != SPARSE else f"has no such layer in its {DESCRIPTION}"
        raise ValueError(f"Only {SPARSE} can be compressed, and {source} {found}. Leave out --enable-compress.")
    codec = Path(_import_compressor().__file__ or "").with_name("compress_graph")
    if codec.is_dir() and not (codec / "build" / "compress_excutor").exists():
        raise ImportError(f"msmodelslim's compressor is not built. Run build.sh in {codec}, with the CANN toolkit.")


def compress(
    folder: Path, ranks: list[FileRecords], sparse: list[str], processes: int, max_part_size: int
) -> list[FileRecords]:
    """Replace each rank's files, once all ranks have been compressed. `sparse` names the W8A8S weights."""
    scratch_dirs = [folder / f".compress-{rank}" for rank in range(len(ranks))]
    context = multiprocessing.get_context("spawn")  # not a Pool: the compressor starts processes of its own
    workers = []
    try:
        for rank, scratch in enumerate(scratch_dirs):
            scratch.mkdir()
            job = folder, list(ranks[rank]), sparse, processes, scratch
            worker = context.Process(target=_compress_rank, args=job, name=f"compress-rank-{rank}")
            worker.start()
            workers.append(worker)
        running: dict[Any, int] = {worker.sentinel: rank for rank, worker in enumerate(workers)}
        while running:
            rank = running.pop(multiprocessing.connection.wait(running)[0])
            workers[rank].join()
            if workers[rank].exitcode:
                failure = scratch_dirs[rank] / _FAILURE
                cause = failure.read_text("utf-8") if failure.exists() else f"exit code {workers[rank].exitcode}"
                raise RuntimeError(f"Compressing rank {rank} failed ({cause}). Nothing was written or changed.")
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    return [_replace_rank(folder, rank, old, scratch_dirs[rank], max_part_size) for rank, old in enumerate(ranks)]


def relabel(description: dict[str, Any]) -> dict[str, Any]:
    """Return the description of the compressed checkpoint."""
    weights = [key for key, label in description.items() if key.endswith(".weight") and label == SPARSE]
    return description | dict.fromkeys(["model_quant_type", *weights], COMPRESSED) | {"version": VERSION}


def _import_compressor() -> ModuleType:
    try:
        return importlib.import_module("msmodelslim.pytorch.weight_compression")
    except Exception as error:  # without its toolkit it can raise anything
        raise ImportError(
            f"Compressing needs msmodelslim and the CANN toolkit ({type(error).__name__}: {error}). "
            "Install them, or leave out --enable-compress."
        ) from error


def _compress_rank(folder: Path, names: list[str], sparse: list[str], processes: int, scratch: Path) -> None:
    try:
        vendor, files = _import_compressor(), TensorFiles(folder, names)
        labels = {key: SPARSE if key in sparse else UNQUANTIZED for key in files.specs}
        config = vendor.CompressConfig(
            do_pseudo_sparse=False, record_detail_root=str(scratch), multiprocess_num=processes
        )
        compressor = vendor.Compressor(
            config,
            weight={key: files.view(key) for key in files.specs},
            quant_model_description={"model_quant_type": SPARSE, "version": VERSION} | labels,
        )
        compressor.run()
        compressor.export_safetensors(str(scratch), safetensors_name=_RESULT, json_name=DESCRIPTION)
        _check_result(TensorFiles(scratch, [_RESULT]), files, sparse)
    except Exception as error:
        (scratch / _FAILURE).write_text(f"{type(error).__name__}: {error}", "utf-8")
        sys.exit(1)


def _check_result(result: TensorFiles, original: TensorFiles, sparse: list[str]) -> None:
    for key, spec in original.specs.items():
        if key not in sparse:
            result.expect(key, [spec.dtype], spec.shape)
            continue
        layer, packed = key.removesuffix(".weight"), result.spec(key)
        if packed.dtype != torch.int8 or len(packed.shape) != 1 or not 0 < packed.nbytes <= spec.nbytes:
            raise ValueError(f"{key} came back as {packed}, which is not a compressed form of {spec}")
        result.spec(f"{layer}.index")
        result.expect(f"{layer}.info", [torch.int64], (5,))


def _replace_rank(folder: Path, rank: int, old: FileRecords, scratch: Path, max_part_size: int) -> FileRecords:
    """Rewrite the compressor's output, one file that only its owner can read, as parts with checksums."""
    for name in old:
        (folder / name).unlink()
    result = TensorFiles(scratch, [_RESULT])
    with shard_folder.rank_writer(folder, rank, result.specs, max_part_size) as writer:
        for key in writer.order:
            writer.append(result.view(key))
    shutil.rmtree(scratch)
    return writer.records
