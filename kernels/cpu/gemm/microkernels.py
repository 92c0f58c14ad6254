"""The innermost loops of the tiled GEMM, which accumulate one tile of int32 sums over K.

Each takes the first token's codes, and the bytes between tokens; K; the packed weights, and the bytes between their
vectors of rows; the sums, with `BLOCK_N` to a token; and where to prefetch from, `stride` bytes further for each dword.
It may read past the last token: the workspace is padded for that.
"""

import functools
from typing import Any, NamedTuple

from numba import int32

from ...._compat import private
from ..simd import amx
from ..simd.memory import load, prefetch, read, store
from ..simd.runtime import inline
from ..simd.target import AMX, AVX512, LANES, VNNI, X86
from ..simd.vectors import dot4, dot4_saturating, registers, splat

BLOCK_VECTORS = 2  # so that no two threads write to one cache line, even of 16-bit outputs
BLOCK_N = BLOCK_VECTORS * LANES
LINE_BYTES = 64

_enable_amx = private("torch.cpu:_init_amx")  # asks the operating system, and returns whether this process may use it


class RegisterTile(NamedTuple):
    """Tokens by vectors of output channels, which must fit in the registers."""

    tokens: int
    vectors: int
    saturates: bool = False  # whether the instruction can: see saturation.py
    uses_amx: bool = False

    def __str__(self) -> str:
        return "_".join(str(int(field)) for field in self)


AMX_TILE = RegisterTile(2 * amx.ROWS, BLOCK_VECTORS, uses_amx=True)


@functools.cache
def host_tile() -> RegisterTile:
    if AMX and _enable_amx():
        return AMX_TILE
    return RegisterTile(*((8, 2) if AVX512 else (4, 1)), saturates=X86 and not VNNI)


def microkernel(tile: RegisterTile) -> Any:
    if tile.uses_amx:
        return _multiply_with_amx
    (tokens, vectors), size, dot = tile[:2], tile.tokens * tile.vectors, dot4_saturating if tile.saturates else dot4

    def multiply(
        codes: int, token_bytes: int, K: int, packed: int, pitch: int, sums: int, ahead: int, stride: int
    ) -> None:
        partials = registers(size)
        for i in range(size):
            partials[i] = splat(0)
        for dword in range(K // 4):
            prefetch(ahead + stride * dword)
            for row in range(tokens):
                four_codes = splat(read(int32, codes + row * token_bytes, dword))
                for column in range(vectors):
                    weights = load(int32, packed + column * pitch, dword * LANES, LANES)
                    partials[row * vectors + column] = dot(partials[row * vectors + column], weights, four_codes)
        for i in range(size):
            store(int32, sums, i // vectors * BLOCK_N + i % vectors * LANES, LANES, partials[i])

    return inline(multiply)


@inline
def _multiply_with_amx(
    codes: int, token_bytes: int, K: int, packed: int, pitch: int, sums: int, ahead: int, stride: int
) -> None:
    """Registers 0 to 3 hold the sums, 4 and 5 the tokens, and 6 and 7 the weights."""
    row_bytes = 4 * BLOCK_N
    amx.zero(0)
    amx.zero(1)
    amx.zero(2)
    amx.zero(3)
    for k in range(0, K, amx.ROW_BYTES):
        amx.stream_tile(4, codes + k, token_bytes)
        amx.load_tile(6, packed + k * LANES, amx.ROW_BYTES)
        amx.dot(0, 4, 6)
        amx.load_tile(7, packed + pitch + k * LANES, amx.ROW_BYTES)
        amx.dot(1, 4, 7)
        amx.stream_tile(5, codes + amx.ROWS * token_bytes + k, token_bytes)
        amx.dot(2, 5, 6)
        amx.dot(3, 5, 7)
        for offset in range(0, LANES * stride, LINE_BYTES):
            prefetch(ahead + k // 4 * stride + offset)
    amx.store_tile(0, sums, row_bytes)
    amx.store_tile(1, sums + amx.ROW_BYTES, row_bytes)
    amx.store_tile(2, sums + amx.ROWS * row_bytes, row_bytes)
    amx.store_tile(3, sums + amx.ROWS * row_bytes + amx.ROW_BYTES, row_bytes)


def with_tile_registers(tile: RegisterTile, work: Any) -> Any:
    """Wrap a function of a job and a thread's buffer, so that it may call the tile's microkernel."""

    def work_with_amx(job: Any, buffer: int) -> None:
        amx.configure()
        work(job, buffer)
        amx.release()

    return inline(work_with_amx) if tile.uses_amx else work
