"""Decoding and encoding the power tables in closed form, with no table look-ups."""

import math

from numba import float32, uint8

from ..blocks import MIN_SCALE, SIGNED_LEVELS, SIGNED_ZERO, UNSIGNED_LEVELS
from .memory import load, load_padded, store
from .runtime import inline
from .simd import Vec, absolute, bits_of, fma, largest_magnitude, maximum, rough_rsqrt, to_float, where

# Adding this rounds a small float to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B40_0000
_SMALLEST_NORMAL = 2.0**-126


@inline
def _eighth_power(level: Vec) -> Vec:
    root = level * (1 / UNSIGNED_LEVELS)
    square = root * root
    fourth = square * square
    return fourth * fourth


@inline
def load_signed(codes: int, index: int, count: int, scale: float) -> Vec:
    level = to_float(load_padded(uint8, codes, index, count, SIGNED_ZERO) - SIGNED_ZERO)
    return level * absolute(level) * (scale * float32(1 / SIGNED_LEVELS**2))


@inline
def load_unsigned(codes: int, index: int, count: int, scale: float) -> Vec:
    return _eighth_power(to_float(load(uint8, codes, index, count))) * scale


@inline
def block_scale(peak_bits: Vec) -> float:
    return max(largest_magnitude(peak_bits), float32(MIN_SCALE))


# Both encoders use a rough root only to find the nearest boundary between two codes, then compare with that boundary
# exactly. So the error of the estimate, which differs between processors, never reaches the code.


@inline
def store_signed(codes: int, index: int, count: int, values: Vec, scale: float, threshold: Vec) -> None:
    magnitude = absolute(values)
    root = magnitude * rough_rsqrt(maximum(magnitude, _SMALLEST_NORMAL))
    below = maximum(fma(root, float32(SIGNED_LEVELS) / math.sqrt(scale), threshold * -1), 0) + _ROUNDER
    boundary = below - _ROUNDER + threshold
    up = magnitude > boundary * boundary * (scale * float32(1 / SIGNED_LEVELS**2))
    level = where(up, bits_of(below) + 1, bits_of(below))
    store(uint8, codes, index, count, where(values < 0, 0 - level, level) ^ SIGNED_ZERO)


@inline
def store_unsigned(codes: int, index: int, count: int, values: Vec, roots: Vec, scale: float, threshold: Vec) -> None:
    """`roots` are the square roots of `values`."""
    levels_per_root = float32(UNSIGNED_LEVELS) / math.sqrt(math.sqrt(math.sqrt(scale)))
    below = fma(rough_rsqrt(rough_rsqrt(roots)), levels_per_root, threshold * -1) + _ROUNDER
    up = values > _eighth_power(below - _ROUNDER + threshold) * scale
    level = where(up, bits_of(below) + 1, bits_of(below))
    store(uint8, codes, index, count, where(values > 0, maximum(level, _ROUNDER_BITS + 1), 0))
