"""A tile of blocks, one block per row: its position in a matrix, and its encoding with the moments' tables."""

import triton
import triton.language as tl

from .. import blocks
from .floats import bits_of, copy_sign, from_bits, round_to_byte
from .runtime import next_power_of_2

MIN_SCALE = tl.constexpr(blocks.MIN_SCALE)
SIGNED_ZERO = tl.constexpr(blocks.SIGNED_ZERO)
_SIGNED_LEVELS = tl.constexpr(blocks.SIGNED_LEVELS)
_FINE_SHIFT, _FINE_BITS = tl.constexpr(blocks.FINE_SHIFT), tl.constexpr(blocks.FINE_BITS)
_COARSE_SHIFT, _COARSE_BITS = tl.constexpr(blocks.COARSE_SHIFT), tl.constexpr(blocks.COARSE_BITS)
# The mask leaves room for the roots' error, so that no code passes the top.
_CARRY_SHIFT, _CARRY_MASK = tl.constexpr(32 - blocks.FINE_SHIFT), tl.constexpr(2**blocks.FINE_SHIFT - 16)
_JUST_OVER_ONE = tl.constexpr(blocks.JUST_OVER_ONE**4)  # a GPU's approximate roots need a wider margin
_BEND_BITS = tl.constexpr(blocks.BEND_BITS)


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
        code = codes.to(tl.int32)
        bits = tl.minimum((code << _FINE_SHIFT) + _FINE_BITS, (code << _COARSE_SHIFT) + _COARSE_BITS)
        root = from_bits(tl.where(code == 0, 0, bits))
        return root * root * scale


@triton.jit
def encode(values: tl.tensor, scale: tl.tensor, dither: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    """`dither` is under ±½ for signed values. For unsigned ones it is int32 noise, whose high bits may carry."""
    if SIGNED:
        # The roots come first: the reciprocal of a scale above 2¹²⁶ is denormal, and a GPU may flush it. They are
        # approximate, so the clamp keeps them from pushing the absmax past the top code.
        level = tl.sqrt(tl.abs(values)) * (tl.rsqrt(scale) * _SIGNED_LEVELS) + dither
        return round_to_byte(copy_sign(tl.minimum(level, _SIGNED_LEVELS * 1.0), values), SIGNED_ZERO)
    else:
        bits = bits_of(tl.sqrt(values) * (tl.rsqrt(scale) * _JUST_OVER_ONE))
        carry = (dither >> _CARRY_SHIFT) & _CARRY_MASK
        code = (tl.maximum(bits, (bits >> 3) + _BEND_BITS) + carry - _FINE_BITS) >> _FINE_SHIFT
        return tl.maximum(code, tl.minimum(bits_of(values), 1)).to(tl.uint8)  # only +0 becomes zero
