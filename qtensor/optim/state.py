"""The state that an optimizer keeps for a parameter, and how the kernel sees it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed.dtensor import local, shard_like, shard_offset, wrap_like
from ..kernels.blocks import MOMENT_QMAPS, matrix_shape
from ..kernels.optim import StepOperands
from ..tensors.base import as_dense
from ..tensors.blockwise.format import BlockFormat
from ..tensors.blockwise.state import OptimState8bit
from ..tensors.geometry import contiguous_strides

CORRECTIONS = ("master_high", "master_low")  # the bytes that a master weight adds to its 16-bit parameter

_MIN_ELEMENTS = 4096
_MIN_COLUMNS = 4  # a row of this many takes half of fp32's bytes
_MIN_VECTOR_ELEMENTS = 1 << 20  # longer than any bias or norm: a wrapper's flattened parameters

State = dict[str, Any]


class Slot(NamedTuple):
    """A moment that an optimizer keeps for each parameter, in the parameter's shape."""

    key: str  # in the state dict
    signed: bool
    enabled_by: str | None = None  # the group option that turns it on, if it is optional
    starts_as: str | None = None  # the slot that it is copied from when it is turned on later. By default, zeros.


class StateSpec(NamedTuple):
    """The keys, dtypes and formats of the state of one group's parameters."""

    slots: tuple[Slot, ...]  # the enabled ones
    state_bits: int
    block_size: int
    master_weight_bits: int | None
    counts_on_device: bool
    needs_step: bool  # if not, only 16-bit parameters get a count, which advances their rounding noise

    def keys(self, param: Tensor) -> dict[str, Slot | None]:
        """Each key of `param`'s state, with its slot if it is a moment."""
        step: dict[str, Slot | None] = {"step": None} if self._counts_steps(param) else {}
        return step | {slot.key: slot for slot in self.slots} | dict.fromkeys(self.corrections(param))

    def zeros(self, key: str, slot: Slot | None, param: Tensor) -> Tensor:
        shard = local(param)
        if key == "step":
            return torch.zeros((), dtype=torch.float32, device=shard.device if self.counts_on_device else "cpu")
        if slot and self._quantizes(param):
            options: Any = {"signed": slot.signed, "qmap": MOMENT_QMAPS[slot.signed], "block_size": self.block_size}
            return wrap_like(OptimState8bit.zeros(shard.shape, device=shard.device, **options), param)
        dtype = torch.float32 if slot else torch.int8
        return wrap_like(torch.zeros(shard.shape, dtype=dtype, device=shard.device), param)

    def matches(self, key: str, slot: Slot | None, value: Any, param: Tensor) -> bool:
        """Whether `value` is stored as `zeros` would store it."""
        if not isinstance(value, Tensor):
            return False
        stored, shard = local(value), local(param)
        if key == "step":
            device = shard.device if self.counts_on_device else torch.device("cpu")
            return stored is value and (value.shape, value.dtype, value.device) == ((), torch.float32, device)
        if getattr(value, "placements", None) != getattr(param, "placements", None):
            return False
        if (stored.shape, stored.device) != (shard.shape, shard.device) or not stored.is_contiguous():
            return False
        if slot and self._quantizes(param):
            format = BlockFormat(MOMENT_QMAPS[slot.signed], slot.signed, self.block_size, self.block_size)
            return isinstance(stored, OptimState8bit) and stored._format == format and stored._view is None
        return not isinstance(stored, OptimState8bit) and stored.dtype == (torch.float32 if slot else torch.int8)

    def conform(self, state: State, param: Tensor) -> None:
        """Add missing entries, and convert those that other code assigned or that `model.to` left behind."""
        new = {}
        for key, slot in self.keys(param).items():
            if not self.matches(key, slot, state.get(key), param):
                if key != "step" and key in state and state[key].shape != param.shape:
                    raise ValueError(
                        f"The {key} of shape {list(state[key].shape)} no longer fits its parameter of shape "
                        f"{list(param.shape)}. Delete the parameter's entry in optimizer.state to reset it."
                    )
                new[key] = self.zeros(key, slot, param)
                if key in state or (slot and slot.starts_as in state):
                    store(new[key], lookup(state, key, slot))
        state.update(new)  # at once, so that an interrupt leaves no half-made state to be saved

    def operands(self, param: Tensor, grad: Tensor, state: State, seed: int) -> StepOperands:
        """The plain local tensors of a conforming state."""
        moments: list[Any] = [local(state[slot.key]) for slot in self.slots]
        return StepOperands(
            param=local(param),
            grad=grad,
            step=as_dense(state["step"]) if self._counts_steps(param) else None,
            moments=[moment.codes if isinstance(moment, OptimState8bit) else as_dense(moment) for moment in moments],
            scales=[moment.scale for moment in moments if isinstance(moment, OptimState8bit)],
            corrections=[as_dense(local(state[key])) for key in self.corrections(param)],
            seed=seed,
            first_index=sum(map(math.prod, zip(shard_offset(param), contiguous_strides(param.shape), strict=True))),
            index_stride=matrix_shape(param.shape)[1],
        )

    def _quantizes(self, param: Tensor) -> bool:
        """Decide from the global shape, so that all ranks and all world sizes agree."""
        rows, columns = matrix_shape(param.shape)
        least = _MIN_ELEMENTS if param.ndim > 1 else _MIN_VECTOR_ELEMENTS
        return self.state_bits == 8 and rows * columns >= least and columns >= _MIN_COLUMNS

    def _counts_steps(self, param: Tensor) -> bool:
        return self.needs_step or param.dtype != torch.float32

    def corrections(self, param: Tensor) -> tuple[str, ...]:
        """The keys of `param`'s master weight."""
        if self.master_weight_bits is None or param.dtype == torch.float32:
            return ()
        return CORRECTIONS[: self.master_weight_bits // 8 - 2]


def lookup(state: State, key: str, slot: Slot | None) -> Any:
    """The entry `key` of `state`, or else what its slot starts as, or else 0."""
    return state[slot.starts_as] if key not in state and slot and slot.starts_as else state.get(key, 0)


def store(destination: Tensor, value: Any) -> None:
    """Copy a number, or a tensor of the same global shape under any placements, into an entry of the state."""
    if not isinstance(value, Tensor):
        destination.fill_(value)
    elif value is not destination:
        local(destination).copy_(shard_like(value if destination.ndim else value.reshape(()), destination))
