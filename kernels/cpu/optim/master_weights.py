"""A 16-bit parameter with one or two bytes of correction, read and written as fp32."""

import torch
from numba import int8, uint8

from ...optim import EXPONENT_BITS, LAST_PLACE
from ..simd.memory import BF16, load, load_float, store, store_float
from ..simd.runtime import inline
from ..simd.vectors import Vec, bits_of, from_bits, maximum, minimum, round_even, to_float, to_int, where

_BF16_PLACE, _FP16_PLACE = LAST_PLACE[torch.bfloat16], LAST_PLACE[torch.float16]


@inline
def _correction_unit(kind: int, param: Vec) -> Vec:
    share, floor = _BF16_PLACE if kind == BF16 else _FP16_PLACE
    return maximum(from_bits(bits_of(param) & EXPONENT_BITS), floor) * (share * 2.0**-16)


@inline
def load_master(kind: int, params: int, high: int, low: int, index: int, count: int) -> Vec:
    """`low` is zero if only the high bytes are kept."""
    param = load_float(kind, params, index, count)
    correction = load(int8, high, index, count) << 8
    if low:
        correction = correction + load(uint8, low, index, count)
    return param + to_float(correction) * _correction_unit(kind, param)


@inline
def store_master(kind: int, params: int, high: int, low: int, index: int, count: int, values: Vec, noise: Vec) -> None:
    store_float(kind, params, index, count, values)
    param = load_float(kind, params, index, count)
    units = (values - param) / _correction_unit(kind, param)
    correction = to_int(round_even(where(units == units, units, 0)))
    if not low:
        correction = correction + ((noise >> 8) & 0xFF)
    correction = minimum(maximum(correction, -(2**15)), 2**15 - 1)
    store(int8, high, index, count, correction >> 8)
    if low:
        store(int8, low, index, count, correction)
