"""All training state in one run of bytes."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ...tensors.flat_view import FlatView, carve
from . import optimizer_state, packing, training_state
from .layout import Handle, Layout
from .metadata import Outline, outline
from .training_state import TrainingState

TABLE_VERSION = 1


def fuse_(model: nn.Module, *optimizers: Optimizer, include_model: bool = True) -> "FlatBuffer":
    """Move the optimizers' state, and the model's parameters and persistent buffers, into one `FlatBuffer`.

    Training goes on as before, to the bit. Call it after sharding the model and moving it to its device.

    Args:
        include_model: False leaves the model's tensors where they are. Checkpoints still hold them.
    """
    return FlatBuffer(model, *optimizers, include_model=include_model)


class FlatBuffer:
    """One allocation for each device, with every tensor at a 256-byte boundary. `fuse_` makes one."""

    _outlines_by_id: dict[int, Outline]  # of the holdings, as of the last refresh

    @torch.inference_mode(False)
    def __init__(self, model: nn.Module, *optimizers: Optimizer, include_model: bool = True) -> None:
        self._state = TrainingState(model, optimizers, include_model)
        self._layout = Layout(self._plan(), self.refresh)
        self._settle()
        hooks = []
        wait = _weakly(self.wait_for_copies)
        for optimizer in optimizers:
            hooks += [optimizer.register_step_pre_hook(wait), optimizer.register_load_state_dict_pre_hook(wait)]
            hooks += optimizer_state.load_in_place(optimizer)
        weakref.finalize(self, _remove, hooks)

    @property
    def nbytes(self) -> int:
        return sum(extent.stop - extent.start for extent in self._layout.extents)

    def refresh(self) -> None:
        """Take back the tensors that have left the buffer, and take in new ones.

        If they do not fit their old places, the buffer is rebuilt, and earlier handles stop working.
        `table`, `views`, `handle` and every save call this.
        """
        self._refresh(lambda: None)

    def table(self) -> dict[str, Any]:
        """Each plain tensor's name, device, offset, shape, stride and dtype, in types that JSON can hold."""
        self.refresh()
        entries = [
            {
                "name": name,
                "device": str(device),
                "offset": offset,
                "shape": list(shape),
                "stride": list(stride),
                "dtype": str(dtype).removeprefix("torch."),
            }
            for name, device, offset, shape, stride, dtype in self._layout.entries
        ]
        return {"version": TABLE_VERSION, "nbytes": self.nbytes, "entries": entries}

    def views(self) -> dict[str, FlatView]:
        """The table's entries as live tensors, by name."""
        self.refresh()
        views = {}
        for name, device, offset, *form in self._layout.entries:
            allocation = self._layout.allocations[device]
            views[name] = self._as_view(carve(allocation.bytes, offset - allocation.extent.start, *form))  # type: ignore[arg-type]
        return views

    def handle(self) -> Handle:
        """What `HostMirror` attaches through. Pickle it to send it to another process on this machine."""
        self.refresh()
        return self._layout.handle()

    def wait_for_copies(self) -> None:
        """Finish the copies that this process has asked for. The optimizers call this before they write."""
        for queue in list(self._layout.queues):
            queue.wait()

    @torch.inference_mode(False)  # a save from an evaluation loop must not turn training state into inference tensors
    def _refresh(self, before_rebuild: Callable[[], None]) -> None:
        if self._is_current():
            return
        self.wait_for_copies()
        plan = self._plan()
        if not self._layout.take_back(plan):
            before_rebuild()
            self._layout.retire()
            self._layout = Layout(plan, self.refresh)
        self._settle()

    def _is_current(self) -> bool:
        """The one pass that a save makes over the tensors: nothing but its address tells that a tensor has moved."""
        holdings, locate, known = self._state.holdings(), self._layout.locate, self._layout.outlines
        self._outlines_by_id = {id(tensor): known[key] for key, tensor, _ in holdings if key in known}
        return len(holdings) == len(known) and all(
            outline(tensor, locate) == known.get(key) for key, tensor, _ in holdings
        )

    def _plan(self) -> packing.Plan:
        training_state.check(self._state.holdings())
        self._rewrap_state(lambda plain: plain)
        return packing.plan(self._state.holdings(), self._state.padded_shards())

    def _settle(self) -> None:
        self._rewrap_state(self._as_view)
        holdings = self._state.holdings()
        self._outlines_by_id = {id(tensor): outline(tensor, self._layout.locate) for _, tensor, _ in holdings}
        self._layout.outlines = {key: self._outlines_by_id[id(tensor)] for key, tensor, _ in holdings}

    def _rewrap_state(self, wrap_dense: Callable[[Tensor], Tensor]) -> None:
        for optimizer in self._state.optimizers:
            optimizer_state.rewrap(optimizer, wrap_dense)

    def _as_view(self, plain: Tensor) -> FlatView:
        return FlatView._within(self._layout.allocations[plain.device].bytes, plain)

    def __reduce__(self) -> Any:
        raise TypeError("A FlatBuffer belongs to its process and cannot be pickled or copied. Send buffer.handle().")

    def __repr__(self) -> str:
        devices = ", ".join(str(extent.device) for extent in self._layout.extents)
        return f"FlatBuffer({len(self._layout.entries)} tensors, {self.nbytes:,} bytes, on {devices or 'no device'})"


def _weakly(method: Callable[[], None]) -> Callable[..., None]:
    """A hook that does not keep its buffer alive: the cycle would hold all training state until a collection."""
    reference = weakref.WeakMethod(method)

    def hook(*_: Any) -> None:
        if bound := reference():
            bound()

    return hook


def _remove(hooks: Sequence[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
