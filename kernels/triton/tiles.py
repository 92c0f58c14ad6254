"""The int8 GEMM's tile for each GPU architecture and problem size.

The tables are static because autotuning stalls the first call of each shape, and cannot run in a CUDA graph. They
are sized to fit each card's registers and shared memory, and have not been tuned by timing.
"""

from typing import NamedTuple

from triton.backends.compiler import GPUTarget

from .runtime import ceil_div


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    unroll: int = 1


class TileTable(NamedTuple):
    """One architecture's tiles. Decoding is memory-bound, so its tiles are long in K and narrow, to fill all SMs."""

    decoding: Tile
    batched_decoding: Tile
    medium: Tile
    large: Tile
    multiprocessors: int  # of a typical card. The large tile is used if it occupies most of them.


_DECODING, _BATCHED_DECODING = Tile(16, 32, 256, 4, 5), Tile(64, 32, 128, 4, 5)

# On sm80 and sm89, Triton 3.9 prefetches the operands of a loop with a single `tl.dot` and repacks them byte by byte,
# at four instructions for each MMA. Unrolling puts two dots in the loop.
_UNROLLED_MEDIUM = Tile(64, 128, 64, 4, 3, unroll=2)

TABLES = {
    "sm80": TileTable(_DECODING, _BATCHED_DECODING, _UNROLLED_MEDIUM, Tile(128, 256, 64, 8, 3, unroll=2), 108),
    "sm89": TileTable(_DECODING, _BATCHED_DECODING, _UNROLLED_MEDIUM, Tile(128, 128, 64, 4, 3, unroll=2), 128),
    "sm90": TileTable(_DECODING, _BATCHED_DECODING, Tile(64, 128, 128, 4, 4), Tile(128, 256, 128, 8, 3), 132),
    "sm100": TileTable(_DECODING, _BATCHED_DECODING, Tile(128, 64, 128, 4, 4), Tile(128, 128, 128, 8, 3), 148),
    "gfx942": TileTable(
        Tile(16, 32, 256, 2, 2), Tile(64, 32, 256, 4, 2), Tile(64, 128, 128, 4, 2), Tile(128, 256, 128, 8, 2), 304
    ),
}


def has_int8_cores(target: GPUTarget) -> bool:
    """Whether Triton uses the target's int8 tensor cores. On NVIDIA GPUs it does from Ampere on."""
    return target.backend != "cuda" or target.arch >= 80


def tiles_for(target: GPUTarget) -> TileTable:
    """The target's table. An unlisted card gets its vendor's table that needs the least shared memory."""
    return TABLES.get(f"sm{target.arch}", TABLES["sm89"]) if target.backend == "cuda" else TABLES["gfx942"]


def choose_tile(target: GPUTarget, m: int, n: int) -> Tile:
    tiles = tiles_for(target)
    if m <= tiles.decoding.block_m:
        return tiles.decoding
    if m <= tiles.batched_decoding.block_m:
        return tiles.batched_decoding
    return tiles.large if 4 * count_tiles(tiles.large, m, n) >= 3 * tiles.multiprocessors else tiles.medium


def count_tiles(tile: Tile, m: int, n: int) -> int:
    return ceil_div(m, tile.block_m) * ceil_div(n, tile.block_n)
