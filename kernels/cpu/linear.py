"""The int8 product, alone or as a whole linear layer: choosing its kernel, and finding it memory to work in."""

import functools
import threading
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import few_tokens, many_tokens
from .activations import quantize_activations, quantizer_fields
from .memory import FLOAT_KINDS, address_of
from .pieces import REMAINDER_BYTES_PER_CODE
from .product import HEADER_BYTES, padded_depth
from .runtime import Kernel
from .target import AVX512, LANES, VNNI, X86

_SATURATES = X86 and not VNNI
_TILE = (8, 2) if AVX512 else (4, 1)  # tokens, and vectors of channels
_FEWEST_TILED_TOKENS = 4
_THREAD_WORK = 1 << 16  # bytes that are worth another thread
_KEPT_BYTES = 1 << 22
_CPU = torch.device("cpu")


class _Workspace(threading.local):
    """Allocating takes as long as a small layer's arithmetic, so each thread keeps some memory to work in."""

    def __init__(self) -> None:
        self._kept = torch.empty(_KEPT_BYTES, dtype=torch.uint8, device=_CPU)
        self.address = self._kept.data_ptr()


_workspace = _Workspace()


class _Plan(NamedTuple):
    kernel: Kernel
    threads: int
    token_bytes: int
    # The workspace holds the tokens, a strip of weights for each thread, and room for remainders, seldom touched.
    strips: int
    remainders: int
    workspace_bytes: int


def int8_linear(
    x: Tensor,
    smoothing: Tensor,
    rotation: int,
    input_scale: Tensor | None,
    zero_point: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
) -> Tensor:
    channels, depth = codes.shape
    if depth % 4 or not (codes.is_contiguous() and scale.is_contiguous() and smoothing.is_contiguous()):
        x_codes, x_scale = quantize_activations(x.reshape(-1, depth), smoothing, rotation, input_scale, zero_point)
        return int8_matmul(x_codes, x_scale, zero_point, codes, scale, bias, x.dtype).view(*x.shape[:-1], channels)
    x, output = x.contiguous(), torch.empty(*x.shape[:-1], channels, dtype=x.dtype, device=_CPU)
    source = *quantizer_fields(x, depth, smoothing, rotation, input_scale, zero_point), 0
    _launch(source, x.numel() // depth, channels, depth, codes, scale, bias, output)
    return output


def int8_matmul(
    x_codes: Tensor,
    x_scale: Tensor,
    zero_point: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    if padding := -codes.shape[1] % 4:
        x_codes, codes = F.pad(x_codes, (0, padding)), F.pad(codes, (0, padding))
    x_codes, x_scale, codes, scale = x_codes.contiguous(), x_scale.contiguous(), codes.contiguous(), scale.contiguous()
    (tokens, depth), channels = x_codes.shape, codes.shape[0]
    output = scale.new_empty((tokens, channels), dtype=dtype)
    source = x_codes.data_ptr(), 0, depth, 0, 0, 0, address_of(zero_point), x_scale.data_ptr()
    _launch(source, tokens, channels, depth, codes, scale, bias, output)
    return output


def _launch(
    source: tuple[int, ...],
    tokens: int,
    channels: int,
    depth: int,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    output: Tensor,
) -> None:
    """`source` is the job's fields up to `x_scale`."""
    if not tokens * channels:
        return
    kernel, threads, token_bytes, strips, remainders, size = _plan(tokens, channels, depth, torch.get_num_threads())
    borrowed = None if size <= _KEPT_BYTES else codes.new_empty(size)
    workspace = _workspace.address if borrowed is None else borrowed.data_ptr()
    bias = None if bias is None else bias.contiguous()
    kernel(
        threads,
        *source,
        *(tokens, codes.data_ptr(), scale.data_ptr(), channels),
        *((0, 0) if bias is None else (bias.data_ptr(), FLOAT_KINDS[bias.dtype])),
        *(output.data_ptr(), FLOAT_KINDS[output.dtype], workspace, token_bytes),
        *(workspace + strips, workspace + remainders, threads),
    )


@functools.lru_cache(maxsize=1024)
def _plan(tokens: int, channels: int, depth: int, most_threads: int) -> _Plan:
    threads = max(1, min(channels * depth * (1 + tokens // LANES) // _THREAD_WORK, most_threads))
    token_bytes = HEADER_BYTES + padded_depth(depth)
    if tokens < _FEWEST_TILED_TOKENS:
        return _Plan(few_tokens.kernel(VNNI), threads, token_bytes, 0, 0, tokens * token_bytes)
    strips = (tokens + _TILE[0]) * token_bytes
    remainders = strips + threads * many_tokens.STRIP * padded_depth(depth)
    size = remainders + _SATURATES * tokens * token_bytes * REMAINDER_BYTES_PER_CODE
    return _Plan(many_tokens.kernel(*_TILE, _SATURATES), threads, token_bytes, strips, remainders, size)
