"""The int8 product, alone or as a whole linear layer: choosing its kernel, and finding it memory to work in."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...activations import ActivationQuantizer, unfused_linear
from ..simd.memory import FLOAT_KINDS, address_of
from ..simd.runtime import Kernel
from ..simd.target import AVX512, LANES, VNNI, X86
from . import gemv, tiled
from .activations import quantize_activations, quantizer_fields
from .job import HEADER_BYTES, VECTOR_BYTES, Job, padded_depth
from .saturation import REMAINDER_BYTES_PER_CODE

_SATURATES = X86 and not VNNI
_TILE = (8, 2) if AVX512 else (4, 1)  # tokens, and vectors of channels
_FEWEST_TILED_TOKENS = 4
_THREAD_WORK = 1 << 15  # bytes that are worth another thread
_KEPT_BYTES = 1 << 22


class _Workspace(threading.local):
    """Allocating takes as long as a small layer's arithmetic, so each thread keeps some memory to work in."""

    def __init__(self) -> None:
        self._kept = np.empty(_KEPT_BYTES + VECTOR_BYTES, np.uint8)  # a tensor made under FakeTensorMode has no memory
        self.address = -(-self._kept.ctypes.data // VECTOR_BYTES) * VECTOR_BYTES


_workspace = _Workspace()


class _Layout(NamedTuple):
    kernel: Kernel
    threads: int
    token_bytes: int
    # The workspace holds the tokens, a strip of weights for each thread, and room for remainders, seldom touched.
    strips_offset: int
    remainders_offset: int
    workspace_bytes: int


def int8_linear(x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    x, bias = x.contiguous(), None if bias is None else bias.contiguous()
    launch = plan_int8_linear(x, quantizer, codes, scale, bias) or unfused_linear(quantize_activations, int8_matmul)
    return launch(x, quantizer, codes, scale, bias)


def plan_int8_linear(
    x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None
) -> Callable[..., Tensor] | None:
    """`int8_linear`, specialized for these operands and inputs laid out like `x`, or None if it would need a copy.

    That function keeps no tensor alive, so it may be called only while each is where it was.
    """
    operands = x, quantizer.smoothing, codes, scale, bias
    if codes.shape[1] % 4 or not all(tensor is None or tensor.is_contiguous() for tensor in operands):
        return None
    template = Job(*quantizer_fields(x, quantizer))
    return _plan(template, x.shape[:-1], codes, scale, bias, x.dtype)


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
    bias = None if bias is None else bias.contiguous()
    template = Job(depth=codes.shape[1], zero_point=address_of(zero_point), x_scale=x_scale.data_ptr())
    return _plan(template, x_codes.shape[:1], codes, scale, bias, dtype)(x_codes)


def _plan(
    template: Any, batch: torch.Size, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Callable[..., Tensor]:
    """Complete a job that already describes the input."""
    tokens, (channels, depth) = batch.numel(), codes.shape
    layout, shape = _layout(tokens, channels, depth, torch.get_num_threads()), (*batch, channels)
    kernel, threads, workspace_bytes = layout.kernel, layout.threads, layout.workspace_bytes
    template.tokens, template.channels, template.output_kind = tokens, channels, FLOAT_KINDS[dtype]
    template.weight, template.scale = codes.data_ptr(), scale.data_ptr()
    if bias is not None:
        template.bias, template.bias_kind = bias.data_ptr(), FLOAT_KINDS[bias.dtype]
    template.threads, template.token_bytes = threads, layout.token_bytes
    template.strips_offset, template.remainders_offset = layout.strips_offset, layout.remainders_offset

    def launch(x: Tensor, *planned_operands: object) -> Tensor:
        output, job = x.new_empty(shape, dtype=dtype), Job.from_buffer_copy(template)
        borrowed = x.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes > _KEPT_BYTES else None
        job.workspace = _workspace.address if borrowed is None else borrowed.data_ptr()
        job.x, job.output = x.data_ptr(), output.data_ptr()
        if tokens and channels:
            kernel.run(threads, job)
        return output

    return launch


@functools.lru_cache(maxsize=1024)
def _layout(tokens: int, channels: int, depth: int, most_threads: int) -> _Layout:
    threads = max(1, min(channels * depth * (1 + tokens // LANES) // _THREAD_WORK, most_threads))
    token_bytes = HEADER_BYTES + padded_depth(depth)
    if tokens < _FEWEST_TILED_TOKENS:
        return _Layout(gemv.kernel(VNNI), threads, token_bytes, 0, 0, tokens * token_bytes)
    strips = (tokens + _TILE[0]) * token_bytes
    remainders = strips + threads * tiled.STRIP * padded_depth(depth)
    size = remainders + _SATURATES * tokens * token_bytes * REMAINDER_BYTES_PER_CODE
    return _Layout(tiled.kernel(*_TILE, _SATURATES), threads, token_bytes, strips, remainders, size)
