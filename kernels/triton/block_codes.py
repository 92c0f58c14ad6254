"""A tile of blocks, one block per row: its position in a matrix, and its encoding with the power tables."""

import triton
import triton.language as tl

from .. import blocks
from .floats import round_to_int
from .runtime import next_power_of_2

MIN_SCALE = tl.constexpr(blocks.MIN_SCALE)
SIGNED_ZERO = tl.constexpr(blocks.SIGNED_ZERO)
_SIGNED_LEVELS = tl.constexpr(blocks.SIGNED_LEVELS)
_UNSIGNED_LEVELS = tl.constexpr(blocks.UNSIGNED_LEVELS)


def tile_width(columns: int, block_size: int) -> int:
    """A tile's width: the block size, or less for short rows, so that few lanes idle."""
    return min(block_size, max(16, next_power_of_2(columns)))


@triton.jit
def locate(block: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Map a column of block indices to each block's row, its elements' columns, and their mask."""
    blocks_per_row = (columns + (WIDTH - 1)) // WIDTH
    row = block // blocks_per_row
    column = (block - row * blocks_per_row) * WIDTH + tl.arange(0, WIDTH)[None, :]
    return row, column, (row < rows) & (column < columns)


@triton.jit
def block_scales(values: tl.tensor) -> tl.tensor:
    """Each block's scale. The values must be finite."""
    return tl.maximum(tl.max(tl.abs(values), axis=1, keep_dims=True), MIN_SCALE)


@triton.jit
def decode(codes: tl.tensor, scale: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    if SIGNED:
        root = (codes.to(tl.float32) - SIGNED_ZERO) * (1 / _SIGNED_LEVELS)
        return root * tl.abs(root) * scale
    else:
        root = codes.to(tl.float32) * (1 / _UNSIGNED_LEVELS)
        square = root * root
        fourth = square * square
        return fourth * fourth * scale


@triton.jit
def encode(values: tl.tensor, scale: tl.tensor, dither: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    """Encode values as codes. The clamps keep a GPU's approximate roots from pushing the absmax past the top code."""
    # The square roots come first: the reciprocal of a scale above 2¹²⁶ is denormal, and a GPU may flush it.
    root = tl.sqrt(tl.abs(values)) * tl.rsqrt(scale)
    if SIGNED:
        level = tl.minimum(round_to_int(root * _SIGNED_LEVELS + dither), _SIGNED_LEVELS)
        return (tl.where(values < 0, -level, level) + SIGNED_ZERO).to(tl.uint8)
    else:
        level = round_to_int(tl.sqrt(tl.sqrt(root)) * _UNSIGNED_LEVELS + dither)
        return tl.where(values > 0, tl.minimum(tl.maximum(level, 1), _UNSIGNED_LEVELS), 0).to(tl.uint8)
