"""The flat buffer: all training state in one allocation per device."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...io.gc_pause import gc_paused
from ...io.safetensors_reader import dtype_name
from ...optim.base import Optimizer8bit
from ...tensors.flat_view import FlatView, carve
from .copy_queue import CopyQueue
from .optimizer_state import register_in_place_load, rewrap_state
from .packing import Packing, pack
from .storage import BufferHandle, BufferStorage
from .tensor_metadata import TensorMetadata, fqn, metadata_of
from .training_state import TrainingState, check_fusable

TABLE_VERSION = 1


def fuse_(
    model: nn.Module | Sequence[nn.Module],
    *optimizers: Optimizer,
    include_model: bool = True,
    trainable_only: bool = False,
) -> "FlatBuffer":
    """Move the optimizers' state, and the model's parameters and persistent buffers, into one `FlatBuffer`.

    Training gives bitwise the same results afterwards. Call this after sharding the model and moving it to its device.
    Pinned tensors, such as the shards that FSDP2 offloads, stay where they are. Checkpoints still hold them.

    Args:
        model: The model, which may be wrapped in DDP or sharded with `fully_shard`. Or a list of this rank's parts
            of it, such as pipeline stages, whose layers have their names in the whole model. Checkpoints of a list
            have the keys of `flatten_optimizer_state_dict`, so they resume under any other split.
        *optimizers: Its optimizers. Each of their parameters must be in `model`, and in one optimizer only. A
            wrapper that only forwards to an optimizer, as Accelerate's does, stands for that optimizer.
        include_model: If False, leave the model's tensors where they are. Checkpoints still hold them.
        trainable_only: If True, leave frozen parameters out of the buffer and out of checkpoints. One that later
            trains or is written to is saved from then on, and `resume` checks the others against their digests.
            Persistent buffers are always saved.

    Returns:
        The buffer, to pass to `AsyncCheckpointer`.
    """
    return FlatBuffer(model, *optimizers, include_model=include_model, trainable_only=trainable_only)


class FlatBuffer:
    """Training state in one allocation per device, with every tensor at a 256-byte boundary. `fuse_` makes one.

    Args:
        model: The model, or a list of its parts.
        *optimizers: Its optimizers.
        include_model: If False, leave the model's tensors where they are.
        trainable_only: If True, leave frozen parameters out of the buffer and out of checkpoints.
    """

    _metadata_by_id: dict[int, TensorMetadata]  # of each state tensor, as of the last refresh

    @gc_paused
    @torch.inference_mode(False)
    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        *optimizers: Optimizer,
        include_model: bool = True,
        trainable_only: bool = False,
    ) -> None:
        self._state = TrainingState(model, optimizers, include_model, trainable_only)
        self._queues: weakref.WeakSet[CopyQueue] = weakref.WeakSet()  # of the mirrors in this process
        self._storage = BufferStorage(self._pack(), self.refresh, self._queues)
        self._record_metadata()
        # No hook refers to the buffer: the cycle would keep all training state alive until a garbage collection.
        hooks = ExitStack()
        wait = functools.partial(_wait_for, self._queues)
        steps = self._steps = Counter[str]()
        for optimizer in self._state.optimizers:
            hooks.enter_context(optimizer.register_step_post_hook(lambda *_: steps.update(taken=1)))
            hooks.enter_context(optimizer.register_step_pre_hook(wait))
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(wait))
            register_in_place_load(optimizer, hooks)
            if isinstance(optimizer, Optimizer8bit):  # which may also step during the backward pass
                hooks.enter_context(optimizer._register_write_hook(wait))
        weakref.finalize(self, hooks.close)

    @property
    def nbytes(self) -> int:
        """The total size of all allocations, in bytes."""
        return sum(extent.stop - extent.start for extent in self._storage.extents)

    def refresh(self) -> None:
        """Copy reallocated tensors back into the buffer, and add new ones.

        If they do not fit their old slots, the buffer is rebuilt, and earlier handles stop working.
        `table`, `views`, `handle` and every save call this.
        """
        self._refresh(lambda: None)

    def table(self) -> dict[str, Any]:
        """Describe where each plain tensor lies in the buffer.

        Returns:
            A JSON-serializable dict of `version`, `nbytes` and `entries`. Each entry has a tensor's `name`, `device`,
            `offset` in bytes, `shape`, `stride` in elements, and `dtype`.
        """
        self.refresh()
        entries = [
            {
                "name": name,
                "device": str(device),
                "offset": offset,
                "shape": list(shape),
                "stride": list(stride),
                "dtype": dtype_name(dtype),
            }
            for name, device, (offset, shape, stride, dtype) in self._storage.entries
        ]
        return {"version": TABLE_VERSION, "nbytes": self.nbytes, "entries": entries}

    def views(self) -> dict[str, FlatView]:
        """View the tensors that `table` lists.

        Returns:
            A `FlatView` of the buffer's live memory for each entry, by name.
        """
        self.refresh()
        views = {}
        for name, device, (offset, shape, stride, dtype) in self._storage.entries:
            allocation = self._storage.allocations[device]
            views[name] = self._as_view(carve(allocation.bytes, offset - allocation.extent.start, shape, stride, dtype))
        return views

    def handle(self) -> BufferHandle:
        """Make a handle for `HostMirror` to attach to.

        Returns:
            A handle that is valid until the buffer is rebuilt or dropped. It holds no tensor data, and can be pickled
            and sent to another process on this machine.
        """
        self.refresh()
        if self._state.pinned:
            raise ValueError(
                f"{min(map(fqn, self._state.pinned))} is in pinned memory, as under FSDP2's CPUOffloadPolicy. That "
                "stays outside the buffer, so a mirror would lack it. Save with AsyncCheckpointer, or pass "
                "include_model=False to fuse_ and copy the model's tensors yourself."
            )
        for allocation in self._storage.allocations.values():
            allocation.share()
        return self._storage.handle()

    def wait_for_copies(self) -> None:
        """Block until this process's copies from the buffer are complete. The optimizers do so before they write."""
        _wait_for(self._queues)

    @torch.inference_mode(False)  # a save from an evaluation loop must not turn training state into inference tensors
    def _refresh(self, before_rebuild: Callable[[], None]) -> None:
        if self._is_current():
            return
        self.wait_for_copies()
        packing = self._pack()
        if not self._storage.try_restore(packing):
            before_rebuild()
            self._storage.retire()
            self._storage = BufferStorage(packing, self.refresh, self._queues)
        self._record_metadata()

    def _is_current(self) -> bool:
        """Whether every tensor is still in its slot. Only its address tells, so each save makes this one pass."""
        tensors = self._state.tensors()
        locate = self._storage.locate
        known = self._storage.metadata
        self._metadata_by_id = {id(tensor): known[key] for key, tensor, _ in tensors if key in known}
        unchanged = (metadata_of(tensor, locate) == known.get(key) for key, tensor, _ in tensors)
        return len(tensors) == len(known) and all(unchanged)

    def _pack(self) -> Packing:
        check_fusable(self._state.tensors())
        rewrap_state(self._state.optimizers, lambda plain: plain)
        return pack(self._state.tensors(), self._state.aliases())

    def _record_metadata(self) -> None:
        """Wrap dense optimizer state in `FlatView`s, and record where every tensor now lies."""
        rewrap_state(self._state.optimizers, self._as_view)
        tensors = self._state.tensors()
        self._metadata_by_id = {id(tensor): metadata_of(tensor, self._storage.locate) for _, tensor, _ in tensors}
        self._storage.metadata = {key: self._metadata_by_id[id(tensor)] for key, tensor, _ in tensors}

    def _as_view(self, plain: Tensor) -> FlatView:
        return FlatView._within(self._storage.allocations[plain.device].bytes, plain)

    def __reduce__(self) -> Any:
        raise TypeError("A FlatBuffer belongs to its process and cannot be pickled or copied. Send buffer.handle().")

    def __repr__(self) -> str:
        devices = ", ".join(str(extent.device) for extent in self._storage.extents)
        return f"FlatBuffer({len(self._storage.entries)} tensors, {self.nbytes:,} bytes, on {devices or 'no device'})"


def _wait_for(queues: weakref.WeakSet[CopyQueue], *_hook_arguments: Any) -> None:
    for queue in list(queues):
        queue.wait()
