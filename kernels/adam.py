"""The arguments of the fused Adam step, and the constants that make every backend round alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from .blocks import matrix_shape, row_slabs

# Rounding noise is seed × SEED_STRIDE + element index × INDEX_STRIDE + step × STEP_STRIDE, modulo 2³². Its top
# THRESHOLD_BITS round the moments and its low 16 bits a bf16 parameter. Each half of each stride is an irrational
# number as a fraction, so the noise covers its range evenly, and errors cancel sooner than with random numbers.
SEED_STRIDE = 0x3C6E_A54F
INDEX_STRIDE = 0xC140_91E1
STEP_STRIDE = 0x9E37_6A09
THRESHOLD_BITS = 14  # few enough that 254 plus a threshold is still below 255 in fp32


class AdamOptions(NamedTuple):
    lr: Tensor  # one element, on the CPU or on the parameters' device
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled_weight_decay: bool
    maximize: bool
    stochastic_round: bool  # of bf16 parameters
    block_size: int


class AdamTensors(NamedTuple):
    """One parameter, or one shard of it, with its state."""

    param: Tensor
    grad: Tensor
    step: Tensor  # an fp32 scalar that already counts this step
    moments: Sequence[Tensor]  # first, second and, with amsgrad, the largest second: uint8 codes or fp32, contiguous
    scales: Sequence[Tensor]  # one for each moment, or none if those are fp32
    seed: int
    first_index: int  # of this shard's first element in the whole parameter
    index_stride: int  # the length of a row of the whole parameter

    def slabs(self) -> list["AdamTensors"]:
        """Views of a few rows at a time, which step exactly as the whole does."""
        if self.param.ndim < 2:
            return [self]
        return [
            self._replace(
                param=self.param[rows],
                grad=self.grad[rows],
                moments=[moment[rows] for moment in self.moments],
                scales=[scale[rows] for scale in self.scales],
                first_index=self.first_index + rows.start * self.index_stride,
            )
            for rows in row_slabs(*matrix_shape(self.param.shape))
        ]


def step_contiguously(
    step: Callable[[Sequence[AdamTensors], AdamOptions], None], batch: Sequence[AdamTensors], options: AdamOptions
) -> None:
    """Run a kernel that needs contiguous memory. Other layouts pass through copies of one slab at a time."""
    contiguous = []
    for tensors in batch:
        if tensors.param.is_contiguous() and tensors.grad.is_contiguous():
            contiguous.append(tensors)
            continue
        for slab in tensors.slabs():
            param = slab.param.contiguous()
            step([slab._replace(param=param, grad=slab.grad.contiguous())], options)
            slab.param.copy_(param)
    if contiguous:
        step(contiguous, options)
