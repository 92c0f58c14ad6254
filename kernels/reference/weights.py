"""Dequantizing int8 weights."""

import torch
from torch import Tensor

from ..blocks import row_chunks
from ..hadamard import rotate


def dequantize_weight(codes: Tensor, scale: Tensor, smoothing: Tensor, rotation: int, dtype: torch.dtype) -> Tensor:
    """Compute `rotate(codes × scale) × smoothing` in fp32, for a stack of `[N, K]` matrices, and cast it to `dtype`."""
    values = codes.new_empty(codes.shape, dtype=dtype)
    for matrix in range(len(codes)):
        for rows in row_chunks(*codes.shape[1:]):
            values[matrix, rows] = rotate(codes[matrix, rows] * scale[matrix, rows, None], rotation) * smoothing[matrix]
    return values
