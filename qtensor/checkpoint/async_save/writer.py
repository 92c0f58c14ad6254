"""Writing a job as a DCP folder. This runs in the worker, whose process group holds the workers of all ranks."""

import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import DEFAULT_SUFFIX
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from ..._compat import private
from ...distributed.ranks import RankFailure, gather_results
from ...io.atomic import commit, has_content, set_aside, staging_folder
from ...io.checksums import FileRecords
from ...io.full_disk import naming_full_disk
from .conflicts import KeyConflictError
from .history import PIN, find_damage, is_checkpoint, prune
from .locks import committing
from .manifest import Contents, file_record, write_manifest
from .model_files import SharedTensors
from .planner import JobPlanner
from .rank_files import RankFile, rank_and_world_size
from .snapshot import AbandonedSave, SaveJob

StorageInfo = private("torch.distributed.checkpoint.filesystem:_StorageInfo")


def write(job: SaveJob | AbandonedSave, is_wanted: Callable[[], bool] = lambda: True) -> Exception | None:
    """Write a checkpoint, and return the error of the lowest rank that failed. Raise only if a collective fails.

    Args:
        job: What to write.
        is_wanted: Asked just before the folder gets its name. If the answer is no, the folder is discarded.
    """
    folder = job.folder
    try:
        if mismatch := _pair_up(job):
            return mismatch
        layouts = gather_results(RuntimeError(job.reason) if isinstance(job, AbandonedSave) else job.layout)
        assert isinstance(job, SaveJob)
        if len(set(layouts)) > 1:
            return ValueError(f"The ranks have different layouts, {layouts}, so {folder} is not saved. Give all one.")
        planner = JobPlanner(job)
        gather_results(_attempt(folder, planner.open_tensors))
        planner.name_groups()
        with ExitStack() as stack:
            staged = folder.parent / _on_rank_0(folder, lambda: _stage(folder, stack))
            writer = _MirrorWriter(staged, folder, _write_model_files(job, planner))
            dcp.save({}, storage_writer=writer, planner=planner, no_dist=not dist.is_initialized())
            records = {name: record for rank in gather_results(writer.records) for name, record in rank.items()}
            _on_rank_0(folder, lambda: _publish(staged, job, planner.contents, records, is_wanted))
        if warning := _on_rank_0(folder, lambda: planner.warning):
            warnings.warn(warning, stacklevel=1)
        if job.keep is not None:
            gather_results(_prune(folder, job.keep, job.run))
        return None
    except RankFailure as failure:
        rank, error = failure.rank, failure.rebuild()
    except dcp.CheckpointException as errors:  # DCP gathers its own errors
        rank = min(errors.failures)
        error = _explain(folder, errors.failures[rank][0])
    if dist.is_initialized():
        error.add_note(f"This happened on rank {rank}.")
    return error


def _pair_up(job: SaveJob | AbandonedSave) -> Exception | None:
    """Wait until all ranks offer a job for the same folder, or return the reason that this one has no partners.

    An interrupt can make some ranks miss a save. The others' jobs for it are then the older ones, and are dropped.
    """
    own = job.steps, isinstance(job, SaveJob)
    while True:
        names, ages = zip(*gather_results((job.folder.name, own)), strict=True)
        if len(set(names)) == 1:
            return None
        if own == min(ages):
            return ValueError(
                f"The ranks were given different folders, {list(names)}, so {job.folder} is not saved. "
                "Call save with the same one on all."
            )


def _on_rank_0(folder: Path, action: Callable[[], Any]) -> Any:
    """Run `action` on rank 0, and share its result or its error with all ranks."""
    return gather_results(None if rank_and_world_size()[0] else _attempt(folder, action))[0]


def _attempt(folder: Path, action: Callable[[], Any]) -> Any:
    """Return the result of `action`, or its error."""
    try:
        with naming_full_disk(folder):
            return action()
    except Exception as error:
        return _explain(folder, error)


def _stage(folder: Path, stack: ExitStack) -> str:
    """Make the staging folder. Its path is returned relative to the parent, which ranks may mount differently."""
    # A run that resumed from the checkpoint before a damaged one comes to that name again.
    if not folder.is_symlink() and is_checkpoint(folder) and find_damage(folder):
        warnings.warn(f"{folder} was damaged, and is now {set_aside(folder, folder, 'damaged')}.", stacklevel=1)
    if folder.is_symlink() or has_content(folder):
        raise FileExistsError(f"{folder} exists, and a save never overwrites. Choose a new name, or remove it.")
    return str(stack.enter_context(staging_folder(folder, exclusive=False)).relative_to(folder.parent))


def _write_model_files(job: SaveJob, planner: JobPlanner) -> SharedTensors:
    """Write the job's model files, if any, and leave the tensors that they hold out of the plan."""
    shared = SharedTensors()

    def write_files() -> list[str]:
        nonlocal shared
        assert job.model_files
        shared = job.model_files.write(job.folder.parent, planner.values, planner.tensor_metadata)
        return list(shared.entries)

    if job.model_files:
        planner.stored_elsewhere.update(gather_results(_attempt(job.folder, write_files))[0])
    return shared


def _publish(
    staged: Path, job: SaveJob, contents: Contents, records: FileRecords, is_wanted: Callable[[], bool]
) -> None:
    write_manifest(staged, job.folder, contents, records)
    if job.pin:
        (staged / PIN).touch()
    with committing(staged):
        if not is_wanted():
            raise RuntimeError("The trainer has died, and may have been restarted from an earlier checkpoint.")
        commit(staged, job.folder)


def _prune(folder: Path, keep: int, run: list[str]) -> OSError | None:
    try:
        prune(folder.parent, keep, run, dist.group.WORLD)
    except (OSError, RuntimeError, ValueError) as error:  # if a rank is lost, the next collective raises again
        return OSError(f"{folder} is saved, but an older checkpoint cannot be deleted: {error}.")
    return None


class _MirrorWriter(dcp.FileSystemWriter):
    """A writer that saves straight from the mirror. PyTorch's clones each quantized tensor, and keeps every clone."""

    def __init__(self, staged: Path, folder: Path, shared: SharedTensors) -> None:
        super().__init__(staged)
        self._shared = shared
        self._staged = staged
        self._folder = folder
        self.records: FileRecords = {}

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if not self._staged.is_dir():
            raise FileNotFoundError(
                f"Rank 0's {self._folder.parent} is not the folder that this rank sees. "
                "Save to a file system that all ranks share."
            )
        return plan

    def write_data(self, plan: SavePlan, planner: Any) -> torch.futures.Future[list[WriteResult]]:
        name = f"{plan.storage_data.prefix}0{DEFAULT_SUFFIX}"
        results = []
        with self._new_file(name) as file:
            for item in plan.items:
                start = file.tell()
                _dump(planner.values[item.index.fqn], file)
                length = file.tell() - start
                results.append(WriteResult(item.index, length, StorageInfo(name, start, length)))
        if any(planner.rank_file):
            with self._new_file(RankFile.name(rank_and_world_size()[0])) as file:
                torch.save(planner.rank_file._asdict(), file)
        future: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.state_dict_metadata.update(self._shared.entries)
        with naming_full_disk(self._folder):
            super().finish(metadata, [*results, self._shared.results])

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=str(self._folder), save_id=self.save_id)

    @contextmanager
    def _new_file(self, name: str) -> Iterator[IO[bytes]]:
        with naming_full_disk(self._folder), open(self._staged / name, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        self.records[name] = file_record(self._staged / name)


def _dump(value: Any, file: IO[bytes]) -> None:
    if isinstance(value, bytes):
        file.write(value)
    else:
        torch.save(value, file)


def _explain(folder: Path, error: BaseException) -> Exception:
    """Turn an error into one that names the checkpoint, and keeps the errno or the traceback."""
    if isinstance(error, KeyConflictError):
        return ValueError(f"Cannot save {folder}: {error}")
    if not isinstance(error, OSError):
        return RuntimeError(f"Cannot save {folder}:\n{''.join(traceback.format_exception(error))}")
    if error.errno is None:  # raised by qtensor, with a full message
        return error
    return OSError(
        error.errno, f"Cannot save {folder}: {str(error.strerror).rstrip('.')}. Earlier checkpoints are intact."
    )
