"""Loading, rounding and storing floats. All arithmetic is in fp32, whatever is in memory."""

import triton
import triton.language as tl

from ..optim import FP16_TINY
from .runtime import INTERPRETED

INFINITY = tl.constexpr(float("inf"))
NAN_BITS = tl.constexpr(0x7FC0_0000)

_FP16_TINY = tl.constexpr(FP16_TINY)
_CAST_TRUNCATES = tl.constexpr(INTERPRETED)

# Adding this rounds a float below 2²² to a whole number, ties to even, and leaves that number in the low bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_ROUNDER_BITS = tl.constexpr(0x4B40_0000)


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def round_to_int(values: tl.tensor) -> tl.tensor:
    """Round magnitudes below 2²² with two additions, which a GPU does several times as fast as one conversion."""
    return bits_of(values + _ROUNDER) - _ROUNDER_BITS


@triton.jit
def round_to_byte(values: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """Round, and add an even `ZERO`, in one addition. The result must lie between 0 and 255."""
    return bits_of(values + (_ROUNDER + ZERO)).to(tl.uint8)


@triton.jit
def copy_sign(magnitudes: tl.tensor, signs: tl.tensor) -> tl.tensor:
    return from_bits((bits_of(magnitudes) & 0x7FFF_FFFF) | (bits_of(signs) & -0x8000_0000))


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.bfloat16:
        return from_bits(values.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        return values.to(tl.float32)


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Cast to `DTYPE`, rounding to nearest with ties to even."""
    if _CAST_TRUNCATES and tl.bfloat16 == DTYPE:
        return _truncate_to_bf16(values, 0x7FFF + ((bits_of(values) >> 16) & 1))
    else:
        return values.to(DTYPE)


@triton.jit
def round_stochastically(values: tl.tensor, noise: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Cast to a 16-bit `DTYPE`, with 16 bits of noise. The reference says what fp16's shift is for."""
    if tl.bfloat16 == DTYPE:
        return _truncate_to_bf16(values, noise)
    else:
        shift = copy_sign(tl.where(tl.abs(values) < _FP16_TINY, _FP16_TINY, 0.0), values)
        truncated = from_bits((bits_of(values + shift) + (noise >> 3)) & -0x2000)
        return tl.where(values == values, truncated - shift, values).to(DTYPE)


@triton.jit
def _truncate_to_bf16(values: tl.tensor, low_bits: tl.tensor) -> tl.tensor:
    """Cast to bf16, adding `low_bits` to the low 16 bits before truncating."""
    high_bits = tl.where(values == values, (bits_of(values) + low_bits) >> 16, 0x7FC0)
    return high_bits.to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointers, mask, other=0.0))
