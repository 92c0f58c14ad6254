"""Snapshots of the training state, each described as a job for the worker."""

import io
import pickle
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
from ..buffer.flat_buffer import FlatBuffer
from ..buffer.mirror import HostMirror
from ..buffer.packing import DeviceExtent, align
from ..buffer.shared_memory import SharedMemory, SharedMemoryHandle
from ..buffer.tensor_metadata import DenseMetadata, StateKey, TensorMetadata, metadata_of
from ..buffer.training_state import StateTensor, check_fusable
from .layout import MODEL_PREFIX, Layout, arrange, expand_extra, is_simple
from .model_files import ModelFiles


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
        self.mirror = HostMirror(buffer.handle())
        self._overflow: SharedMemory | None = None  # for the tensors that are not in the buffer

    def take(self, folder: Path, keep: int | None, extra: Any) -> SaveJob:
        """Start a snapshot. Its job may be written once `mirror.wait()` has returned."""
        buffer = self._buffer
        self.mirror.wait()  # an interrupted snapshot's copies must not land on top of this one's
        extra = expand_extra(extra, self._layout)  # first, since it runs the caller's code, which may move tensors
        buffer._refresh(before_rebuild=self.mirror.close)  # to make room for the new buffer beside the old
        if self.mirror._metadata is not buffer._storage.metadata:
            self.mirror.attach(buffer._storage.handle())

        state = arrange(buffer._state.state_dict(), extra, self._layout)
        extents = buffer._storage.extents
        for extent in extents:
            self.mirror._start(extent.start, _blocking_stop(extent))
        job = self._describe(state, folder, keep)
        self.mirror.wait()
        for extent in extents:
            self.mirror._start(_blocking_stop(extent), extent.stop)
        return job

    @property
    def steps(self) -> int:
        return self._buffer._steps.total()

    def close(self) -> None:
        self._overflow = None
        self.mirror.close()

    def _describe(self, state: dict[str, Any], folder: Path, keep: int | None) -> SaveJob:
        values, keys = flatten_state_dict(state)
        fused, unfused, simple, serialized = {}, {}, {}, {}
        for name, value in values.items():
            if isinstance(value, DTensor) and value.device_mesh.get_coordinate() is None:
                continue
            if known := self._buffer._metadata_by_id.get(id(value)):
                fused[name] = known
            elif isinstance(value, Tensor):
                unfused[name] = value
            elif is_simple(value):
                simple[name] = value.copy() if isinstance(value, list) else value
            else:
                serialized[name] = _serialize(name, value)
        tensors = [(self.mirror._memory_handle, fused)]
        if unfused:
            tensors.append(self._copy_unfused(unfused))
        names = self._buffer._state.names_that_must_agree() if dist.is_initialized() else ()
        must_agree = frozenset(MODEL_PREFIX[self._layout] + name for name in names)
        flatten = self._layout == "torchtitan" or self._buffer._state.parts.is_list
        return SaveJob(folder, self.steps, keep, self._layout, flatten, must_agree, keys, tensors, simple | serialized)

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


def _serialize(name: str, value: Any) -> bytes:
    if isinstance(value, Stateful):
        raise TypeError(
            f"{name} is a {type(value).__name__} inside a state dict, and would be pickled whole. "
            "Put its state_dict() there instead."
        )
    file = io.BytesIO()
    try:
        torch.save(value, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"{name} cannot be saved: {error}. Pass tensors, or values that pickle.") from error
    return file.getvalue()
