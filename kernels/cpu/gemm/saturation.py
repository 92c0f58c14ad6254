"""Making a token's codes safe for x86's byte product, which without VNNI saturates at 16 bits.

It adds two products of an unsigned and a signed byte. Whatever the unsigned ones are, that fits if the positive ones
among the two signed bytes sum to 128 at most, and the negative ones to −128 at least. Taken from their mean, nearly all
pairs of a token's codes are that small. Each other pair is cut into pieces that are. Its first piece takes its place,
and the rest join the token's list of remainders, which are multiplied one by one. So the sums are exact.
"""

from numba import int8, int32, uint16

from ..simd.memory import load, read, scratch, store, write
from ..simd.runtime import inline
from ..simd.target import LANES
from ..simd.vectors import Vec, lane_numbers, maximum, minimum, splat, total

# A pair that sums to 510 leaves three remainders, of four bytes each.
REMAINDER_BYTES_PER_CODE = 6


@inline
def sum_of_codes(codes: int, depth: int) -> int:
    sums = splat(0)
    for k in range(0, depth, LANES):
        sums = sums + load(int8, codes, k, depth - k)
    return total(sums)


@inline
def _take_piece(low: Vec, high: Vec) -> tuple[Vec, Vec, Vec]:
    """As much of each pair as is safe, as two bytes, and what is left of it."""
    low_piece = minimum(maximum(low, -128), 127)
    high_piece = minimum(maximum(high, maximum(-128 - low_piece, -128)), minimum(128 - low_piece, 127))
    return (low_piece & 0xFF) | (high_piece & 0xFF) << 8, low - low_piece, high - high_piece


@inline
def cut(codes: int, length: int, center: int, remainders: int) -> int:
    """Replace whole vectors of codes by the first pieces of their distances from `center`. Count the remainders."""
    count, entries = 0, scratch(LANES)
    for pair in range(0, length // 2, LANES):
        unsigned = load(uint16, codes, pair, LANES) ^ 0x8080
        pieces, low, high = _take_piece((unsigned & 0xFF) - (center + 128), (unsigned >> 8) - (center + 128))
        store(uint16, codes, pair, LANES, pieces)
        while total((low | high) & 0xFF):
            pieces, low, high = _take_piece(low, high)
            store(int32, entries, 0, LANES, (lane_numbers() + pair) << 16 | pieces)
            for lane in range(LANES):
                if read(uint16, entries, 2 * lane):
                    write(int32, remainders, count, read(int32, entries, lane))
                    count += 1
    return count


@inline
def remainder(remainders: int, index: int) -> tuple[int, int]:
    """The number of its quad, and a quad that holds it beside zeros."""
    pieces, pair = read(uint16, remainders, 2 * index), read(uint16, remainders, 2 * index + 1)
    return pair >> 1, pieces << 16 * (pair & 1)
