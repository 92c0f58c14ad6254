"""What every fused optimizer step shares: its operands, and the constants that make all backends round alike."""

import ctypes
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .blocks import chunk_elements, chunk_slices, matrix_shape
from .commands import Command, NativeCall

# Rounding noise is seed × SEED_STRIDE + element index × INDEX_STRIDE + step × STEP_STRIDE, modulo 2³². As a signed
# fraction it dithers the state, and its low 16 bits round the parameter. Each half of each stride is an irrational
# number as a fraction, so the noise covers its range evenly, and errors cancel sooner than with random numbers.
SEED_STRIDE = 0x3C6E_A54F
INDEX_STRIDE = 0xC140_91E1
STEP_STRIDE = 0x9E37_6A09
DITHER_PER_NOISE = 2.0**-32 * (1 - 2.0**-12)  # short of ±½, so that a block's largest value keeps the top code

# A master weight is its 16-bit parameter plus a correction, in units of 2⁻¹⁶ ULP. Each dtype has its ULP at 1.0,
# and the power of two below which the ULP stays constant.
FP16_TINY = 2.0**-14
ULP = {torch.bfloat16: (2.0**-7, 2.0**-100), torch.float16: (2.0**-10, FP16_TINY)}
EXPONENT_BITS = 0x7F80_0000


class StepOperands(NamedTuple):
    """One parameter, or one shard of it, with its gradient and optimizer state."""

    param: Tensor
    grad: Tensor
    step: Tensor | None  # an fp32 scalar that already counts this step. Without one, the count is 0.
    moments: Sequence[Tensor]  # up to three state tensors, in the optimizer's order: uint8 codes or fp32, contiguous
    scales: Sequence[Tensor]  # one for each moment, or none if those are fp32
    corrections: Sequence[Tensor]  # of a master weight, int8 and contiguous: none, the high byte, or both bytes
    seed: int  # of the rounding noise
    first_index: int  # the index of this shard's first element in the full parameter
    index_stride: int  # the row length of the full parameter

    def written(self) -> list[Tensor]:
        step = [] if self.step is None else [self.step]
        return [self.param, *step, *self.moments, *self.scales, *self.corrections]

    def is_contiguous(self) -> bool:
        return self.param.is_contiguous() and self.grad.is_contiguous()

    def chunks(self, block_size: int) -> list["StepOperands"]:
        """Split into views of a few rows or of part of a vector, which step to the same bits as the whole."""
        if not self.param.ndim:
            return [self]
        chunks, is_vector = [], self.param.ndim == 1
        for part in chunk_slices(self.param.shape, self.param.device):
            blocks = (..., slice(part.start // block_size, -(-part.stop // block_size))) if is_vector else part
            chunk = self._replace(
                param=self.param[part],
                grad=self.grad[part],
                moments=[moment[part] for moment in self.moments],
                scales=[scale[blocks] for scale in self.scales],
                corrections=[correction[part] for correction in self.corrections],
                first_index=self.first_index + part.start * (1 if is_vector else self.index_stride),
            )
            is_long_row = not is_vector and chunk.param.numel() > chunk_elements(self.param.device)  # as an expert is
            chunks += chunk._flattened().chunks(block_size) if is_long_row and chunk.is_contiguous() else [chunk]
        return chunks

    def _flattened(self) -> "StepOperands":
        return self._replace(
            param=self.param.view(-1),
            grad=self.grad.view(-1),
            moments=[moment.view(-1) for moment in self.moments],
            corrections=[correction.view(-1) for correction in self.corrections],
        )

    def kernel_shape(self) -> tuple[int, int]:
        """The rows and columns that a kernel iterates over. Without scales or gaps in the index, one row is enough."""
        rows, columns = matrix_shape(self.param.shape)
        return (1, rows * columns) if not self.scales and self.index_stride == columns else (rows, columns)

    def state_addresses(self) -> list[int]:
        """The addresses of three moments, three scales and two corrections, with 0 for each that is absent."""
        slots = (self.moments, 3), (self.scales, 3), (self.corrections, 2)
        return [state[i].data_ptr() if i < len(state) else 0 for state, count in slots for i in range(count)]


# A planned step on contiguous tensors. It takes the parameters' and the gradients' addresses, has captured all others,
# and returns the commands to run. It keeps no tensor alive, so it may be repeated only while no state has moved and no
# parameter or gradient is less aligned.
Launch = Callable[[np.ndarray, np.ndarray, Any], list[Command]]
Planner = Callable[[Sequence[StepOperands], Any], Launch]
Variant = TypeVar("Variant", bound=Hashable)


class HostCounts:
    """Step counts in host memory, which NumPy reads or advances at once. It keeps none of them alive."""

    def __init__(self, steps: Sequence[Tensor]) -> None:
        addresses = addresses_of(steps)
        first = int(addresses.min())
        self._offsets = addresses - first
        span = int(self._offsets.max()) + 1
        # An fp32 number at every byte from the first count to the last. Only those at the offsets are ever touched.
        memory = (ctypes.c_char * (span + 3)).from_address(first)
        self._floats: np.ndarray = np.ndarray(span, np.float32, memory, strides=(1,))  # type: ignore[arg-type]

    def read(self) -> np.ndarray:
        return self._floats[self._offsets]

    def increment(self) -> Command:
        return NativeCall(operator.setitem, self._floats, self._offsets, self.read() + 1)


def addresses_of(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))


def group_by_variant(batch: Sequence[StepOperands], key: Callable[[StepOperands], Variant]) -> dict[Variant, list[int]]:
    """The indices of the non-empty parameters that each compiled variant of a kernel steps."""
    groups = defaultdict(list)
    for index, tensors in enumerate(batch):
        if tensors.param.numel():
            groups[key(tensors)].append(index)
    return groups


def contiguous_commands(plan: Planner, batch: Sequence[StepOperands], options: Any) -> list[Command]:
    """Return the commands of a kernel that needs contiguous memory. Other tensors pass through a buffer, in chunks."""

    def step(batch: Sequence[StepOperands]) -> list[Command]:
        params, grads = addresses_of([each.param for each in batch]), addresses_of([each.grad for each in batch])
        # The last command does nothing but keep the operands alive until the others have run.
        return [*plan(batch, options)(params, grads, options), NativeCall(len, batch)]

    contiguous = [each for each in batch if each.is_contiguous()]
    chunks = [chunk for each in batch if not each.is_contiguous() for chunk in each.chunks(options.block_size)]
    commands = step(contiguous) if contiguous else []
    size = max((chunk.param.numel() for chunk in chunks), default=0)
    buffers = [torch.empty(size, dtype=torch.float32, device=batch[0].param.device) for _ in range(2)]
    for chunk in chunks:
        param, grad = (
            buffer.view(like.dtype)[: like.numel()].view(like.shape)
            for buffer, like in zip(buffers, chunk[:2], strict=True)
        )
        commands += NativeCall(param.copy_, chunk.param), NativeCall(grad.copy_, chunk.grad)
        commands += *step([chunk._replace(param=param, grad=grad)]), NativeCall(chunk.param.copy_, param)
    return commands
