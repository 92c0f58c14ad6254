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
from torch.distributed.checkpoint.filesystem import DEFAULT_SUFFIX, _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from ..buffer.metadata import Outline, Shard, view
from . import folders
from .snapshot import Job


def write(job: Job | Exception) -> Exception | None:
    """Return what went wrong on any rank. It is raised only if the ranks have lost touch with each other.

    A rank that could not make its job passes the reason, so that the others do not pair up with its next one.
    """
    names = _from_all_ranks(job if isinstance(job, Exception) else job.folder.name)
    if failure := _first_failure(names):
        return failure
    if len(set(names)) > 1:
        return ValueError(f"The ranks were given different folders, {names}. Call save with the same one on all.")
    assert isinstance(job, Job)
    leads = not dist.is_initialized() or dist.get_rank() == 0

    with ExitStack() as cleanup:
        stagings = _attempt(job, lambda: cleanup.enter_context(folders.staging_for(job.folder)).name if leads else None)
        if failure := _first_failure(stagings):
            return failure
        staging = job.folder.with_name(stagings[0])
        try:
            writer = _Writer(staging, job.folder)
            dcp.save({}, storage_writer=writer, planner=_Planner(job), no_dist=not dist.is_initialized())
        except dcp.CheckpointException as errors:
            rank = min(errors.failures)
            return _on_rank(rank, _explain(job, errors.failures[rank][0]))
        return _first_failure(_attempt(job, lambda: _publish(staging, job) if leads else None))


def _publish(staging: Path, job: Job) -> None:
    folders.publish(staging, job.folder)
    if job.keep is not None:
        try:
            folders.prune(job.folder.parent, job.keep)
        except OSError as error:
            raise OSError(f"{job.folder} is saved, but an older checkpoint cannot be deleted: {error}.") from None


class _Planner(dcp.DefaultSavePlanner):
    """Plans from a job. Where ranks hold the same value, the lowest one writes it, as DDP's buffers require."""

    def __init__(self, job: Job) -> None:
        super().__init__(dedup_save_to_lowest_rank=True)
        self._job = job

    def create_local_plan(self) -> SavePlan:
        self.values: dict[str, Any] = self._job.simple_values | self._job.serialized_values
        items = [WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO) for name in self.values]
        for address, outlines in self._job.tensors:
            memory = address.open()
            for name, outline in outlines.items():
                self.values[name] = view(outline, memory)
                items.append(_write_item(name, outline, self.values[name]))
        return SavePlan(items, planner_data=self._job.keys)


def _write_item(name: str, outline: Outline, tensor: Tensor) -> WriteItem:
    if isinstance(outline, Shard):
        kind, shape, start = WriteItemType.SHARD, outline.global_shape, outline.start
    else:
        kind, shape, start = WriteItemType.TENSOR, tensor.shape, (0,) * tensor.ndim
    chunk = dcp.ChunkStorageMetadata(torch.Size(start), tensor.shape)
    data = TensorWriteData(chunk, TensorProperties(tensor.dtype), shape)
    return WriteItem(MetadataIndex(name, start), kind, tensor_data=data)


class _Writer(dcp.FileSystemWriter):
    """Writes straight from the mirror. The stock loop clones each quantized tensor, and holds all the clones."""

    def __init__(self, staging: Path, folder: Path) -> None:
        super().__init__(staging)
        self._staging, self._folder = staging, folder

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if not self._staging.is_dir():
            raise FileNotFoundError(
                f"Rank 0's {self._folder.parent} is not the folder that this rank sees. "
                "Save to a file system that all ranks share."
            )
        return plan

    def write_data(self, plan: SavePlan, planner: Any) -> torch.futures.Future[list[WriteResult]]:
        name, results = f"{plan.storage_data.prefix}0{DEFAULT_SUFFIX}", []
        with open(self._staging / name, "wb") as file:
            for item in plan.items:
                start = file.tell()
                _dump(planner.values[item.index.fqn], file)
                length = file.tell() - start
                results.append(WriteResult(item.index, length, _StorageInfo(name, start, length)))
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


def _attempt(job: Job, action: Callable[[], Any]) -> list[Any]:
    """What `action` returned or raised on each rank."""
    try:
        outcome = action()
    except Exception as error:
        outcome = _explain(job, error)
    return _from_all_ranks(outcome)


def _from_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _first_failure(outcomes: list[Any]) -> Exception | None:
    failures = (_on_rank(rank, outcome) for rank, outcome in enumerate(outcomes) if isinstance(outcome, Exception))
    return next(failures, None)


def _on_rank(rank: int, error: Exception) -> Exception:
    if dist.is_initialized():
        error.add_note(f"This happened on rank {rank}.")
    return error


def _explain(job: Job, error: BaseException) -> Exception:
    if not isinstance(error, OSError):
        return RuntimeError(f"Cannot save {job.folder}:\n{''.join(traceback.format_exception(error))}")
    if error.errno is None:  # one of ours
        return error
    return OSError(
        error.errno,
        f"Cannot save {job.folder}: {error.strerror}. Earlier checkpoints are intact. "
        "Check the folder's free space and permissions, and save again.",
    )
