"""The vendor's int8 GEMM, through `torch._int_mm`, followed by one kernel for the whole epilogue."""

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..._compat import private
from .gemm import BoundGemm, Gemm
from .gemm_steps import finish_tile
from .runtime import Pointer, bind, ceil_div

int_mm = private("torch:_int_mm")

_BLOCK_M, _BLOCK_N = 8, 256


def bind_vendor(gemm: Gemm) -> BoundGemm:
    M, N, _, device, pointers, strides = gemm
    pointers, programs = (
        (Pointer(torch.int32), *pointers[2:], gemm.row_sums),
        ceil_div(M, _BLOCK_M) * ceil_div(N, _BLOCK_N),
    )
    epilogue = bind(_epilogue_kernel, programs, device, pointers, M, N, strides[2], _BLOCK_M, _BLOCK_N)

    def run(stream: int, x: Tensor, weight: Tensor, *addresses: int) -> None:
        sums = int_mm(x[:M], weight.T)
        epilogue(stream, sums.data_ptr(), *addresses[:-1])

    return BoundGemm(run)


@triton.jit(do_not_specialize=["M", "x_scale_stride"])
def _epilogue_kernel(
    all_sums: tl.tensor,
    x_scale: tl.tensor,
    zero_point: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    row_sums: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    x_scale_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    columns = tl.cdiv(N, BLOCK_N)
    token = (tl.program_id(0) // columns).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    channel = tl.program_id(0) % columns * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.load(all_sums + token[:, None] * N + channel[None, :], (token < M)[:, None] & (channel < N)[None, :])
    finish_tile(output, sums, x_scale, x_scale_stride, zero_point, row_sums, scale, bias, token, channel, M, N)
