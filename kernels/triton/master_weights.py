"""A 16-bit parameter with one or two bytes of correction, read and written as fp32."""

import torch

import triton
import triton.language as tl

from ..optim import EXPONENT_BITS, LAST_PLACE
from .floats import bits_of, from_bits, round_to_int, widen

_EXPONENT_BITS = tl.constexpr(EXPONENT_BITS)
_BF16_SHARE, _BF16_FLOOR = map(tl.constexpr, LAST_PLACE[torch.bfloat16])
_FP16_SHARE, _FP16_FLOOR = map(tl.constexpr, LAST_PLACE[torch.float16])
_RECIPROCAL_BITS = tl.constexpr(254 << 23)  # less the bits of a power of two, these are its reciprocal's


@triton.jit
def _correction_unit(param: tl.tensor) -> tl.tensor:
    power = from_bits(bits_of(widen(param)) & _EXPONENT_BITS)
    if param.dtype == tl.bfloat16:
        return tl.maximum(power, _BF16_FLOOR) * (_BF16_SHARE / 65536)
    else:
        return tl.maximum(power, _FP16_FLOOR) * (_FP16_SHARE / 65536)


@triton.jit
def load_master(param: tl.tensor, high: tl.tensor, low: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    correction = tl.load(high, mask, other=0).to(tl.int32) << 8
    if BYTES == 2:
        correction += tl.load(low, mask, other=0).to(tl.int32) & 0xFF
    return widen(param) + correction.to(tl.float32) * _correction_unit(param)


@triton.jit
def store_correction(
    master: tl.tensor,
    param: tl.tensor,
    noise: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
    mask: tl.tensor,
    BYTES: tl.constexpr,
) -> None:
    """Store what `master` lost when it was rounded to `param`."""
    units = (master - widen(param)) * from_bits(-bits_of(_correction_unit(param)) + _RECIPROCAL_BITS)
    correction = round_to_int(tl.where(tl.abs(units) <= 32768, units, 0.0))  # more only if `param` is not finite
    if BYTES == 1:
        correction += (noise >> 8) & 0xFF  # the low byte is dropped, so round stochastically
    correction = tl.minimum(correction, 32767)
    tl.store(high, (correction >> 8).to(tl.int8), mask)
    if BYTES == 2:
        tl.store(low, correction.to(tl.int8), mask)
