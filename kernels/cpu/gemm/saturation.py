"""Avoiding saturation in `vpmaddubsw`, which x86 without VNNI uses to multiply bytes.

It adds two products of an unsigned and a signed byte in int16. Whatever the unsigned bytes are, that fits if the
positive signed bytes sum to at most 128, and the negative ones to at least −128. Once centered on their mean, nearly
all pairs of a token's codes are that small. Any other pair is split into parts that are. The first part replaces the
pair, and the rest join the token's list of remainders, which are multiplied one by one. So the sums are exact.
"""

from numba import int8, int32, uint16

from ..simd.memory import load, read, scratch, store, write
from ..simd.runtime import inline
from ..simd.target import LANES
from ..simd.vectors import Vec, lane_ids, maximum, minimum, reduce_add, splat

# A pair that sums to 510 leaves three remainders, of four bytes each.
REMAINDER_BYTES_PER_CODE = 6


@inline
def sum_of_codes(codes: int, K: int) -> int:
    sums = splat(0)
    for k in range(0, K, LANES):
        sums = sums + load(int8, codes, k, K - k)
    return reduce_add(sums)


@inline
def _split_off(low: Vec, high: Vec) -> tuple[Vec, Vec, Vec]:
    """Split each pair into its largest safe part, packed as two bytes, and the two values that are left."""
    low_part = minimum(maximum(low, -128), 127)
    high_part = minimum(maximum(high, maximum(-128 - low_part, -128)), minimum(128 - low_part, 127))
    return (low_part & 0xFF) | (high_part & 0xFF) << 8, low - low_part, high - high_part


@inline
def split_pairs(codes: int, length: int, center: int, remainders: int) -> int:
    """Center full vectors of codes and keep each pair's first part in place. Returns the number of remainders."""
    count, entries = 0, scratch(LANES)
    for pair in range(0, length // 2, LANES):
        unsigned = load(uint16, codes, pair, LANES) ^ 0x8080
        parts, low, high = _split_off((unsigned & 0xFF) - (center + 128), (unsigned >> 8) - (center + 128))
        store(uint16, codes, pair, LANES, parts)
        while reduce_add((low | high) & 0xFF):
            parts, low, high = _split_off(low, high)
            store(int32, entries, 0, LANES, (lane_ids() + pair) << 16 | parts)
            for lane in range(LANES):
                if read(uint16, entries, 2 * lane):
                    write(int32, remainders, count, read(int32, entries, lane))
                    count += 1
    return count


@inline
def remainder(remainders: int, index: int) -> tuple[int, int]:
    """A remainder's dword index along K, and a dword that holds it with zeros in the other pair."""
    parts, pair = read(uint16, remainders, 2 * index), read(uint16, remainders, 2 * index + 1)
    return pair >> 1, parts << 16 * (pair & 1)
