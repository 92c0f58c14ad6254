"""Decoding and encoding the power tables in closed form, with no table look-ups."""

import math

from numba import float32, uint8

from ...blocks import MIN_SCALE, SIGNED_LEVELS, SIGNED_ZERO, UNSIGNED_LEVELS
from ..simd.memory import load, load_padded, store
from ..simd.runtime import inline
from ..simd.vectors import Vec, absolute, bits_of, fma, from_bits, largest_magnitude, maximum, minimum, rough_rsqrt, round_even, sqrt, to_float, to_int, where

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
def add_signed(codes: int, index: int, count: int, scale: float, addend: Vec) -> Vec:
    """`load_signed` plus `addend`, to a few units in the last place, in fewer instructions."""
    unit = math.sqrt(scale) * float32(1 / SIGNED_LEVELS)
    root = fma(to_float(load_padded(uint8, codes, index, count, SIGNED_ZERO)), unit, unit * float32(-SIGNED_ZERO))
    return fma(root, absolute(root), addend)


@inline
def add_unsigned(codes: int, index: int, count: int, scale: float, addend: Vec) -> Vec:
    """The same for `load_unsigned`."""
    level = to_float(load(uint8, codes, index, count))
    square = level * level
    root = square * (math.sqrt(scale) * float32(1 / UNSIGNED_LEVELS**4)) * square
    return fma(root, root, addend)


@inline
def block_scale(peak_bits: Vec) -> float:
    return max(largest_magnitude(peak_bits), float32(MIN_SCALE))


@inline
def _narrowable(values: Vec, lowest: int) -> Vec:
    """Clamped to a byte's range. That is free: it lets the compiler narrow them with saturating instructions."""
    return minimum(maximum(values, lowest), lowest + 255)


@inline
def store_signed(codes: int, index: int, count: int, values: Vec, scale: float, dither: Vec) -> None:
    level = fma(sqrt(absolute(values)), float32(SIGNED_LEVELS) / math.sqrt(scale), dither)
    signed_level = to_int(round_even(from_bits(bits_of(level) ^ (bits_of(values) & _SIGN_BIT))))
    store(uint8, codes, index, count, _narrowable(signed_level, -128) ^ SIGNED_ZERO)


@inline
def store_unsigned(codes: int, index: int, count: int, roots: Vec, scale: float, dither: Vec) -> None:
    """Encode the squares of `roots`.

    A rough root only finds the nearest boundary between two codes, and an exact comparison decides. The estimate's
    error is as large as a step's change to the second moment, and differs between processors.
    """
    step = math.sqrt(math.sqrt(math.sqrt(scale))) * float32(1 / UNSIGNED_LEVELS)
    shift = dither - 0.5
    below = round_even(fma(rough_rsqrt(rough_rsqrt(roots)), float32(1) / step, shift))
    boundary = (below - shift) * step
    square = boundary * boundary
    level = where(roots > square * square, to_int(below) + 1, to_int(below))
    lowest = minimum(bits_of(roots), 1)  # only zero becomes zero
    store(uint8, codes, index, count, _narrowable(maximum(level, lowest), 0))
