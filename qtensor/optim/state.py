"""What state a parameter gets, and how the kernel sees it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed.dtensor import local, shard_like, shard_offset, wrap_like
from ..kernels.blocks import matrix_shape
from ..kernels.optim import StepOperands
from ..tensors.base import TensorSubclass
from ..tensors.blockwise.state import BlockFormat, OptimState8bit
from ..tensors.geometry import ViewGeometry

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
CORRECTIONS = ("master_high", "master_low")  # the bytes that a master weight adds to its 16-bit parameter

_FEWEST_ELEMENTS = 4096
_NARROWEST_ROW = 4  # a row of this many takes half of fp32's bytes

State = dict[str, Any]


class Layout(NamedTuple):
    """The choices that shape a group's state."""

    state_bits: int
    block_size: int
    master_weight_bits: int | None
    amsgrad: bool
    capturable: bool

    def quantizes(self, param: Tensor) -> bool:
        """Decided from the global shape, so that all ranks and all world sizes agree."""
        rows, columns = matrix_shape(param.shape)
        return (
            self.state_bits == 8 and param.ndim > 1 and rows * columns >= _FEWEST_ELEMENTS and columns >= _NARROWEST_ROW
        )

    @property
    def moments(self) -> tuple[str, ...]:
        return MOMENTS if self.amsgrad else MOMENTS[:2]

    def corrections(self, param: Tensor) -> tuple[str, ...]:
        if self.master_weight_bits is None or param.dtype == torch.float32:
            return ()
        return CORRECTIONS[: self.master_weight_bits // 8 - 2]

    def keys(self, param: Tensor) -> tuple[str, ...]:
        return "step", *self.moments, *self.corrections(param)

    def zeros(self, key: str, param: Tensor) -> Tensor:
        shard = local(param)
        if key == "step":
            return torch.zeros((), dtype=torch.float32, device=shard.device if self.capturable else "cpu")
        if key in MOMENTS and self.quantizes(param):
            options: Any = {"signed": key == "exp_avg", "block_size": self.block_size, "device": shard.device}
            return wrap_like(OptimState8bit.zeros(shard.shape, **options), param)
        dtype = torch.float32 if key in MOMENTS else torch.int8
        return wrap_like(torch.zeros(shard.shape, dtype=dtype, device=shard.device), param)

    def fits(self, key: str, value: Any, param: Tensor) -> bool:
        """Whether `value` is stored as `zeros` would store it."""
        if not isinstance(value, Tensor):
            return False
        stored, shard = local(value), local(param)
        if key == "step":
            device = shard.device if self.capturable else torch.device("cpu")
            return stored is value and (value.shape, value.dtype, value.device) == ((), torch.float32, device)
        if getattr(value, "placements", None) != getattr(param, "placements", None):
            return False
        if (stored.shape, stored.device) != (shard.shape, shard.device) or not stored.is_contiguous():
            return False
        if key in MOMENTS and self.quantizes(param):
            format = BlockFormat("power", key == "exp_avg", self.block_size, self.block_size)
            return isinstance(stored, OptimState8bit) and stored._format == format and stored._view is None
        dtype = torch.float32 if key in MOMENTS else torch.int8
        return not isinstance(stored, OptimState8bit) and stored.dtype == dtype

    def conform(self, state: State, param: Tensor) -> None:
        """Add what is missing, and convert what was put there from outside or left behind by `model.to`."""
        for key in self.keys(param):
            if not self.fits(key, state.get(key), param):
                if key != "step" and key in state and state[key].shape != param.shape:
                    raise ValueError(
                        f"The {key} of shape {list(state[key].shape)} no longer fits its parameter of shape "
                        f"{list(param.shape)}. Delete the parameter's entry in optimizer.state to start it afresh."
                    )
                stored = self.zeros(key, param)
                if key in state:
                    store(stored, state[key])
                elif key == "max_exp_avg_sq":
                    store(stored, state["exp_avg_sq"])
                state[key] = stored


def store(destination: Tensor, value: Any) -> None:
    """Copy a number, or a tensor of the same global shape in any layout, into a piece of state."""
    if not isinstance(value, Tensor):
        destination.fill_(value)
    elif value is not destination:
        local(destination).copy_(shard_like(value if destination.ndim else value.reshape(()), destination))


def kernel_view(param: Tensor, grad: Tensor, state: State, layout: Layout, seed: int) -> StepOperands:
    """The plain local tensors of a conforming state."""
    moments: list[Any] = [local(state[key]) for key in layout.moments]
    quantized = isinstance(moments[0], OptimState8bit)
    strides = ViewGeometry.contiguous(param.shape).stride
    return StepOperands(
        param=local(param),
        grad=grad,
        step=_plain(state["step"]),
        moments=[moment.codes if quantized else _plain(moment) for moment in moments],
        scales=[moment.scale for moment in moments] if quantized else [],
        corrections=[_plain(local(state[key])) for key in layout.corrections(param)],
        seed=seed,
        first_index=sum(map(math.prod, zip(shard_offset(param), strides, strict=True))),
        index_stride=matrix_shape(param.shape)[1],
    )


def _plain(tensor: Tensor) -> Tensor:
    """A dense subclass, such as a FlatView, gives a view of its own memory."""
    return tensor.dense() if isinstance(tensor, TensorSubclass) else tensor
