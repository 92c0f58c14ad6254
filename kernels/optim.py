"""What every fused optimizer step shares: its operands, and the constants that make all backends round alike."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .blocks import matrix_shape, row_chunks

# Rounding noise is seed × SEED_STRIDE + element index × INDEX_STRIDE + step × STEP_STRIDE, modulo 2³². As a signed
# fraction it dithers the state, and its low 16 bits round the parameter. Each half of each stride is an irrational
# number as a fraction, so the noise covers its range evenly, and errors cancel sooner than with random numbers.
SEED_STRIDE = 0x3C6E_A54F
INDEX_STRIDE = 0xC140_91E1
STEP_STRIDE = 0x9E37_6A09
DITHER_PER_NOISE = 2.0**-32 * (1 - 2.0**-12)  # short of ±½, so that a block's largest value keeps the top code

# A master weight is its 16-bit parameter plus a correction, in units of 2⁻¹⁶ ULP. Each dtype has its ULP at 1.0,
# and the power of two below which the ULP stays constant.
ULP = {torch.bfloat16: (2.0**-7, 2.0**-100), torch.float16: (2.0**-10, 2.0**-14)}
EXPONENT_BITS = 0x7F80_0000


class StepOperands(NamedTuple):
    """One parameter, or one shard of it, with its gradient and optimizer state."""

    param: Tensor
    grad: Tensor
    step: Tensor  # an fp32 scalar that already counts this step
    moments: Sequence[Tensor]  # up to three state tensors, in the optimizer's order: uint8 codes or fp32, contiguous
    scales: Sequence[Tensor]  # one for each moment, or none if those are fp32
    corrections: Sequence[Tensor]  # of a master weight, int8 and contiguous: none, the high byte, or both bytes
    seed: int  # of the rounding noise
    first_index: int  # the index of this shard's first element in the full parameter
    index_stride: int  # the row length of the full parameter

    def chunks(self) -> list["StepOperands"]:
        """Split into views of a few rows each. Stepping them is bitwise identical to stepping the whole."""
        if self.param.ndim < 2:
            return [self]
        return [
            self._replace(
                param=self.param[rows],
                grad=self.grad[rows],
                moments=[moment[rows] for moment in self.moments],
                scales=[scale[rows] for scale in self.scales],
                corrections=[correction[rows] for correction in self.corrections],
                first_index=self.first_index + rows.start * self.index_stride,
            )
            for rows in row_chunks(*matrix_shape(self.param.shape))
        ]

    def kernel_shape(self) -> tuple[int, int]:
        """The rows and columns that a kernel iterates over. Without scales or gaps in the index, one row is enough."""
        rows, columns = matrix_shape(self.param.shape)
        return (1, rows * columns) if not self.scales and self.index_stride == columns else (rows, columns)

    def state_addresses(self) -> list[int]:
        """The addresses of three moments, three scales and two corrections, with 0 for each that is absent."""
        slots = (self.moments, 3), (self.scales, 3), (self.corrections, 2)
        return [state[i].data_ptr() if i < len(state) else 0 for state, count in slots for i in range(count)]


# A planned step on contiguous tensors. It takes the gradients' addresses and has captured all others. It keeps no
# tensor alive, so it may be repeated only while no tensor has moved and no gradient is less aligned.
Launch = Callable[[np.ndarray, Any], None]
Planner = Callable[[Sequence[StepOperands], Any], Launch]
Variant = TypeVar("Variant", bound=Hashable)


def group_by_variant(batch: Sequence[StepOperands], key: Callable[[StepOperands], Variant]) -> dict[Variant, list[int]]:
    """The indices of the non-empty parameters that each compiled variant of a kernel steps."""
    groups = defaultdict(list)
    for index, tensors in enumerate(batch):
        if tensors.param.numel():
            groups[key(tensors)].append(index)
    return groups


def step_contiguously(plan: Planner, batch: Sequence[StepOperands], options: Any) -> None:
    """Run a kernel that needs contiguous memory. Other tensors are copied, one chunk at a time."""

    def step(batch: Sequence[StepOperands]) -> None:
        plan(batch, options)(np.array([tensors.grad.data_ptr() for tensors in batch]), options)

    contiguous = []
    for tensors in batch:
        if tensors.param.is_contiguous() and tensors.grad.is_contiguous():
            contiguous.append(tensors)
            continue
        for chunk in tensors.chunks():
            param = chunk.param.contiguous()
            step([chunk._replace(param=param, grad=chunk.grad.contiguous())])
            chunk.param.copy_(param)
    if contiguous:
        step(contiguous)
