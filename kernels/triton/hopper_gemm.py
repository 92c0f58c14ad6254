"""The int8 GEMM for Hopper, with one `wgmma` always in flight. Triton itself waits after each int8 one.

It is written in Gluon, Triton's lower-level language, which the interpreter cannot run.
"""

from torch import Tensor

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from .gemm import BoundGemm, Gemm
from .gemm_steps import finish_tile, row_starts, tile_position
from .runtime import bind, ceil_div
from .tiles import ASYNC_BLOCK_K, AsyncTile

# Triton has renamed these since 3.6.
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier

_BLOCK_K = gl.constexpr(ASYNC_BLOCK_K)


def bind_async_tile(gemm: Gemm, tile: AsyncTile) -> BoundGemm:
    M, N, K, device, pointers, strides = gemm
    programs, scalars = ceil_div(M, tile.block_m) * ceil_div(N, tile.block_n), (M, N, *strides, K, *tile)
    kernel = bind(_async_gemm_kernel, programs, device, (*pointers, gemm.row_sums), *scalars, num_warps=tile.warps)

    def run(stream: int, x: Tensor, weight: Tensor, *addresses: int) -> None:
        kernel(stream, x.data_ptr(), weight.data_ptr(), *addresses[:-1])

    return BoundGemm(run)


@gluon.jit
def _load_step(
    buffers: gl.tuple, sources: gl.tuple, step: gl.tensor, STEPS: gl.constexpr, STAGES: gl.constexpr
) -> None:
    """Start loading a step's slice of both operands. Past the last step, the group of copies is empty."""
    if step < STEPS:
        _async_load(buffers[0].index(step % STAGES), sources[0] + step * _BLOCK_K)
        _async_load(buffers[1].index(step % STAGES), sources[1] + step * _BLOCK_K)
    async_copy.commit_group()


@gluon.jit
def _main_loop(
    buffers: gl.tuple, sources: gl.tuple, sums: gl.tensor, STEPS: gl.constexpr, STAGES: gl.constexpr
) -> gl.tensor:
    for first in gl.static_range(STAGES - 2):
        _load_step(buffers, sources, gl.to_tensor(first), STEPS, STAGES)
    pending = hopper.warpgroup_mma_init(sums)
    for step in range(STEPS):
        async_copy.wait_group(STAGES - 3)
        hopper.fence_async_shared()
        _barrier()  # every warp has loaded its part of this step, and has multiplied the one before the previous
        x, weight = buffers[0].index(step % STAGES), buffers[1].index(step % STAGES)
        pending = hopper.warpgroup_mma(x, weight.permute((1, 0)), pending, is_async=True)
        _load_step(buffers, sources, step + (STAGES - 2), STEPS, STAGES)
        pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (pending,)))
    sums = hopper.warpgroup_mma_wait(0, (pending,))
    _barrier()  # the epilogue reuses the buffers
    return sums


@gluon.jit
def _first_slice(
    matrix: gl.tensor, first: gl.tensor, rows: gl.tensor, stride: gl.tensor, HEIGHT: gl.constexpr, WARPS: gl.constexpr
) -> gl.tensor:
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [WARPS, 1], [1, 0])
    starts = row_starts(matrix, first + gl.arange(0, HEIGHT, gl.SliceLayout(1, layout)), rows, stride)
    return starts[:, None] + gl.arange(0, _BLOCK_K, gl.SliceLayout(0, layout))[None, :]


@gluon.jit(do_not_specialize=["M", "x_scale_stride"])
def _async_gemm_kernel(
    x: gl.tensor,
    weight: gl.tensor,
    x_scale: gl.tensor,
    zero_point: gl.tensor,
    scale: gl.tensor,
    bias: gl.tensor,
    output: gl.tensor,
    row_sums: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    x_stride: gl.tensor,
    weight_stride: gl.tensor,
    x_scale_stride: gl.tensor,
    K: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    WARPS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    tile_row, tile_column = tile_position(gl.program_id(0), gl.cdiv(M, BLOCK_M), gl.cdiv(N, BLOCK_N))
    top, left = tile_row.to(gl.int64) * BLOCK_M, tile_column * BLOCK_N
    swizzled: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2)
    buffers = (
        gl.allocate_shared_memory(gl.int8, [STAGES, BLOCK_M, _BLOCK_K], swizzled),
        gl.allocate_shared_memory(gl.int8, [STAGES, BLOCK_N, _BLOCK_K], swizzled),
    )
    sources = (
        _first_slice(x, top, M, x_stride, BLOCK_M, WARPS),
        _first_slice(weight, left, N, weight_stride, BLOCK_N, WARPS),
    )
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, 128, 32])  # int8 has no instruction 256 wide
    sums = _main_loop(buffers, sources, gl.zeros((BLOCK_M, BLOCK_N), gl.int32, mma), K // _BLOCK_K, STAGES)

    rows: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [WARPS, 1], [1, 0])  # for 16-byte stores
    sums = gl.convert_layout(sums, rows)
    token = top + gl.arange(0, BLOCK_M, gl.SliceLayout(1, rows))
    channel = left + gl.arange(0, BLOCK_N, gl.SliceLayout(0, rows))
    finish_tile(output, sums, x_scale, x_scale_stride, zero_point, row_sums, scale, bias, token, channel, M, N)
