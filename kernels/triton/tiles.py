"""The int8 product's tile for each architecture and size of problem.

The tables are static because autotuning stalls the first call of each shape, and cannot run in a CUDA graph. They
are sized to fit each card's registers and shared memory, and have not been tuned by timing.
"""

from typing import NamedTuple

from triton.backends.compiler import GPUTarget

from .runtime import ceil_div


class Tile(NamedTuple):
    tokens: int
    channels: int
    depth: int
    warps: int
    stages: int
    unroll: int = 1


class Tiles(NamedTuple):
    # Few tokens only stream the weight, so those tiles are narrow, to occupy every processor, and deep.
    decoding: Tile
    batched_decoding: Tile
    medium: Tile
    large: Tile
    processors: int  # of the usual card. The large tile is used if it gives most of them work.


_DECODING, _BATCHED_DECODING = Tile(16, 32, 256, 4, 5), Tile(64, 32, 128, 4, 5)

# In a loop with a single product, Triton 3.9 fetches the next operands of sm80 and sm89 ahead and repacks them byte by
# byte, which takes four instructions for each that multiplies. Unrolling puts two products in the loop.
_UNROLLED_MEDIUM = Tile(64, 128, 64, 4, 3, unroll=2)

TABLES = {
    "sm80": Tiles(_DECODING, _BATCHED_DECODING, _UNROLLED_MEDIUM, Tile(128, 256, 64, 8, 3, unroll=2), 108),
    "sm89": Tiles(_DECODING, _BATCHED_DECODING, _UNROLLED_MEDIUM, Tile(128, 128, 64, 4, 3, unroll=2), 128),
    "sm90": Tiles(_DECODING, _BATCHED_DECODING, Tile(64, 128, 128, 4, 4), Tile(128, 256, 128, 8, 3), 132),
    "sm100": Tiles(_DECODING, _BATCHED_DECODING, Tile(128, 64, 128, 4, 4), Tile(128, 128, 128, 8, 3), 148),
    "gfx942": Tiles(
        Tile(16, 32, 256, 2, 2), Tile(64, 32, 256, 4, 2), Tile(64, 128, 128, 4, 2), Tile(128, 256, 128, 8, 2), 304
    ),
}


def has_int8_cores(target: GPUTarget) -> bool:
    """Triton uses NVIDIA's from Ampere on."""
    return target.backend != "cuda" or target.arch >= 80


def tiles_for(target: GPUTarget) -> Tiles:
    """A card that is not listed takes the table of its maker that needs the least shared memory."""
    return TABLES.get(f"sm{target.arch}", TABLES["sm89"]) if target.backend == "cuda" else TABLES["gfx942"]


def choose_tile(target: GPUTarget, tokens: int, channels: int) -> Tile:
    tiles = tiles_for(target)
    if tokens <= tiles.decoding.tokens:
        return tiles.decoding
    if tokens <= tiles.batched_decoding.tokens:
        return tiles.batched_decoding
    return tiles.large if 4 * count_tiles(tiles.large, tokens, channels) >= 3 * tiles.processors else tiles.medium


def count_tiles(tile: Tile, tokens: int, channels: int) -> int:
    return ceil_div(tokens, tile.tokens) * ceil_div(channels, tile.channels)
