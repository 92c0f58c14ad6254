"""Decoding and encoding the moments' tables in closed form, with no table look-ups."""

import math

from numba import float32, uint8

from ...blocks import (
    BEND_BITS,
    COARSE_BITS,
    COARSE_SHIFT,
    CODE_BIAS,
    FINE_BITS,
    FINE_SHIFT,
    JUST_OVER_ONE,
    MIN_SCALE,
    SIGNED_LEVELS,
    SIGNED_ZERO,
)
from ..simd.memory import load, load_padded, store
from ..simd.runtime import inline
from ..simd.vectors import (
    SIGN_BIT,
    Vec,
    absolute,
    bits_of,
    fma,
    from_bits,
    keep_if,
    maximum,
    minimum,
    reduce_absmax,
    round_even,
    sqrt,
    to_float,
    to_int,
)


@inline
def load_levels(codes: int, index: int, count: int) -> Vec:
    """Load signed codes as whole numbers from −127 to 127."""
    return to_float(load_padded(uint8, codes, index, count, SIGNED_ZERO) - SIGNED_ZERO)


@inline
def load_signed(codes: int, index: int, count: int, scale: float) -> Vec:
    root = load_levels(codes, index, count) * (1 / SIGNED_LEVELS)
    return root * absolute(root) * scale


@inline
def _load_roots(codes: int, index: int, count: int) -> Vec:
    code = load(uint8, codes, index, count)
    bits = minimum((code << FINE_SHIFT) + FINE_BITS, (code << COARSE_SHIFT) + COARSE_BITS)
    return from_bits(keep_if(bits, code))


@inline
def load_unsigned(codes: int, index: int, count: int, scale: float) -> Vec:
    root = _load_roots(codes, index, count)
    return root * root * scale


@inline
def add_signed(codes: int, index: int, count: int, scale: float, addend: Vec) -> Vec:
    """Compute `load_signed(...) + addend` to within a few ULPs, in fewer instructions."""
    unit = math.sqrt(scale) * float32(1 / SIGNED_LEVELS)
    root = fma(to_float(load_padded(uint8, codes, index, count, SIGNED_ZERO)), unit, unit * float32(-SIGNED_ZERO))
    return fma(root, absolute(root), addend)


@inline
def add_unsigned(codes: int, index: int, count: int, scale: float, addend: Vec) -> Vec:
    root = _load_roots(codes, index, count)
    return fma(root * root, scale, addend)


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
    signed_level = to_int(round_even(from_bits(bits_of(level) ^ (bits_of(values) & SIGN_BIT))))
    store(uint8, codes, index, count, _clamp_to_byte(signed_level, -128) ^ SIGNED_ZERO)


@inline
def store_unsigned(codes: int, index: int, count: int, roots: Vec, scale: float, noise: Vec) -> None:
    """Encode the squares of `roots`, rounding up if the high bits of `noise` carry."""
    bits = bits_of(roots * (float32(JUST_OVER_ONE) / math.sqrt(scale)))
    bent = maximum(bits, (bits >> 3) + BEND_BITS)
    level = ((bent + (noise >> (32 - FINE_SHIFT))) >> FINE_SHIFT) - CODE_BIAS
    lowest = minimum(bits_of(roots), 1)  # only zero becomes zero
    store(uint8, codes, index, count, _clamp_to_byte(maximum(level, lowest), 0))
