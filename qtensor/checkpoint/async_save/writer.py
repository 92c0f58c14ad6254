"""Writing a job as a DCP folder. This runs in the worker, whose process group holds the workers of all ranks."""

import os
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import DEFAULT_SUFFIX
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from ..._compat import StorageInfo
from ...distributed.ranks import RankFailure, gather_results
from ...io.atomic import commit, staging_folder
from ..buffer.tensor_metadata import DTensorMetadata, TensorMetadata, view_from_metadata
from .manifest import prune, write_manifest
from .snapshot import SaveJob


def write(job: SaveJob | Exception) -> Exception | None:
    """Write a checkpoint, and return the error of the lowest rank that failed. Raise only if a collective fails.

    A rank that could not take its snapshot passes the reason, so that the others do not pair up with its next job.
    """
    try:
        names = gather_results(job if isinstance(job, Exception) else job.folder.name)
        if len(set(names)) > 1:
            return ValueError(f"The ranks were given different folders, {names}. Call save with the same one on all.")
        assert isinstance(job, SaveJob)
        folder = job.folder
        with ExitStack() as stack:
            staged = folder.parent / _on_rank_0(folder, lambda: _stage(folder, stack))
            writer = _MirrorWriter(staged, folder)
            dcp.save({}, storage_writer=writer, planner=_JobPlanner(job), no_dist=not dist.is_initialized())
            _on_rank_0(folder, lambda: _publish(staged, job))
        return None
    except RankFailure as failure:
        rank, error = failure.rank, failure.rebuild()
    except dcp.CheckpointException as errors:  # DCP gathers its own errors
        rank = min(errors.failures)
        error = _explain(folder, errors.failures[rank][0])
    if dist.is_initialized():
        error.add_note(f"This happened on rank {rank}.")
    return error


def _on_rank_0(folder: Path, action: Callable[[], Any]) -> Any:
    """Run `action` on rank 0, and share its result or its error with all ranks."""
    try:
        result = None if dist.is_initialized() and dist.get_rank() else action()
    except Exception as error:
        result = _explain(folder, error)
    return gather_results(result)[0]


def _stage(folder: Path, stack: ExitStack) -> str:
    """Make the staging folder. Its path is returned relative to the parent, which ranks may mount differently."""
    if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise FileExistsError(f"{folder} exists, and a save never overwrites. Choose a new name, or remove it.")
    return str(stack.enter_context(staging_folder(folder, exclusive=False)).relative_to(folder.parent))


def _publish(staged: Path, job: SaveJob) -> None:
    write_manifest(staged, job.folder)
    commit(staged, job.folder)
    if job.keep is not None:
        try:
            prune(job.folder.parent, job.keep)
        except OSError as error:
            raise OSError(f"{job.folder} is saved, but an older checkpoint cannot be deleted: {error}.") from None


class _JobPlanner(dcp.DefaultSavePlanner):
    """A planner for a job's items. The lowest rank writes a replicated value, as DDP's buffers require."""

    def __init__(self, job: SaveJob) -> None:
        super().__init__(dedup_save_to_lowest_rank=True)
        self._job = job

    def create_local_plan(self) -> SavePlan:
        self.values: dict[str, Any] = self._job.values.copy()
        items = [WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO) for name in self.values]
        for handle, tensors in self._job.tensors:
            memory = handle.open()
            for name, metadata in tensors.items():
                self.values[name] = view_from_metadata(metadata, memory)
                items.append(_write_item(name, metadata, self.values[name]))
        return SavePlan(items, planner_data=self._job.keys)


def _write_item(name: str, metadata: TensorMetadata, tensor: Tensor) -> WriteItem:
    if isinstance(metadata, DTensorMetadata):
        kind, shape, start = WriteItemType.SHARD, metadata.global_shape, metadata.global_offset
    else:
        kind, shape, start = WriteItemType.TENSOR, tensor.shape, (0,) * tensor.ndim
    chunk = dcp.ChunkStorageMetadata(torch.Size(start), tensor.shape)
    data = TensorWriteData(chunk, TensorProperties(tensor.dtype), shape)
    return WriteItem(MetadataIndex(name, start), kind, tensor_data=data)


class _MirrorWriter(dcp.FileSystemWriter):
    """A writer that saves straight from the mirror. PyTorch's clones each quantized tensor, and keeps every clone."""

    def __init__(self, staged: Path, folder: Path) -> None:
        super().__init__(staged)
        self._staged, self._folder = staged, folder

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if not self._staged.is_dir():
            raise FileNotFoundError(
                f"Rank 0's {self._folder.parent} is not the folder that this rank sees. "
                "Save to a file system that all ranks share."
            )
        return plan

    def write_data(self, plan: SavePlan, planner: Any) -> torch.futures.Future[list[WriteResult]]:
        name, results = f"{plan.storage_data.prefix}0{DEFAULT_SUFFIX}", []
        with open(self._staged / name, "wb") as file:
            for item in plan.items:
                start = file.tell()
                _dump(planner.values[item.index.fqn], file)
                length = file.tell() - start
                results.append(WriteResult(item.index, length, StorageInfo(name, start, length)))
            file.flush()
            os.fsync(file.fileno())
        future: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        future.set_result(results)
        return future

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=str(self._folder), save_id=self.save_id)


def _dump(value: Any, file: IO[bytes]) -> None:
    if isinstance(value, bytes):
        file.write(value)
        return
    try:
        torch.save(value, file)
    except RuntimeError as error:  # a failed write surfaces as "unexpected pos", when the archive is closed
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def _explain(folder: Path, error: BaseException) -> Exception:
    """Turn an error into one that names the checkpoint, and keeps the errno or the traceback."""
    if not isinstance(error, OSError):
        return RuntimeError(f"Cannot save {folder}:\n{''.join(traceback.format_exception(error))}")
    if error.errno is None:  # raised by qtensor, with a full message
        return error
    hint = "Earlier checkpoints are intact. Check the folder's free space and permissions, and save again."
    return OSError(error.errno, f"Cannot save {folder}: {error.strerror}. {hint}")
