"""The int8 matmul, alone or as a whole linear layer: choosing its kernel, threads and workspace."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...activations import ActivationQuantizer, Int8Input, unfused_linear
from ..simd.memory import DTYPE_IDS, address_of
from ..simd.runtime import Kernel
from ..simd.target import AVX512, LANES, VNNI, X86
from . import gemv, tiled
from .activations import quantize_activations, quantizer_fields
from .job import HEADER_BYTES, VECTOR_BYTES, GemmJob, padded_k
from .saturation import REMAINDER_BYTES_PER_CODE

_SATURATES = X86 and not VNNI
_TILE = (8, 2) if AVX512 else (4, 1)  # tokens × vectors of output channels
_MIN_TILED_M = 4
_BYTES_PER_THREAD = 1 << 15  # the least work that is worth another thread
_WORKSPACE_BYTES = 1 << 22


class _Workspace(threading.local):
    """Scratch memory that each calling thread keeps, since allocating takes as long as a small layer's arithmetic.

    It is a numpy array, because a tensor made under FakeTensorMode would have no memory.
    """

    def __init__(self) -> None:
        self._memory = np.empty(_WORKSPACE_BYTES + VECTOR_BYTES, np.uint8)
        self.address = -(-self._memory.ctypes.data // VECTOR_BYTES) * VECTOR_BYTES


_workspace = _Workspace()


class _GemmConfig(NamedTuple):
    """The kernel, threads and workspace for one problem size.

    The workspace holds the tokens, a block of packed weights for each thread, and the rarely touched remainders.
    """

    kernel: Kernel
    threads: int
    token_bytes: int
    packed_offset: int
    remainders_offset: int
    workspace_bytes: int


def int8_linear(x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    x, bias = x.contiguous(), None if bias is None else bias.contiguous()
    launch = plan_int8_linear(x, quantizer, codes, scale, bias) or unfused_linear(quantize_activations, int8_matmul)
    return launch(x, quantizer, codes, scale, bias)


def plan_int8_linear(
    x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None
) -> Callable[..., Tensor] | None:
    """Specialize `int8_linear` for these operands and for inputs laid out like `x`. Returns None if it needs a copy.

    The launch keeps no tensor alive, so it may be called only while no operand has moved.
    """
    operands = x, quantizer.smoothing, codes, scale, bias
    if codes.shape[1] % 4 or not all(tensor is None or tensor.is_contiguous() for tensor in operands):
        return None
    template = GemmJob(*quantizer_fields(x, quantizer))
    return _plan_gemm(template, x.shape[:-1], codes, scale, bias, x.dtype)


def int8_matmul(x: Int8Input, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x_codes, x_scale, zero_point = x
    if padding := -codes.shape[1] % 4:
        x_codes, codes = F.pad(x_codes, (0, padding)), F.pad(codes, (0, padding))
    x_codes, x_scale, codes, scale = x_codes.contiguous(), x_scale.contiguous(), codes.contiguous(), scale.contiguous()
    bias = None if bias is None else bias.contiguous()
    template = GemmJob(K=codes.shape[1], zero_point=address_of(zero_point), x_scale=x_scale.data_ptr())
    return _plan_gemm(template, x_codes.shape[:1], codes, scale, bias, dtype)(x_codes)


def _plan_gemm(
    template: Any, batch: torch.Size, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Callable[..., Tensor]:
    """Complete a job that already describes the input, and return the function that launches it."""
    M, (N, K) = batch.numel(), codes.shape
    config, shape = _choose_config(M, N, K, torch.get_num_threads()), (*batch, N)
    kernel, threads, workspace_bytes = config.kernel, config.threads, config.workspace_bytes
    template.M, template.N, template.output_dtype_id = M, N, DTYPE_IDS[dtype]
    template.weight, template.scale = codes.data_ptr(), scale.data_ptr()
    if bias is not None:
        template.bias, template.bias_dtype_id = bias.data_ptr(), DTYPE_IDS[bias.dtype]
    template.threads, template.token_bytes = threads, config.token_bytes
    template.packed_offset, template.remainders_offset = config.packed_offset, config.remainders_offset

    def launch(x: Tensor, *planned_operands: object) -> Tensor:
        output, job = x.new_empty(shape, dtype=dtype), GemmJob.from_buffer_copy(template)
        temporary = x.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes > _WORKSPACE_BYTES else None
        job.workspace = _workspace.address if temporary is None else temporary.data_ptr()
        job.x, job.output = x.data_ptr(), output.data_ptr()
        if M and N:
            kernel.run(threads, job)
        return output

    return launch


@functools.lru_cache(maxsize=1024)
def _choose_config(M: int, N: int, K: int, max_threads: int) -> _GemmConfig:
    threads = max(1, min(N * K * (1 + M // LANES) // _BYTES_PER_THREAD, max_threads))
    token_bytes = HEADER_BYTES + padded_k(K)
    if M < _MIN_TILED_M:
        return _GemmConfig(gemv.kernel(VNNI), threads, token_bytes, 0, 0, M * token_bytes)
    packed = (M + _TILE[0]) * token_bytes
    remainders = packed + threads * tiled.BLOCK_N * padded_k(K)
    size = remainders + _SATURATES * M * token_bytes * REMAINDER_BYTES_PER_CODE
    return _GemmConfig(tiled.kernel(*_TILE, _SATURATES), threads, token_bytes, packed, remainders, size)
