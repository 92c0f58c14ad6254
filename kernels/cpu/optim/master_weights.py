"""Reading and writing a parameter as fp32. A 16-bit one may have one or two bytes of correction."""

from typing import Any

import torch
from numba import float32, int8, uint8

from ...optim import EXPONENT_BITS, FP16_TINY, ULP
from ..simd.memory import BF16, FP16, load, load_float, store, store_bf16, store_float
from ..simd.runtime import inline
from ..simd.vectors import (
    SIGN_BIT,
    Vec,
    absolute,
    bits_of,
    from_bits,
    maximum,
    minimum,
    round_even,
    splat,
    to_float,
    to_int,
    where,
)

_BF16_ULP, _FP16_ULP = ULP[torch.bfloat16], ULP[torch.float16]


@inline
def _correction_unit(dtype_id: int, param: Vec) -> Vec:
    ulp_at_one, floor = _BF16_ULP if dtype_id == BF16 else _FP16_ULP
    return maximum(from_bits(bits_of(param) & EXPONENT_BITS), floor) * (ulp_at_one * 2.0**-16)


@inline
def _load_master(dtype_id: int, params: int, high: int, low: int, index: int, count: int) -> Vec:
    """Load master weights as fp32. The address `low` is 0 if only the high bytes are kept."""
    param = load_float(dtype_id, params, index, count)
    correction = load(int8, high, index, count) << 8
    if low:
        correction = correction + load(uint8, low, index, count)
    return param + to_float(correction) * _correction_unit(dtype_id, param)


@inline
def _store_master(
    dtype_id: int, params: int, high: int, low: int, index: int, count: int, values: Vec, noise: Vec
) -> None:
    store_float(dtype_id, params, index, count, values)
    param = load_float(dtype_id, params, index, count)
    units = (values - param) / _correction_unit(dtype_id, param)
    correction = to_int(round_even(where(units == units, units, 0)))
    if not low:
        correction = correction + ((noise >> 8) & 0xFF)
    correction = minimum(maximum(correction, -(2**15)), 2**15 - 1)
    store(int8, high, index, count, correction >> 8)
    if low:
        store(int8, low, index, count, correction)


@inline
def _round_for_fp16(values: Vec, noise: Vec) -> Vec:
    """Round stochastically to fp16's spacing. The reference says what the shift is for."""
    signed_tiny = from_bits((bits_of(values) & SIGN_BIT) | bits_of(splat(float32(FP16_TINY))))
    shift = where(absolute(values) < FP16_TINY, signed_tiny, 0)
    truncated = from_bits((bits_of(values + shift) + ((noise & 0xFFFF) >> 3)) & -(1 << 13))
    return where(values == values, truncated - shift, values)


@inline
def load_param(dtype_id: int, master: bool, args: Any, index: int, count: int) -> Vec:
    """Load a parameter. `args` has the addresses `params`, `high` and `low`."""
    if master:
        return _load_master(dtype_id, args.params, args.high, args.low, index, count)
    return load_float(dtype_id, args.params, index, count)


@inline
def store_param(dtype_id: int, master: bool, args: Any, index: int, count: int, values: Vec, noise: Vec) -> None:
    """Round fp32 values into a parameter. `args` also has `stochastic_round`."""
    if master:
        _store_master(dtype_id, args.params, args.high, args.low, index, count, values, noise)
    elif dtype_id == BF16 and args.stochastic_round:
        store_bf16(args.params, index, count, values, noise & 0xFFFF)
    elif dtype_id == FP16 and args.stochastic_round:
        store_float(dtype_id, args.params, index, count, _round_for_fp16(values, noise))
    else:
        store_float(dtype_id, args.params, index, count, values)
