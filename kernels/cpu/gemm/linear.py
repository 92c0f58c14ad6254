"""The int8 matmul, alone, as a linear layer or for groups of rows: choosing its kernel, threads and workspace."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...._compat import private
from ...activations import ActivationQuantizer, Int8Input, LinearOperands, unfused_linear
from ...groups import looped_linear, sorting_linear
from ..simd.memory import DTYPE_IDS, address_of
from ..simd.runtime import Kernel
from ..simd.target import LANES, VNNI
from . import gemv, grouped, reuse, tiled
from .activations import quantize_activations, quantizer_fields
from .job import HEADER_BYTES, VECTOR_BYTES, GemmJob, padded_k
from .microkernels import BLOCK_N, host_tile
from .saturation import REMAINDER_BYTES_PER_CODE

_empty_strided = private("torch._C._dynamo.guards:_empty_strided_cpu")  # in a third of the time of new_empty
_contiguous_strides = private("torch._prims_common:make_contiguous_strides_for")

_BYTES_PER_THREAD = 1 << 15  # the least work that is worth another thread
_WORKSPACE_BYTES = 1 << 22
_KEPT_BYTES = 1 << 25  # a larger input would come from main memory, and take as long to compare as to quantize


class _Workspace(threading.local):
    """Scratch memory that each calling thread keeps, since allocating takes as long as a small layer's arithmetic.

    It is a numpy array, because a tensor made under FakeTensorMode would have no memory.
    """

    K = 0  # of the input that it holds

    def __init__(self, size: int) -> None:
        self._memory = np.zeros(size + VECTOR_BYTES, np.uint8)  # pages take no memory until they are written
        self.address = -(-self._memory.ctypes.data // VECTOR_BYTES) * VECTOR_BYTES


_workspace, _kept = _Workspace(_WORKSPACE_BYTES), _Workspace(_KEPT_BYTES)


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
    return _plan_gemm(template, x.shape[:-1], codes, scale, bias, x.dtype, is_quantized=False)


def plan_int8_linears(x: Tensor, layers: Sequence[LinearOperands]) -> Callable[..., list[Tensor]] | None:
    """Plan layers of one input. They need no common launch to share its quantization: see reuse.py."""
    launches: list[Any] = [plan_int8_linear(x, *layer) for layer in layers]
    return (lambda x, tensors: [launch(x) for launch in launches]) if all(launches) else None


def int8_matmul(x: Int8Input, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x_codes, x_scale, zero_point = x
    padding = -codes.shape[1] % 4
    if padding:
        x_codes, codes = F.pad(x_codes, (0, padding)), F.pad(codes, (0, padding))
    x_codes, x_scale, codes, scale = x_codes.contiguous(), x_scale.contiguous(), codes.contiguous(), scale.contiguous()
    bias = None if bias is None else bias.contiguous()
    template = GemmJob(K=codes.shape[1], zero_point=address_of(zero_point), x_scale=x_scale.data_ptr())
    return _plan_gemm(template, x_codes.shape[:1], codes, scale, bias, dtype, is_quantized=True)(x_codes)


def int8_grouped_linear(
    x: Tensor, offsets: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor
) -> Tensor:
    M, (E, N, K), (smoothing, rotation, *static) = x.shape[0], codes.shape, quantizer
    if K % 4 or not M * N or codes.stride()[1:] != (K, 1):  # the loop copies only the experts that have tokens
        return looped_linear(int8_linear)(x, offsets, quantizer, codes, scale)
    x, offsets, smoothing, scale = x.contiguous(), offsets.contiguous(), _dense_rows(smoothing), _dense_rows(scale)
    quantizer = ActivationQuantizer(
        smoothing, rotation, *(each if each is None else each.contiguous() for each in static)
    )
    config, output = _choose_grouped_config(M, E, N, K, torch.get_num_threads()), x.new_empty((M, N))
    workspace, _owner = _find_workspace(x, config.workspace_bytes)
    whole = _complete(GemmJob(*quantizer_fields(x, quantizer)), config, M, codes, scale, x.dtype)
    whole.workspace, whole.output = workspace, output.data_ptr()
    strides = codes.stride(0), 4 * scale.stride(0), 4 * smoothing.stride(0)
    jobs = (GemmJob * min(M, E))()
    job = grouped.GroupedJob(ctypes.addressof(whole), offsets.data_ptr(), E, *strides, ctypes.addressof(jobs))
    config.kernel.run(config.threads, job)
    return output


int8_routed_linear = sorting_linear(int8_grouped_linear)


def _dense_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _complete(job: Any, config: _GemmConfig, M: int, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Any:
    """Add the weight and the configuration to a job that already describes the input."""
    job.M, job.N, job.output_dtype_id = M, codes.shape[-2], DTYPE_IDS[dtype]
    job.weight, job.scale = codes.data_ptr(), scale.data_ptr()
    job.threads, job.token_bytes = config.threads, config.token_bytes
    job.packed_offset, job.remainders_offset = config.packed_offset, config.remainders_offset
    return job


def _find_workspace(x: Tensor, size: int) -> tuple[int, Tensor | None]:
    """The address of enough scratch memory, and the tensor that must live while it is in use, if any."""
    if size <= _WORKSPACE_BYTES:
        return _workspace.address, None
    temporary = x.new_empty(size, dtype=torch.uint8)
    return temporary.data_ptr(), temporary


def _plan_gemm(
    template: Any,
    batch: torch.Size,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    *,
    is_quantized: bool,
) -> Callable[..., Tensor]:
    """Return the function that launches a job, given a template that describes the input."""
    M, (N, K) = batch.numel(), codes.shape
    config, shape = _choose_config(M, N, K, torch.get_num_threads()), (*batch, N)
    kernel, threads, workspace_bytes = config.kernel, config.threads, config.workspace_bytes
    _complete(template, config, M, codes, scale, dtype)
    if bias is not None:
        template.bias, template.bias_dtype_id = bias.data_ptr(), DTYPE_IDS[bias.dtype]

    copy_bytes = reuse.copy_bytes(M, K, dtype.itemsize)
    can_keep = not is_quantized and M >= tiled.MIN_M and copy_bytes + workspace_bytes <= _KEPT_BYTES
    may_have_siblings = 2 * N >= K  # a layer that narrows its input is seldom the first of several to read it
    strides = _contiguous_strides(shape)
    new_job = GemmJob.from_buffer_copy

    def launch(x: Tensor, *planned_operands: object) -> Tensor:
        output, job = _empty_strided(shape, strides, dtype), new_job(template)
        if can_keep and (may_have_siblings or _kept.K == K):
            job.kept, job.workspace, _kept.K = _kept.address, _kept.address + copy_bytes, K
        else:
            job.workspace, _owner = _find_workspace(x, workspace_bytes)
        job.x, job.output = x.data_ptr(), output.data_ptr()
        if M and N:
            kernel.run(threads, job)
        return output

    return launch


@functools.lru_cache(maxsize=1024)
def _choose_config(M: int, N: int, K: int, max_threads: int) -> _GemmConfig:
    threads, token_bytes = _count_threads(N * K * (1 + M // LANES), max_threads), HEADER_BYTES + padded_k(K)
    if M < tiled.MIN_M:
        # One stream of reads is fastest, until unpacking several tokens' codes takes longer. Four rows share that.
        unroll = 1 if VNNI or M == 1 else 4
        return _GemmConfig(gemv.kernel(VNNI, unroll), threads, token_bytes, 0, 0, M * token_bytes)
    return _with_tiled_workspace(tiled.kernel(host_tile()), threads, M, K)


@functools.lru_cache(maxsize=1024)
def _choose_grouped_config(M: int, E: int, N: int, K: int, max_threads: int) -> _GemmConfig:
    threads = _count_threads(N * K * (min(M, E) + M // LANES), max_threads)
    return _with_tiled_workspace(grouped.kernel(VNNI, host_tile()), threads, M, K)


def _count_threads(work_bytes: int, max_threads: int) -> int:
    return max(1, min(work_bytes // _BYTES_PER_THREAD, max_threads))


def _with_tiled_workspace(kernel: Kernel, threads: int, M: int, K: int) -> _GemmConfig:
    token_bytes = HEADER_BYTES + padded_k(K)
    packed = (M + host_tile().tokens) * token_bytes
    remainders = packed + threads * BLOCK_N * padded_k(K)
    size = remainders + host_tile().saturates * M * token_bytes * REMAINDER_BYTES_PER_CODE
    return _GemmConfig(kernel, threads, token_bytes, packed, remainders, size)
