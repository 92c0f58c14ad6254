"""A whole int8 layer for a few tokens, in one kernel: each program quantizes the rows that it multiplies.

Programs share nothing, so there is no scratch memory, and nothing that graphs or streams could race on. The price is
that they repeat the quantizer. tiles.py keeps that in proportion to the weights that each reads.
"""

import torch

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from .activations import magnitude_bits, nan_unless_finite, scale_of, to_codes
from .floats import narrow, round_to_int, widen
from .gemm_steps import add_product, load_slice, row_starts, store_outputs, zero_sums
from .hadamard import count_stages, rotate
from .runtime import BoundKernel, Pointer, bind, target_of
from .tiles import choose_fused_tile, count_tiles

MAX_FUSED_M = 16

_SCAN_STEPS = tl.constexpr(4)  # of BLOCK_K, loaded at once while looking for the absmax, to wait less for memory


def bind_fused_layer(
    pointers: tuple[Pointer | None, ...], sizes: tuple[int, ...], stride: int, rotation: int, device: torch.device
) -> BoundKernel:
    """Bind the kernel for a contiguous input and codes of this row stride.

    `sizes` are M, N and K. `pointers` are the output, x, and then `LinearOperands.tensors`, as the result takes them.
    The kernel casts x to the output's dtype.
    """
    M, N, K = sizes
    tile = choose_fused_tile(target_of(device), M, N, K)
    scalars = M, N, stride, K, tile.block_m, tile.block_n, tile.block_k, count_stages(rotation)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return bind(_fused_kernel, count_tiles(tile, M, N), device, pointers, *scalars, **options)


@triton.jit
def _load_inputs(x_starts: tl.tensor, smoothing: tl.tensor, columns: tl.tensor, K: tl.constexpr) -> tl.tuple:
    # Loaded as one row, the smoothing would get a layout of its own, and Triton would move x to that.
    columns = tl.broadcast_to(columns[None, :], (x_starts.shape[0], columns.shape[0]))
    x = tl.load(x_starts[:, None] + columns, columns < K, other=0.0)
    return x, tl.load(smoothing + columns, columns < K, other=0.0)


@triton.jit
def _smooth(x: tl.tensor, factors: tl.tensor, CAST: tl.constexpr) -> tl.tensor:
    if CAST is not None:
        x = narrow(widen(x), CAST)
    return widen(x) * factors


@triton.jit
def _find_max_bits(
    x_starts: tl.tensor,
    smoothing: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    CAST: tl.constexpr,
) -> tl.tensor:
    max_bits = tl.zeros((x_starts.shape[0], WIDTH), tl.int32)
    for start in range(0, K, WIDTH):
        columns = tl.arange(0, WIDTH) + start
        x, factors = _load_inputs(x_starts, smoothing, columns, K)
        values = rotate(_smooth(x, factors, CAST), columns[None, :], K, STAGES)
        max_bits = tl.maximum(max_bits, magnitude_bits(values))
    return tl.max(max_bits, axis=1)


@triton.jit
def _repeat_rows(codes: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    if codes.shape[0] < HEIGHT:
        copies = tl.broadcast_to(codes[None, :, :], (HEIGHT // codes.shape[0], codes.shape[0], codes.shape[1]))
        codes = tl.reshape(copies, (HEIGHT, codes.shape[1]))
    return codes


@triton.jit
def _quantize_and_multiply(
    x_starts: tl.tensor,
    smoothing: tl.tensor,
    input_scale: tl.tensor,
    zero_point: tl.tensor,
    weight_starts: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    CAST: tl.constexpr,
) -> tl.tuple:
    """From pointers to float rows and to rows of codes, compute the sums, less the zero point, and each row's scale.

    The floats are first rounded to `CAST`, unless that is None.
    """
    ROWS: tl.constexpr = x_starts.shape[0]
    if input_scale is None:
        max_bits = _find_max_bits(x_starts, smoothing, K, _SCAN_STEPS * BLOCK_K, STAGES, CAST)
        scale = scale_of(max_bits)
    else:
        seen_bits = tl.zeros((ROWS, BLOCK_K), tl.int32)
        scale = tl.broadcast_to(tl.load(input_scale), (ROWS,))
    inverse = tl.div_rn(tl.full((ROWS,), 1.0, tl.float32), scale)[:, None]
    offset = 0 if zero_point is None else tl.load(zero_point)

    HEIGHT: tl.constexpr = 16 if is_hip() else ROWS  # Triton pads a lower tile for tensor cores only on NVIDIA's
    sums, row_sums = zero_sums(HEIGHT, weight_starts.shape[0]), zero_sums(HEIGHT, weight_starts.shape[0])
    x, factors = _load_inputs(x_starts, smoothing, tl.arange(0, BLOCK_K), K)
    for start in range(0, K, BLOCK_K):
        columns = tl.arange(0, BLOCK_K) + start
        weights = load_slice(weight_starts[None, :], columns[:, None], K, BLOCK_K)
        values = _smooth(x, factors, CAST)
        x, factors = _load_inputs(x_starts, smoothing, columns + BLOCK_K, K)  # a step ahead, and not in shared memory
        values = rotate(values, columns[None, :], K, STAGES)
        if input_scale is None and zero_point is None:  # nothing lies beyond ±127
            codes = round_to_int(values * inverse).to(tl.int8)
        else:
            codes = to_codes(values * inverse, offset)
        sums = add_product(sums, _repeat_rows(codes, HEIGHT), weights)
        if zero_point is not None:
            row_sums = add_product(row_sums, tl.full((HEIGHT, BLOCK_K), 1, tl.int8), weights)
        if input_scale is not None:
            seen_bits = tl.maximum(seen_bits, magnitude_bits(values))
    if input_scale is not None:
        max_bits = tl.max(seen_bits, axis=1)
    sums = sums.to(tl.int32) - offset * row_sums.to(tl.int32)
    if HEIGHT > ROWS:
        sums = tl.max(tl.reshape(sums, (HEIGHT // ROWS, ROWS, sums.shape[1])), axis=0)  # of equal copies
    return sums, nan_unless_finite(scale, max_bits)


@triton.jit(do_not_specialize=["M"])
def _fused_kernel(
    output: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    smoothing: tl.tensor,
    input_scale: tl.tensor,
    zero_point: tl.tensor,
    bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    weight_stride: tl.tensor,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile_rows = tl.cdiv(M, BLOCK_M)  # neighboring programs read the same weights, so all but one find them in L2
    token = (tl.program_id(0) % tile_rows * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    channel = tl.program_id(0) // tile_rows * BLOCK_N + tl.arange(0, BLOCK_N)
    x_starts, weight_starts = row_starts(x, token, M, K), row_starts(weight, channel, N, weight_stride)
    cast: tl.constexpr = None if x.dtype == output.dtype else output.dtype.element_ty
    sums, token_scale = _quantize_and_multiply(
        x_starts, smoothing, input_scale, zero_point, weight_starts, K, BLOCK_K, STAGES, cast
    )
    store_outputs(output, sums, token_scale, scale, bias, token, token < M, channel, N)
