"""The int8 matmul of an input that is quantized already, and the choice of a GEMM kernel."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..activations import Int8Input
from . import tuning
from .activations import k_major
from .gemm import MAX_DECODING_M, BoundGemm, Gemm, bind_row_sums, bind_tile
from .runtime import ALIGNMENT, INTERPRETED, Pointer, address_of, next_power_of_2, on_device, target_of
from .tiles import ASYNC_BLOCK_K, ASYNC_TILES, SLOW_INT8_ARCHS, AsyncTile, Tile, has_int8_cores, rank_tiles
from .vendor_gemm import bind_vendor

Candidate = Tile | AsyncTile | str

VENDOR = "torch._int_mm"
_MAX_TIMED_M = 8192  # more rows only repeat the same waves of tiles


def int8_matmul(x: Int8Input, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if not has_int8_cores(target_of(codes.device)):
        return reference.int8_matmul(x, codes, scale, bias, dtype)
    if not len(x.codes) * len(codes):
        return scale.new_empty((len(x.codes), len(codes)), dtype=dtype)
    weight = k_major(codes), scale.contiguous(), None if bias is None else bias.contiguous()
    return prepare_matmul(x, *weight, dtype)()


def prepare_matmul(
    x: Int8Input, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype, forced: Candidate | None = None
) -> Callable[[], Tensor]:
    """Allocate all that a GEMM needs, and return the call that runs it alone."""
    x_codes, x_scale, zero_point = x._replace(codes=k_major(x.codes))
    M, (N, K), others = len(x_codes), codes.shape, (x_scale, zero_point, scale, bias)

    def describe() -> Gemm:
        pointers = *map(Pointer.to, (x_codes, codes, *others)), Pointer(dtype)
        return Gemm(M, N, K, codes.device, pointers, (x_codes.stride(0), codes.stride(0), x_scale.stride(0)))

    if (gemm := describe()).has_ones_row:
        x_codes = F.pad(x_codes, (0, 0, 0, 1), value=1).contiguous()
        gemm = describe()
    bound = bind_gemm(gemm, forced or choose_candidate(gemm, codes, zero_point, scale, bias))
    output, row_sums = scale.new_empty((M, N), dtype=dtype), on_device(codes.device, bind_row_sums(gemm))(codes)
    scratch = scale.new_empty(bound.scratch_bytes // 4, dtype=torch.int32)
    scratch[: bound.counters].zero_()
    run = on_device(codes.device, bound.run)

    def call() -> Tensor:
        run(x_codes, codes, *map(address_of, (*others, output, row_sums, scratch)))
        return output

    return call


@functools.lru_cache(maxsize=1024)
def list_candidates(gemm: Gemm) -> list[Candidate]:
    """The kernels that can run a GEMM, all with the same result. The first is the best guess."""
    (M, N, K, _, pointers, strides), target = gemm, target_of(gemm.device)
    rows = M if M > MAX_DECODING_M else min(M + gemm.has_ones_row, MAX_DECODING_M)
    candidates: list[Candidate] = [*rank_tiles(target, rows, N, K)]
    if target.arch in SLOW_INT8_ARCHS:  # large sums of floats depend on their order
        return candidates[:1]
    is_aligned = all(each and each.aligned for each in pointers[:2])
    if M > MAX_DECODING_M and is_aligned and not any(n % ALIGNMENT for n in (N, K, *strides[:2])):
        if target.arch == 90 and K % ASYNC_BLOCK_K == 0 and not INTERPRETED:
            candidates += ASYNC_TILES
        if strides[:2] == (K, K):
            candidates.append(VENDOR)
    return candidates


def choose_candidate(
    gemm: Gemm, codes: Tensor, zero_point: Tensor | None, scale: Tensor, bias: Tensor | None
) -> Candidate:
    def make_trial() -> tuning.Trial:
        M, generator = min(gemm.M, _MAX_TIMED_M), torch.Generator(gemm.device).manual_seed(0)
        x_codes = torch.randint(-128, 128, (M, gemm.K), generator=generator, dtype=torch.int8, device=gemm.device)
        x, output = Int8Input(x_codes, scale.new_full((M,), 2.0**-8), zero_point), gemm.pointers[-1]
        assert output is not None
        return functools.partial(prepare_matmul, x, codes, scale, bias, output.dtype)

    shape_class = min(next_power_of_2(gemm.M), _MAX_TIMED_M), gemm.N, gemm.K
    return tuning.choose(shape_class, list_candidates(gemm), gemm.device, make_trial)


@functools.lru_cache(maxsize=1024)
def bind_gemm(gemm: Gemm, candidate: Candidate) -> BoundGemm:
    if isinstance(candidate, Tile):
        return bind_tile(gemm, candidate)
    if isinstance(candidate, AsyncTile):
        from .hopper_gemm import bind_async_tile  # Gluon is experimental, and its changes must break only this one

        return bind_async_tile(gemm, candidate)
    return bind_vendor(gemm)
