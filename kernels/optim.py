"""What every fused optimizer step shares: its operands, and the constants that make all backends round alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .blocks import matrix_shape, row_chunks

# Rounding noise is seed × SEED_STRIDE + element index × INDEX_STRIDE + step × STEP_STRIDE, modulo 2³². As a signed
# fraction it dithers the moments, and its low 16 bits round the parameter. Each half of each stride is an irrational
# number as a fraction, so the noise covers its range evenly, and errors cancel sooner than with random numbers.
SEED_STRIDE = 0x3C6E_A54F
INDEX_STRIDE = 0xC140_91E1
STEP_STRIDE = 0x9E37_6A09
DITHER_PER_NOISE = 2.0**-32 * (1 - 2.0**-12)  # short of ±½, so that a block's largest value keeps the top code

# A master weight is its 16-bit parameter plus a correction, in 65,536ths of the parameter's last place. These are
# that place as a share of the parameter's power of two, and the power of two below which it shrinks no further.
LAST_PLACE = {torch.bfloat16: (2.0**-7, 2.0**-100), torch.float16: (2.0**-10, 2.0**-14)}
EXPONENT_BITS = 0x7F80_0000


class StepOperands(NamedTuple):
    """One parameter, or one shard of it, with its state."""

    param: Tensor
    grad: Tensor
    step: Tensor  # an fp32 scalar that already counts this step
    moments: Sequence[Tensor]  # first, second and, with amsgrad, the largest second: uint8 codes or fp32, contiguous
    scales: Sequence[Tensor]  # one for each moment, or none if those are fp32
    corrections: Sequence[Tensor]  # int8, contiguous: none, the high byte, or the high and the low byte
    seed: int
    first_index: int  # of this shard's first element in the whole parameter
    index_stride: int  # the length of a row of the whole parameter

    def slabs(self) -> list["StepOperands"]:
        """Views of a few rows at a time, which step exactly as the whole does."""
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


# A step on contiguous tensors, which takes the gradients' addresses and knows all the others. It keeps no tensor
# alive, so it may be called again only while each is where it was, and each gradient is as well aligned.
Launch = Callable[[np.ndarray, Any], None]
Planner = Callable[[Sequence[StepOperands], Any], Launch]


def step_contiguously(plan: Planner, batch: Sequence[StepOperands], options: Any) -> None:
    """Run a kernel that needs contiguous memory. Other layouts pass through copies of one slab at a time."""

    def step(batch: Sequence[StepOperands]) -> None:
        plan(batch, options)(np.array([tensors.grad.data_ptr() for tensors in batch]), options)

    contiguous = []
    for tensors in batch:
        if tensors.param.is_contiguous() and tensors.grad.is_contiguous():
            contiguous.append(tensors)
            continue
        for slab in tensors.slabs():
            param = slab.param.contiguous()
            step([slab._replace(param=param, grad=slab.grad.contiguous())])
            slab.param.copy_(param)
    if contiguous:
        step(contiguous)
