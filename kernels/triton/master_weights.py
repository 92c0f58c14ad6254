"""A 16-bit parameter with one or two bytes of correction, read and written as fp32."""

import torch

import triton
import triton.language as tl

from ..optim import EXPONENT_BITS, ULP
from .floats import bits_of, from_bits, round_to_int, widen

_EXPONENT_BITS = tl.constexpr(EXPONENT_BITS)
_BF16_ULP, _BF16_FLOOR = map(tl.constexpr, ULP[torch.bfloat16])
_FP16_ULP, _FP16_FLOOR = map(tl.constexpr, ULP[torch.float16])
_RECIPROCAL_BITS = tl.constexpr(254 << 23)  # subtracting a power of two's bits from these gives its reciprocal


@triton.jit
def _correction_unit(param: tl.tensor) -> tl.tensor:
    power = from_bits(bits_of(widen(param)) & _EXPONENT_BITS)
    if param.dtype == tl.bfloat16:
        return tl.maximum(power, _BF16_FLOOR) * (_BF16_ULP / 65536)
    else:
        return tl.maximum(power, _FP16_FLOOR) * (_FP16_ULP / 65536)


@triton.jit
def load_master(param: tl.tensor, pointers: tl.tuple, mask: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    high, low = pointers
    correction = tl.load(high, mask, other=0).to(tl.int32) << 8
    if BYTES == 2:
        correction += tl.load(low, mask, other=0).to(tl.int32) & 0xFF
    return widen(param) + correction.to(tl.float32) * _correction_unit(param)


@triton.jit
def store_correction(
    master: tl.tensor, param: tl.tensor, noise: tl.tensor, pointers: tl.tuple, mask: tl.tensor, BYTES: tl.constexpr
) -> None:
    """Store the error of rounding `master` to `param`."""
    high, low = pointers
    units = (master - widen(param)) * from_bits(-bits_of(_correction_unit(param)) + _RECIPROCAL_BITS)
    correction = round_to_int(tl.where(tl.abs(units) <= 32768, units, 0.0))  # more only if `param` is not finite
    if BYTES == 1:
        correction += (noise >> 8) & 0xFF  # the low byte is dropped, so round stochastically
    correction = tl.minimum(correction, 32767)
    tl.store(high, (correction >> 8).to(tl.int8), mask)
    if BYTES == 2:
        tl.store(low, correction.to(tl.int8), mask)
