"""A tile of blocks, one block per row: its position in a matrix, and its encoding with the power tables."""

import triton
import triton.language as tl

from .. import blocks
from .floats import copy_sign, round_to_byte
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
    # `block` should be int32 where it fits: a 64-bit division takes as long as several elements.
    blocks_per_row = tl.cast((columns + (WIDTH - 1)) // WIDTH, block.dtype)
    row = block // blocks_per_row
    column = (block - row * blocks_per_row).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    return row.to(tl.int64), column, (row < rows) & (column < columns)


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
    root, inverse = tl.sqrt(tl.abs(values)), tl.rsqrt(scale)
    if SIGNED:
        level = tl.minimum(root * (inverse * _SIGNED_LEVELS) + dither, _SIGNED_LEVELS * 1.0)
        return round_to_byte(copy_sign(level, values), SIGNED_ZERO)
    else:
        level = tl.sqrt(tl.sqrt(root)) * (tl.sqrt(tl.sqrt(inverse)) * _UNSIGNED_LEVELS) + dither
        least = tl.where(values > 0, 1.0, 0.0)
        return round_to_byte(tl.minimum(tl.maximum(level, least), _UNSIGNED_LEVELS * 1.0), 0)
