"""Writing a job as a DCP folder. This runs in the worker, whose process group holds the workers of all ranks."""

import dataclasses
import os
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import DEFAULT_SUFFIX
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from ..._compat import private
from ...distributed.ranks import RankFailure, gather_results
from ...io.atomic import commit, has_content, set_aside, staging_folder
from ...io.checksums import FileRecords
from ..buffer.tensor_metadata import DTensorMetadata, TensorMetadata, view_from_metadata
from .conflicts import Fingerprints, KeyConflictError, describe_conflicts, fingerprint
from .history import find_damage, prune
from .layout import OPTIMIZER_KEY
from .manifest import MANIFEST, file_record, list_checkpoints, write_manifest
from .model_files import SharedTensors
from .param_groups import name_groups
from .snapshot import AbandonedSave, SaveJob

StorageInfo = private("torch.distributed.checkpoint.filesystem:_StorageInfo")


def write(job: SaveJob | AbandonedSave) -> Exception | None:
    """Write a checkpoint, and return the error of the lowest rank that failed. Raise only if a collective fails."""
    folder = job.folder
    try:
        if mismatch := _pair_up(job):
            return mismatch
        layouts = gather_results(RuntimeError(job.reason) if isinstance(job, AbandonedSave) else job.layout)
        assert isinstance(job, SaveJob)
        if len(set(layouts)) > 1:
            return ValueError(f"The ranks have different layouts, {layouts}, so {folder} is not saved. Give all one.")
        planner = _JobPlanner(job)
        with ExitStack() as stack:
            staged = folder.parent / _on_rank_0(folder, lambda: _stage(folder, stack))
            writer = _MirrorWriter(staged, folder, planner.write_model_files())
            dcp.save({}, storage_writer=writer, planner=planner, no_dist=not dist.is_initialized())
            records = {name: record for rank in gather_results(writer.records) for name, record in rank.items()}
            _on_rank_0(folder, lambda: _publish(staged, folder, records))
        if conflicts := _on_rank_0(folder, lambda: planner.conflicts):
            warnings.warn(conflicts, stacklevel=1)
        if job.keep is not None:
            gather_results(_prune(folder, job.keep))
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
    try:
        result = None if dist.is_initialized() and dist.get_rank() else action()
    except Exception as error:
        result = _explain(folder, error)
    return gather_results(result)[0]


def _stage(folder: Path, stack: ExitStack) -> str:
    """Make the staging folder. Its path is returned relative to the parent, which ranks may mount differently."""
    if not folder.is_symlink() and (folder / MANIFEST).exists():
        list_checkpoints(folder.parent)  # raises for a later version, which would look damaged
        if find_damage(folder):  # a run that resumed from the checkpoint before it has come to its name again
            warnings.warn(f"{folder} was damaged, and is now {set_aside(folder, folder, 'damaged')}.", stacklevel=1)
    if folder.is_symlink() or has_content(folder):
        raise FileExistsError(f"{folder} exists, and a save never overwrites. Choose a new name, or remove it.")
    return str(stack.enter_context(staging_folder(folder, exclusive=False)).relative_to(folder.parent))


def _publish(staged: Path, folder: Path, records: FileRecords) -> None:
    write_manifest(staged, folder, records)
    commit(staged, folder)


def _prune(folder: Path, keep: int) -> OSError | None:
    try:
        prune(folder.parent, keep, dist.group.WORLD)
    except (OSError, RuntimeError, ValueError) as error:  # if a rank is lost, the next collective raises again
        return OSError(f"{folder} is saved, but an older checkpoint cannot be deleted: {error}.")
    return None


class _JobPlanner(dcp.DefaultSavePlanner):
    """A planner for a job's items. The lowest rank writes a replicated value, as DDP's buffers require.

    The constructor is a collective. After planning, `conflicts` on rank 0 warns of replicas that differ.
    """

    def __init__(self, job: SaveJob) -> None:
        super().__init__(dedup_save_to_lowest_rank=True)
        self._job = job
        self._keys = job.keys.copy()
        self.conflicts: str | None = None
        self.values: dict[str, Any] = job.values.copy()
        self._metadata: dict[str, TensorMetadata] = {}
        self._shared: set[str] = set()
        gather_results(self._open_tensors())
        for name, source in name_groups(self.values, self._keys, OPTIMIZER_KEY[job.layout], job.flatten).items():
            if source is None:
                del self.values[name], self._keys[name]
            else:
                self.values[name] = self.values[source]
                if source in self._metadata:
                    self._metadata[name] = self._metadata[source]

    def write_model_files(self) -> SharedTensors:
        """Write the job's model files, if any, and leave the tensors that they hold out of the plan."""
        job, shared = self._job, SharedTensors()
        if job.model_files:
            try:
                shared = job.model_files.write(job.folder.parent, self.values, self._metadata)
                outcome: Any = list(shared.entries)
            except Exception as error:
                outcome = _explain(job.folder, error)
            self._shared = set(gather_results(outcome)[0])
        return shared

    def create_local_plan(self) -> SavePlan:
        items = [
            _write_item(name, self._metadata[name], value)
            if name in self._metadata
            else WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)
            for name, value in self.values.items()
        ]
        fingerprints = self._fingerprints(items) if dist.is_initialized() else {}
        items = [item for item in items if item.index.fqn not in self._shared]
        return SavePlan(items, planner_data=(self._keys, fingerprints, self._job.must_agree))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        keys, fingerprints, must_agree = zip(*(plan.planner_data for plan in all_plans), strict=True)
        self.conflicts = describe_conflicts(fingerprints, frozenset().union(*must_agree))
        plans = [dataclasses.replace(plan, planner_data=own) for plan, own in zip(all_plans, keys, strict=True)]
        return super().create_global_plan(plans)

    def _open_tensors(self) -> Exception | None:
        try:
            for handle, tensors in self._job.tensors:
                memory = handle.open()
                self.values |= {name: view_from_metadata(metadata, memory) for name, metadata in tensors.items()}
                self._metadata |= tensors
        except Exception as error:
            return _explain(self._job.folder, error)
        return None

    def _fingerprints(self, items: list[WriteItem]) -> Fingerprints:
        return {
            (item.index.fqn, tuple(item.index.offset or ())): fingerprint(self.values[item.index.fqn])
            for item in items
            if item.tensor_data is None or item.tensor_data.chunk.sizes.numel()  # an empty shard shares its offset
        }


def _write_item(name: str, metadata: TensorMetadata, tensor: Tensor) -> WriteItem:
    if isinstance(metadata, DTensorMetadata):
        kind, shape, start = WriteItemType.SHARD, metadata.global_shape, metadata.global_offset
    else:
        kind, shape, start = WriteItemType.TENSOR, tensor.shape, (0,) * tensor.ndim
    chunk = dcp.ChunkStorageMetadata(torch.Size(start), tensor.shape)
    data = TensorWriteData(chunk, TensorProperties.create_from_tensor(tensor), shape)
    return WriteItem(MetadataIndex(name, start), kind, tensor_data=data)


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
        with open(self._staged / name, "wb") as file:
            for item in plan.items:
                start = file.tell()
                _dump(planner.values[item.index.fqn], file)
                length = file.tell() - start
                results.append(WriteResult(item.index, length, StorageInfo(name, start, length)))
            file.flush()
            os.fsync(file.fileno())
        self.records[name] = file_record(self._staged / name)
        future: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.state_dict_metadata.update(self._shared.entries)
        super().finish(metadata, [*results, self._shared.results])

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
    if isinstance(error, KeyConflictError):
        return ValueError(f"Cannot save {folder}: {error}")
    if not isinstance(error, OSError):
        return RuntimeError(f"Cannot save {folder}:\n{''.join(traceback.format_exception(error))}")
    if error.errno is None:  # raised by qtensor, with a full message
        return error
    hint = "Earlier checkpoints are intact. Check the folder's free space and permissions, and save again."
    return OSError(error.errno, f"Cannot save {folder}: {error.strerror}. {hint}")
