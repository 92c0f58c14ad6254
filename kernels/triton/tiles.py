"""The int8 GEMM's tiles for each GPU architecture and problem size.

They are sized to fit each card's registers and shared memory, and their order is not from timing: tuning.py times them
on the user's own card.
"""

import warnings
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from ..backward import GRADIENT_BLOCK, PANEL
from .runtime import TRITON_VERSION, ceil_div, next_power_of_2


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    unroll: int = 1
    split_k: int = 1  # programs that share a tile, each with a part of K


class AsyncTile(NamedTuple):
    """A tile of the kernel in hopper_gemm.py."""

    block_m: int
    block_n: int
    warps: int
    stages: int  # two are being multiplied, and the others loaded


ASYNC_TILES = AsyncTile(128, 256, 8, 4), AsyncTile(128, 128, 4, 3)
ASYNC_BLOCK_K = 128  # one swizzled row of shared memory


# The backward GEMM's tile is as wide as a panel, and as deep as a gradient's block.
_BACKWARD = Tile(64, PANEL, GRADIENT_BLOCK, 8, 2)


class TileTable(NamedTuple):
    """One architecture's tiles. Decoding is memory-bound, so its tiles are long in K and narrow, to fill all SMs."""

    decoding: Tile
    batched_decoding: Tile
    medium: Tile
    large: Tile
    multiprocessors: int  # of a typical card. The large tile is used if it occupies most of them.
    others: tuple[Tile, ...] = ()  # large tiles that are only tried
    large_grouped: Tile | None = None  # if the grouped GEMM would spill registers with `large`
    backward: Tile = _BACKWARD


_DECODING, _BATCHED_DECODING = Tile(16, 32, 256, 4, 5), Tile(64, 32, 128, 4, 5)

# On sm80 and sm89, Triton 3.9 prefetches the operands of a loop with a single `tl.dot` and repacks them byte by byte,
# at four instructions for each MMA. Unrolling puts two dots in the loop.
_UNROLLED_MEDIUM = Tile(64, 128, 64, 4, 3, unroll=2)
_UNROLLED_BACKWARD = _BACKWARD._replace(block_m=32, unroll=2)  # 64 rows would spill registers

# Each program of the fused layer quantizes its rows, at some 60 instructions an element. An H100's multiprocessor
# issues 9 while its share of the bandwidth brings one byte, so every tile has at least 8 weight rows for each row of
# input. Each thread has 8 elements of a step, so that a rotation stays within one warp.
FUSED_TILES = (
    Tile(8, 128, 256, 8, 3),
    Tile(8, 64, 256, 8, 4),
    Tile(4, 64, 256, 4, 4),
    Tile(4, 32, 512, 8, 4),
    Tile(2, 32, 512, 4, 4),
    Tile(2, 16, 1024, 8, 4),
    Tile(1, 16, 1024, 4, 4),
)

# These lack the int8 form of their tensor cores' fast instruction, so the kernels multiply the codes as bf16.
SLOW_INT8_ARCHS = (103, 107)

_MAX_SPLIT_K = 8
_MIN_SPLIT_STEPS = 2  # of block_k, in each program

TABLES = {
    "sm80": TileTable(
        _DECODING,
        _BATCHED_DECODING,
        _UNROLLED_MEDIUM,
        Tile(128, 256, 64, 8, 3, unroll=2),
        108,
        backward=_UNROLLED_BACKWARD,
    ),
    "sm89": TileTable(
        _DECODING,
        _BATCHED_DECODING,
        _UNROLLED_MEDIUM,
        Tile(128, 128, 64, 4, 3, unroll=2),
        128,
        large_grouped=Tile(128, 128, 64, 8, 3, unroll=2),
        backward=_UNROLLED_BACKWARD,
    ),
    # Triton waits after each int8 wgmma, so two blocks must fit on an SM for one to multiply while the other waits.
    "sm90": TileTable(
        _DECODING,
        _BATCHED_DECODING,
        Tile(64, 128, 128, 4, 4),
        Tile(128, 128, 128, 4, 3),
        132,
        (Tile(128, 256, 128, 8, 3),),
        backward=_BACKWARD._replace(block_m=128, stages=3),
    ),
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
    if target.backend != "cuda":
        return TABLES["gfx942"]
    if target.arch == 100 and TRITON_VERSION < (3, 8):
        warnings.warn(
            f"Triton {triton.__version__} does not use this GPU's fast int8 instruction, so int8 layers may be slower "
            "than bf16 ones on many tokens. Install Triton 3.8 or later, or a PyTorch that brings it.",
            RuntimeWarning,
            stacklevel=1,  # so that Python shows it once
        )
    return TABLES.get("sm100" if target.arch in SLOW_INT8_ARCHS else f"sm{target.arch}", TABLES["sm89"])


def rank_tiles(target: GPUTarget, m: int, n: int, k: int) -> list[Tile]:
    """The tiles that are worth timing for a problem. The first is the best guess."""
    tiles = tiles_for(target)
    if m <= tiles.batched_decoding.block_m:
        tile = tiles.decoding if m <= tiles.decoding.block_m else tiles.batched_decoding
        splits = [split for split in (1, 2, 4, _MAX_SPLIT_K) if split == 1 or _divides(tile, split, k)]
        filling = [split for split in splits if split * count_tiles(tile, m, n) <= tiles.multiprocessors] or [1]
        guess = filling[-1]
        others = [split for split in splits if split != guess and split <= 2 * guess]
        return [tile._replace(split_k=split) for split in (guess, *others)]
    fills = 4 * count_tiles(tiles.large, m, n) >= 3 * tiles.multiprocessors
    return [tiles.large, *tiles.others, tiles.medium] if fills else [tiles.medium, tiles.large, tiles.batched_decoding]


def _divides(tile: Tile, split: int, k: int) -> bool:
    return k % (split * tile.block_k) == 0 and k >= split * tile.block_k * _MIN_SPLIT_STEPS


def choose_fused_tile(target: GPUTarget, m: int, n: int, k: int) -> Tile:
    """Choose the largest tile that occupies most of the card, or that needs only one step."""
    half = tiles_for(target).multiprocessors // 2
    fitting = [tile for tile in FUSED_TILES if tile.block_m <= next_power_of_2(m)]
    tile = next((each for each in fitting if count_tiles(each, m, n) > half or k <= each.block_k), fitting[-1])
    return tile if target.backend == "cuda" else tile._replace(warps=tile.warps // 2, stages=2)


def choose_grouped_tile(target: GPUTarget, m: int, groups: int) -> Tile:
    """Choose by the mean size of a group, since only the device knows the sizes themselves."""
    tiles, mean = tiles_for(target), m / min(m, groups)
    fitting = (tile for tile in (tiles.decoding, tiles.medium) if 4 * mean <= 3 * tile.block_m)
    return next(fitting, tiles.large_grouped or tiles.large)


def choose_backward_tile(target: GPUTarget, m: int, groups: int, rotation: int) -> Tile:
    """Choose by the mean size of a group, as `choose_grouped_tile` does. A tile holds whole blocks of the rotation."""
    tile = tiles_for(target).backward
    if 4 * m > 3 * tile.block_m * groups and rotation <= tile.block_n:
        return tile
    return tile._replace(block_m=min(tile.block_m, _BACKWARD.block_m), block_n=max(tile.block_n, rotation))


def count_tiles(tile: Tile, m: int, n: int) -> int:
    return ceil_div(m, tile.block_m) * ceil_div(n, tile.block_n)
