"""Snapshots of the training state, each described as a job for the worker."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from ..._compat import flatten_state_dict
from ...tensors.flat_view import carve
from ...tensors.geometry import ViewGeometry
from .. import pickles
from ..buffer.digests import ShardDigests
from ..buffer.flat_buffer import FlatBuffer
from ..buffer.mirror import HostMirror
from ..buffer.packing import DeviceExtent, align
from ..buffer.shared_memory import SharedMemory, SharedMemoryHandle
from ..buffer.tensor_metadata import DenseMetadata, StateKey, TensorMetadata, metadata_of
from ..buffer.training_state import StateTensor, check_fusable
from ..lineage import run_of
from .layout import EXTRA_PATH, MODEL_PREFIX, Layout, arrange, expand_extra, is_simple
from .model_files import ModelFiles
from .rank_files import ExtraEntry


class SaveJob(NamedTuple):
    """Everything that the worker needs to write one checkpoint. Each dict is keyed by DCP's fully qualified names."""

    folder: Path
    steps: int  # of the optimizers, since they were fused
    keep: int | None
    layout: Layout
    flatten: bool  # whether the groups' options are saved under the parameters' names only
    must_agree: frozenset[str]  # the names for which a difference between ranks is an error
    keys: dict[str, StateKey]
    tensors: list[tuple[SharedMemoryHandle, dict[str, TensorMetadata]]]
    values: dict[str, Any]  # simple ones, or bytes from torch.save: the worker never imports the caller's classes
    extra: dict[str, ExtraEntry]  # by each top-level key, as a string
    base: dict[str, ShardDigests] | None  # of the parameters that trainable_only leaves out
    run: list[str]
    pin: bool = False
    model_files: ModelFiles | None = None


class AbandonedSave(NamedTuple):
    """Sent in place of a job that this rank could not make, so that the other ranks do not wait for it."""

    folder: Path
    steps: int
    reason: str


class Snapshotter:
    """Takes snapshots into host memory that it reuses, so each job must be written before the next is taken."""

    def __init__(self, buffer: FlatBuffer, layout: Layout = "default") -> None:
        self._buffer = buffer
        self._layout = layout
        buffer.refresh()
        self.mirror = HostMirror(buffer._storage.handle())  # in this process, the buffer need not be shared
        self._sums: list[tuple[slice, Tensor]] = []  # of the ranges that are copied after `take` has returned
        self._overflow: SharedMemory | None = None  # for the tensors that are not in the buffer
        if buffer._state.pinned or not buffer._state.include_model:
            # So that the first save neither faults pages in nor is the first to fail.
            self._describe_tensors(flatten_state_dict(buffer._state.state_dict())[0])

    def take(self, folder: Path, keep: int | None, extra: Any) -> SaveJob:
        """Start a snapshot. Its job may be written once `finish` has returned True."""
        buffer = self._buffer
        self.mirror.wait()  # an interrupted snapshot's copies must not land on top of this one's
        extra = expand_extra(extra, self._layout)  # first, since it runs the caller's code, which may move tensors
        buffer._refresh(before_rebuild=self.mirror.close)  # to make room for the new buffer beside the old
        if buffer._state.save_written_base():
            buffer._refresh(before_rebuild=self.mirror.close)
        if self.mirror._metadata is not buffer._storage.metadata:
            self.mirror.attach(buffer._storage.handle())

        state = arrange(buffer._state.state_dict(), extra, self._layout)
        extents = buffer._storage.extents
        for extent in extents:
            self.mirror._start(extent.start, _blocking_stop(extent))
        job = self._describe(state, extra, folder, keep)
        self.mirror.wait()
        self._sums = []
        for extent, allocation in zip(extents, buffer._storage.allocations.values(), strict=True):
            start = _blocking_stop(extent)
            if start < extent.stop:
                words = allocation.bytes[start - extent.start :].view(torch.int64)
                self._sums.append((slice(start, extent.stop), words.sum()))  # queued before any later write
                self.mirror._start(start, extent.stop)
        return job

    def finish(self) -> bool:
        """Wait for the snapshot's copies, and return whether they hold the state as it was in `take`."""
        self.mirror.wait()
        # NumPy sums on this thread alone, and leaves the other cores to training.
        return all(self.mirror._bytes[span].numpy().view("int64").sum() == total.item() for span, total in self._sums)

    @property
    def steps(self) -> int:
        return self._buffer._steps.total()

    def close(self) -> None:
        self._overflow = None
        self.mirror.close()

    def _describe(self, state: dict[str, Any], extra: Any, folder: Path, keep: int | None) -> SaveJob:
        values, keys = flatten_state_dict(state)
        others = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
        training = self._buffer._state
        names = training.names_that_must_agree() if dist.is_initialized() else ()
        return SaveJob(
            folder=folder,
            steps=self.steps,
            keep=keep,
            layout=self._layout,
            flatten=self._layout == "torchtitan" or training.parts.is_list,
            must_agree=frozenset(MODEL_PREFIX[self._layout] + name for name in names),
            keys=keys,
            tensors=self._describe_tensors(values),
            values={name: _copy_of(name, value) for name, value in others.items()},
            extra=self._outline(extra, set(keys.values())) if isinstance(extra, Mapping) else {},
            base=training.base_digests(),
            run=run_of(training.parts, training.optimizers),
        )

    def _describe_tensors(self, values: dict[str, Any]) -> list[tuple[SharedMemoryHandle, dict[str, TensorMetadata]]]:
        fused, unfused = {}, {}
        for name, value in values.items():
            if isinstance(value, DTensor) and value.device_mesh.get_coordinate() is None:
                continue
            if known := self._buffer._metadata_by_id.get(id(value)):
                fused[name] = known
            elif isinstance(value, Tensor):
                unfused[name] = value
        tensors = [(self.mirror._memory_handle, fused)]
        if unfused:
            tensors.append(self._copy_unfused(unfused))
        return tensors

    def _outline(self, extra: Mapping[Any, Any], leaves: set[StateKey]) -> dict[str, ExtraEntry]:
        root = EXTRA_PATH[self._layout]
        return {str(key): ExtraEntry.of(key, value, (*root, str(key)), leaves) for key, value in extra.items()}

    @torch.no_grad()
    def _copy_unfused(self, tensors: dict[str, Tensor]) -> tuple[SharedMemoryHandle, dict[str, TensorMetadata]]:
        """Copy the tensors that are not in the buffer to a second block of shared memory."""
        check_fusable([StateTensor((name,), tensor, True) for name, tensor in tensors.items()])
        slots: dict[int, tuple[Tensor, DenseMetadata]] = {}  # by id, so that tied tensors are copied once
        nbytes = 0

        def assign_slot(leaf: Tensor) -> DenseMetadata:
            nonlocal nbytes
            if id(leaf) not in slots:
                stride = tuple(ViewGeometry.contiguous(leaf.shape).stride)
                slots[id(leaf)] = leaf, DenseMetadata(nbytes, leaf.shape, stride, leaf.dtype)
                nbytes = align(nbytes + leaf.nbytes)
            return slots[id(leaf)][1]

        metadata = {name: metadata_of(tensor, assign_slot) for name, tensor in tensors.items()}
        if self._overflow is None or self._overflow.handle.nbytes < nbytes:
            self._overflow = None  # free it first
            self._overflow = SharedMemory.reserved(nbytes, "the tensors outside the flat buffer")
        for leaf, slot in slots.values():
            carve(self._overflow.bytes, *slot).copy_(leaf)
        return self._overflow.handle, metadata


def _blocking_stop(extent: DeviceExtent) -> int:
    """Return the end of the range that is copied before `save` returns.

    On the CPU that is everything: a later copy would take the same cores from training, and be less safe.
    """
    return extent.stop if extent.device.type == "cpu" else extent.volatile_stop


def _copy_of(name: str, value: Any) -> Any:
    """Return what the worker gets in place of a value that is not a tensor."""
    if is_simple(value):
        return value.copy() if isinstance(value, list) else value
    if isinstance(value, Stateful):
        raise TypeError(
            f"{name} is a {type(value).__name__} inside a state dict, and would be pickled whole. "
            "Put its state_dict() there instead."
        )
    return pickles.dumps(name, value)
