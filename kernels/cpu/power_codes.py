"""Decoding and encoding the power tables in closed form, with no table look-ups."""

import math

from numba import float32, uint8

from ..blocks import MIN_SCALE, SIGNED_LEVELS, SIGNED_ZERO, UNSIGNED_LEVELS
from .memory import load, load_padded, store
from .runtime import inline
from .simd import (
    Vec,
    absolute,
    bits_of,
    fma,
    from_bits,
    largest_magnitude,
    maximum,
    minimum,
    rough_rsqrt,
    sqrt,
    to_float,
    where,
)

# Adding this rounds a small float to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B40_0000
_SIGN_BIT = 1 << 31


@inline
def load_signed(codes: int, index: int, count: int, scale: float) -> Vec:
    root = to_float(load_padded(uint8, codes, index, count, SIGNED_ZERO) - SIGNED_ZERO) * (1 / SIGNED_LEVELS)
    return root * absolute(root) * scale


@inline
def load_unsigned(codes: int, index: int, count: int, scale: float) -> Vec:
    root = to_float(load(uint8, codes, index, count)) * (1 / UNSIGNED_LEVELS)
    square = root * root
    fourth = square * square
    return fourth * fourth * scale


@inline
def block_scale(peak_bits: Vec) -> float:
    return max(largest_magnitude(peak_bits), float32(MIN_SCALE))


@inline
def store_signed(codes: int, index: int, count: int, values: Vec, scale: float, dither: Vec) -> None:
    level = fma(sqrt(absolute(values)), float32(SIGNED_LEVELS) / math.sqrt(scale), dither)
    signed_level = from_bits(bits_of(level) ^ (bits_of(values) & _SIGN_BIT))
    store(uint8, codes, index, count, bits_of(signed_level + (_ROUNDER + SIGNED_ZERO)))


@inline
def store_unsigned(codes: int, index: int, count: int, roots: Vec, scale: float, dither: Vec) -> None:
    """Encode the squares of `roots`.

    A rough root only finds the nearest boundary between two codes, and an exact comparison decides. The estimate's
    error is as large as a step's change to the second moment, and differs between processors.
    """
    step = math.sqrt(math.sqrt(math.sqrt(scale))) * float32(1 / UNSIGNED_LEVELS)
    shift = dither - 0.5
    below = fma(rough_rsqrt(rough_rsqrt(roots)), float32(1) / step, shift) + _ROUNDER
    boundary = (below - _ROUNDER - shift) * step
    square = boundary * boundary
    level = where(roots > square * square, bits_of(below) + 1, bits_of(below)) - _ROUNDER_BITS
    lowest = minimum(bits_of(roots), 1)  # only zero becomes zero
    store(uint8, codes, index, count, minimum(maximum(level, lowest), UNSIGNED_LEVELS))
