"""Freezing the training state at one instant, as a job for the worker."""

import io
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from ...tensors.flat_view import carve
from ...tensors.geometry import ViewGeometry
from ..buffer import training_state
from ..buffer.flat_buffer import FlatBuffer
from ..buffer.metadata import Dense, Key, Outline, outline
from ..buffer.mirror import HostMirror
from ..buffer.packing import Extent, align
from ..buffer.shared_memory import Address, SharedMemory

_SIMPLE_TYPES = {type(None), bool, int, float, str}


class Job(NamedTuple):
    """All that the worker needs for one checkpoint. Each dict is keyed by DCP's dotted names."""

    folder: Path
    keep: int | None
    keys: dict[str, Key]
    tensors: list[tuple[Address, dict[str, Outline]]]
    simple_values: dict[str, Any]
    serialized_values: dict[str, bytes]  # so that the worker never has to import the caller's classes


class Snapshotter:
    """Owns the host memory that jobs point into, so a job must be finished before the next is taken."""

    def __init__(self, buffer: FlatBuffer) -> None:
        self._buffer = buffer
        self.mirror = HostMirror(buffer.handle())
        self._spill: SharedMemory | None = None  # for the tensors that are not in the buffer

    def take(self, folder: Path, keep: int | None, extra: Any) -> Job:
        """The job may be written once `mirror.wait()` has returned."""
        buffer = self._buffer
        buffer._refresh(before_rebuild=self.mirror.close)  # to make room for the new buffer beside the old
        if self.mirror._outlines is not buffer._layout.outlines:
            self.mirror.attach(buffer._layout.handle())

        state = buffer._state.state_dict() | ({} if extra is None else {"extra": extra})
        extents = buffer._layout.extents
        for extent in extents:
            self.mirror._start(extent.start, _urgent_stop(extent))
        job = self._describe(state, folder, keep)
        self.mirror.wait()
        for extent in extents:
            self.mirror._start(_urgent_stop(extent), extent.stop)
        return job

    def close(self) -> None:
        self._spill = None
        self.mirror.close()

    def _describe(self, state: dict[str, Any], folder: Path, keep: int | None) -> Job:
        values, keys = flatten_state_dict(state)
        fused, loose, simple, serialized = {}, {}, {}, {}
        for name, value in values.items():
            if isinstance(value, DTensor) and value.device_mesh.get_coordinate() is None:
                continue
            if known := self._buffer._outlines_by_id.get(id(value)):
                fused[name] = known
            elif isinstance(value, Tensor):
                loose[name] = value
            elif _is_simple(value):
                simple[name] = value.copy() if isinstance(value, list) else value
            else:
                serialized[name] = _serialize(name, value)
        tensors = [(self.mirror._address, fused), *([self._copy_loose(loose)] if loose else [])]
        return Job(folder, keep, keys, tensors, simple, serialized)

    @torch.no_grad()
    def _copy_loose(self, tensors: dict[str, Tensor]) -> tuple[Address, dict[str, Outline]]:
        training_state.check([training_state.Holding((name,), tensor, True) for name, tensor in tensors.items()])
        places: dict[int, tuple[Tensor, Dense]] = {}
        nbytes = 0

        def place(leaf: Tensor) -> Dense:
            nonlocal nbytes
            if id(leaf) not in places:
                places[id(leaf)] = (
                    leaf,
                    Dense(nbytes, leaf.shape, tuple(ViewGeometry.contiguous(leaf.shape).stride), leaf.dtype),
                )
                nbytes = align(nbytes + leaf.nbytes)
            return places[id(leaf)][1]

        outlines = {name: outline(tensor, place) for name, tensor in tensors.items()}
        if self._spill is None or self._spill.address.nbytes < nbytes:
            self._spill = None
            self._spill = SharedMemory.reserved(nbytes, "the tensors outside the flat buffer")
        for leaf, dense in places.values():
            carve(self._spill.bytes, *dense).copy_(leaf)
        return self._spill.address, outlines


def _urgent_stop(extent: Extent) -> int:
    """The end of what is copied before a save returns.

    On the CPU that is everything: a later copy would take the same cores from training, and be less safe.
    """
    return extent.stop if extent.device.type == "cpu" else extent.volatile_stop


def _is_simple(value: Any) -> bool:
    if type(value) in (list, tuple):
        return _SIMPLE_TYPES.issuperset(map(type, value))
    return type(value) in _SIMPLE_TYPES


def _serialize(name: str, value: Any) -> bytes:
    if isinstance(value, Stateful):
        raise TypeError(f"{name} is a {type(value).__name__}, which would be pickled whole. Pass its state_dict().")
    file = io.BytesIO()
    try:
        torch.save(value, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"{name} cannot be saved: {error}. Pass tensors, or values that pickle.") from error
    return file.getvalue()
