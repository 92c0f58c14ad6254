"""The block format of 8-bit state, which every backend shares: value = table[code] × the block's scale.

The tables are part of the stored format. Add new ones; never change one.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

QMAPS = ("power", "dynamic")
MAX_BLOCK_SIZE = 2048

# A lower bound on scales keeps their reciprocals finite, and decaying moments out of the slow denormal range.
MIN_SCALE = 2.0**-100

# The power tables: sign(c) · (c / 127)² for c = code − 128, and (code / 255)⁸.
SIGNED_ZERO = 128
SIGNED_LEVELS = 127
UNSIGNED_LEVELS = 255

# Code that needs float temporaries works on about this many elements at a time.
CHUNK_ELEMENTS = 1 << 20


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The 2-D shape whose rows are split into blocks. A vector or a scalar is one row."""
    if len(shape) < 2:
        return 1, math.prod(shape)
    return shape[0], math.prod(shape[1:])


def scale_shape(shape: Sequence[int], block_size: int) -> tuple[int, int]:
    """The shape of a tensor's scales: one for each block of each row."""
    rows, columns = matrix_shape(shape)
    return rows, (columns + block_size - 1) // block_size


def row_chunks(rows: int, columns: int) -> list[slice]:
    """Slices of whole rows, of about `CHUNK_ELEMENTS` elements each."""
    height = max(1, CHUNK_ELEMENTS // max(1, columns))
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def chunk_slices(shape: Sequence[int]) -> list[Any]:
    """Indices that split a tensor along dim 0 into chunks of about `CHUNK_ELEMENTS` elements, between blocks."""
    return row_chunks(shape[0], math.prod(shape[1:])) if shape else [...]


def zero_code(qmap: str, signed: bool) -> int:
    """The code that represents 0.0."""
    if not signed:
        return 0
    return SIGNED_ZERO if qmap == "power" else 127


def code_table(qmap: str, signed: bool, device: torch.device) -> torch.Tensor:
    """The 256 values that the codes represent, in ascending order."""
    values = _power_table(signed) if qmap == "power" else _dynamic_table(signed)
    return torch.tensor(values, device=device)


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
