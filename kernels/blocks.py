"""The block format of 8-bit state, which every backend shares: value = table[code] × the block's scale.

The tables are part of the stored format. Add new ones; never change one.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

QMAPS = ("power", "two_slope", "dynamic")
# The table of a signed moment and of an unsigned one. Fused steps know only these.
MOMENT_QMAPS = {True: "power", False: "two_slope"}
MAX_BLOCK_SIZE = 2048

# A lower bound on scales keeps their reciprocals finite, and decaying moments out of the slow denormal range.
MIN_SCALE = 2.0**-100

# The power tables: sign(c) · (c / 127)² for c = code − 128, and (code / 255)⁸.
SIGNED_ZERO = 128
SIGNED_LEVELS = 127
UNSIGNED_LEVELS = 255

# The two-slope table is unsigned. Below 1.0 it has 16 codes an octave for 10 octaves, then 2 an octave for 47 more, and
# then zero. The fp32 bits of a value's square root are the lesser of two lines in its code: (code << SHIFT) + BITS.
# Lines through the value's own bits would save a product, but would make small values decay a fifth too fast.
FINE_SHIFT, COARSE_SHIFT = 18, 21
FINE_BITS = (127 << 23) - (UNSIGNED_LEVELS << FINE_SHIFT)
COARSE_BITS = ((127 - 5) << 23) - ((UNSIGNED_LEVELS - 160) << COARSE_SHIFT)

# To encode, multiply the root by JUST_OVER_ONE / √scale, which gives a block's largest value the top code for certain.
# Bend its bits onto the fine line, as max(bits, (bits >> 3) + BEND_BITS). Add noise, shift, and subtract CODE_BIAS.
JUST_OVER_ONE = 1 + 2.0**-23
BEND_BITS = 7 * (127 - 5) << 20
CODE_BIAS = FINE_BITS >> FINE_SHIFT

# Code that needs float temporaries works on about this many elements at a time.
CHUNK_ELEMENTS = 1 << 20
DEVICE_CHUNK_ELEMENTS = 1 << 24  # so that an accelerator takes longer to run an op than the host takes to launch it


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The 2-D shape whose rows are split into blocks. A vector or a scalar is one row."""
    if len(shape) < 2:
        return 1, math.prod(shape)
    return shape[0], math.prod(shape[1:])


def scale_shape(shape: Sequence[int], block_size: int) -> tuple[int, int]:
    """The shape of a tensor's scales: one for each block of each row."""
    rows, columns = matrix_shape(shape)
    return rows, (columns + block_size - 1) // block_size


def chunk_elements(device: torch.device | None) -> int:
    return CHUNK_ELEMENTS if device is None or device.type == "cpu" else DEVICE_CHUNK_ELEMENTS


def row_chunks(rows: int, columns: int, device: torch.device | None = None) -> list[slice]:
    """Slices of whole rows, of about `chunk_elements` each."""
    height = max(1, chunk_elements(device) // max(1, columns))
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def chunk_slices(shape: Sequence[int], device: torch.device | None = None) -> list[Any]:
    """Indices that split a tensor along dim 0 into chunks of about `chunk_elements`, between blocks."""
    return row_chunks(shape[0], math.prod(shape[1:]), device) if shape else [...]


def zero_code(qmap: str, signed: bool) -> int:
    """The code that represents 0.0."""
    if not signed:
        return 0
    return SIGNED_ZERO if qmap == "power" else 127


def code_table(qmap: str, signed: bool, device: torch.device) -> torch.Tensor:
    """The 256 values that the codes represent, in ascending order."""
    if qmap == "two_slope":
        return torch.tensor(_two_slope_table(), device=device)
    return torch.tensor(_power_table(signed) if qmap == "power" else _dynamic_table(signed), device=device)


@functools.cache
def _two_slope_table() -> np.ndarray:
    codes = np.arange(256, dtype=np.int32)
    bits = np.minimum((codes << FINE_SHIFT) + FINE_BITS, (codes << COARSE_SHIFT) + COARSE_BITS)
    return np.square(np.where(codes == 0, np.int32(0), bits).view(np.float32))


@functools.cache
def _power_table(signed: bool) -> np.ndarray:
    """The power map, computed with the same fp32 operations as in the kernels, so that all decode bitwise alike."""
    codes = np.arange(256, dtype=np.float32)
    if signed:
        root = (codes - SIGNED_ZERO) * np.float32(1 / SIGNED_LEVELS)  # code 0, just below −1, is never written
        return root * np.abs(root)
    return np.square(np.square(np.square(codes * np.float32(1 / UNSIGNED_LEVELS))))


@functools.cache
def _dynamic_table(signed: bool) -> np.ndarray:
    """The dynamic map of arXiv 2110.02861: seven decades, each with twice the bins of the one below."""
    decades = []
    for decade in range(7):
        bins = 2**decade if signed else 2 ** (decade + 1)
        edges = torch.linspace(0.1, 1, bins + 1, dtype=torch.float32, device="cpu")
        decades.append((edges[:-1] + edges[1:]) / 2 * 10 ** (decade - 6))
    positive = torch.cat(decades).numpy()
    negative = -positive[::-1] if signed else positive[:0]
    return np.concatenate([negative, [0], positive, [1]]).astype(np.float32)
