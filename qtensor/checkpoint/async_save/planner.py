"""Planning which rank writes which of a job's values, and where. This runs in the worker."""

import dataclasses
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from ..buffer.digests import ShardDigests
from ..buffer.tensor_metadata import DTensorMetadata, StateKey, TensorMetadata, view_from_metadata
from .conflicts import Fingerprints, describe_replicas, fingerprint, join_bases, own_names
from .layout import MODEL_PREFIX, OPTIMIZER_KEY
from .manifest import Contents
from .param_groups import name_groups
from .rank_files import RankFile, entry_owners
from .snapshot import SaveJob


class _RankReport(NamedTuple):
    """What a rank tells rank 0, beside its items."""

    keys: dict[str, StateKey]
    fingerprints: Fingerprints
    must_agree: frozenset[str]
    extra: dict[str, str]  # the fingerprint of each entry
    base: dict[str, ShardDigests] | None


class JobPlanner(dcp.DefaultSavePlanner):
    """A planner for a job's items. DCP gets the lowest rank's value of a name, and a rank that differs keeps its own.

    Attributes:
        values: This rank's values, by DCP's names.
        tensor_metadata: That of the tensors among them.
        stored_elsewhere: The names that DCP must not write.
        rank_file: After planning, what this rank has to write beside its items.
        contents: After planning, on rank 0, what the manifest has to say.
        warning: After planning, on rank 0, which replicas differ.
    """

    def __init__(self, job: SaveJob) -> None:
        super().__init__(dedup_save_to_lowest_rank=True)
        self._job = job
        self._keys = job.keys.copy()
        self.values: dict[str, Any] = job.values.copy()
        self.tensor_metadata: dict[str, TensorMetadata] = {}
        self.stored_elsewhere: set[str] = set()
        self.rank_file = RankFile({}, {})
        self.contents = Contents(job.run)
        self.warning: str | None = None

    def open_tensors(self) -> None:
        for handle, tensors in self._job.tensors:
            memory = handle.open()
            self.values |= {name: view_from_metadata(metadata, memory) for name, metadata in tensors.items()}
            self.tensor_metadata |= tensors

    def name_groups(self) -> None:
        """Give the parameter groups keys that do not collide. This is a collective."""
        job = self._job
        for name, source in name_groups(self.values, self._keys, OPTIMIZER_KEY[job.layout], job.flatten).items():
            if source is None:
                del self.values[name], self._keys[name]
            else:
                self.values[name] = self.values[source]
                if source in self.tensor_metadata:
                    self.tensor_metadata[name] = self.tensor_metadata[source]

    def create_local_plan(self) -> SavePlan:
        job = self._job
        items = [
            _write_item(name, self.tensor_metadata[name], value)
            if name in self.tensor_metadata
            else WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)
            for name, value in self.values.items()
            if name not in self.stored_elsewhere
        ]
        fingerprints = self._fingerprints() if dist.is_initialized() else Fingerprints({}, {})
        extra = {key: entry.fingerprint(fingerprints.whole) for key, entry in job.extra.items()}
        return SavePlan(items, planner_data=_RankReport(self._keys, fingerprints, job.must_agree, extra, job.base))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        reports: list[_RankReport] = [plan.planner_data for plan in all_plans]
        fingerprints = [report.fingerprints for report in reports]
        own = own_names(fingerprints, frozenset().union(*(report.must_agree for report in reports)))
        owners = entry_owners([report.extra for report in reports])
        self.warning = describe_replicas(fingerprints)
        self.contents = Contents(self._job.run, len(reports), self._base(reports), owners or None)

        plans = [
            SavePlan([item for item in plan.items if item.index.fqn not in names], planner_data=report.keys)
            for plan, report, names in zip(all_plans, reports, own, strict=True)
        ]
        plans, metadata = super().create_global_plan(plans)
        for rank, report in enumerate(reports):
            entries = [key for key in report.extra if owners[key] in (rank, None)]
            plans[rank] = dataclasses.replace(plans[rank], planner_data=(sorted(own[rank]), entries))
        return plans, metadata

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        names, entries = new_plan.planner_data
        outlines = {key: self._job.extra[key].archive for key in entries}
        self.rank_file = RankFile({name: self.values[name] for name in names}, outlines)
        return super().finish_plan(new_plan)

    def _fingerprints(self) -> Fingerprints:
        fingerprints = Fingerprints({}, {})
        for name, value in self.values.items():
            metadata = self.tensor_metadata.get(name)
            if not isinstance(metadata, DTensorMetadata):
                fingerprints.whole[name] = fingerprint(value)
            elif value.numel():  # an empty shard shares its offset
                fingerprints.shards[name, metadata.global_offset] = fingerprint(value)
        return fingerprints

    def _base(self, reports: list[_RankReport]) -> dict[str, str | None] | None:
        bases = [report.base for report in reports if report.base is not None]
        prefix = MODEL_PREFIX[self._job.layout]
        saved = {name.removeprefix(prefix) for report in reports for name in report.keys if name.startswith(prefix)}
        return join_bases(bases, saved) if bases else None


def _write_item(name: str, metadata: TensorMetadata, tensor: Tensor) -> WriteItem:
    if isinstance(metadata, DTensorMetadata):
        kind, shape, start = WriteItemType.SHARD, metadata.global_shape, metadata.global_offset
    else:
        kind, shape, start = WriteItemType.TENSOR, tensor.shape, (0,) * tensor.ndim
    chunk = dcp.ChunkStorageMetadata(torch.Size(start), tensor.shape)
    data = TensorWriteData(chunk, TensorProperties.create_from_tensor(tensor), shape)
    return WriteItem(MetadataIndex(name, start), kind, tensor_data=data)
