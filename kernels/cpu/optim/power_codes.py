"""Decoding and encoding the power tables in closed form, with no table look-ups."""

import math

from numba import float32, uint8

from ...blocks import MIN_SCALE, SIGNED_LEVELS, SIGNED_ZERO, UNSIGNED_LEVELS
from ..simd.memory import load, load_padded, store
from ..simd.runtime import inline
from ..simd.vectors import (
    Vec,
    absolute,
    approx_rsqrt,
    bits_of,
    fma,
    from_bits,
    maximum,
    minimum,
    reduce_absmax,
    round_even,
    sqrt,
    to_float,
    to_int,
    where,
)

_SIGN_BIT = 1 << 31


@inline
def load_levels(codes: int, index: int, count: int) -> Vec:
    """Load signed codes as whole numbers from −127 to 127."""
    return to_float(load_padded(uint8, codes, index, count, SIGNED_ZERO) - SIGNED_ZERO)


@inline
def load_signed(codes: int, index: int, count: int, scale: float) -> Vec:
    root = load_levels(codes, index, count) * (1 / SIGNED_LEVELS)
    return root * absolute(root) * scale


@inline
def load_unsigned(codes: int, index: int, count: int, scale: float) -> Vec:
    root = to_float(load(uint8, codes, index, count)) * (1 / UNSIGNED_LEVELS)
    square = root * root
    fourth = square * square
    return fourth * fourth * scale


@inline
def add_signed(codes: int, index: int, count: int, scale: float, addend: Vec) -> Vec:
    """Compute `load_signed(...) + addend` to within a few ULPs, in fewer instructions."""
    unit = math.sqrt(scale) * float32(1 / SIGNED_LEVELS)
    root = fma(to_float(load_padded(uint8, codes, index, count, SIGNED_ZERO)), unit, unit * float32(-SIGNED_ZERO))
    return fma(root, absolute(root), addend)


@inline
def add_unsigned(codes: int, index: int, count: int, scale: float, addend: Vec) -> Vec:
    """Compute `load_unsigned(...) + addend` to within a few ULPs, in fewer instructions."""
    level = to_float(load(uint8, codes, index, count))
    square = level * level
    root = square * (math.sqrt(scale) * float32(1 / UNSIGNED_LEVELS**4)) * square
    return fma(root, root, addend)


@inline
def block_scale(max_bits: Vec) -> float:
    return max(reduce_absmax(max_bits), float32(MIN_SCALE))


@inline
def _clamp_to_byte(values: Vec, lowest: int) -> Vec:
    """Clamp to a byte's range. This is free: it lets the compiler narrow with saturating instructions."""
    return minimum(maximum(values, lowest), lowest + 255)


@inline
def store_signed(codes: int, index: int, count: int, values: Vec, scale: float, dither: Vec) -> None:
    level = fma(sqrt(absolute(values)), float32(SIGNED_LEVELS) / math.sqrt(scale), dither)
    signed_level = to_int(round_even(from_bits(bits_of(level) ^ (bits_of(values) & _SIGN_BIT))))
    store(uint8, codes, index, count, _clamp_to_byte(signed_level, -128) ^ SIGNED_ZERO)


@inline
def store_unsigned(codes: int, index: int, count: int, roots: Vec, scale: float, dither: Vec) -> None:
    """Encode the squares of `roots`.

    An approximate root only finds the nearest boundary between two codes, and an exact comparison decides. The
    approximation's error is as large as a step's change to the second moment, and differs between CPUs.
    """
    step = math.sqrt(math.sqrt(math.sqrt(scale))) * float32(1 / UNSIGNED_LEVELS)
    shift = dither - 0.5
    below = round_even(fma(approx_rsqrt(approx_rsqrt(roots)), float32(1) / step, shift))
    boundary = (below - shift) * step
    square = boundary * boundary
    level = where(roots > square * square, to_int(below) + 1, to_int(below))
    lowest = minimum(bits_of(roots), 1)  # only zero becomes zero
    store(uint8, codes, index, count, _clamp_to_byte(maximum(level, lowest), 0))
