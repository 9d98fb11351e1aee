"""CRC-32 checksums that threads compute separately for the chunks of a file."""

import zlib
from functools import lru_cache
from typing import Any, NamedTuple

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # the polynomial 1, as a CRC stores its coefficients in reverse order


class Checksum(NamedTuple):
    crc: int = 0
    byte_count: int = 0

    @classmethod
    def from_bytes(cls, data: Any) -> "Checksum":
        return cls(zlib.crc32(data), len(data))

    def concatenate(self, suffix: "Checksum") -> "Checksum":
        """Return the checksum of these bytes followed by `suffix`, as zlib's crc32_combine does."""
        shifted = _multiply_polynomials(self.crc, _compute_shift(suffix.byte_count))
        return Checksum(shifted ^ suffix.crc, self.byte_count + suffix.byte_count)


def _multiply_polynomials(left: int, right: int) -> int:
    product = 0
    for degree in range(32):
        if left & _ONE >> degree:
            product ^= right
        right = right >> 1 ^ _POLYNOMIAL * (right & 1)
    return product


@lru_cache
def _compute_shift(byte_count: int) -> int:
    """Return x to the power of 8·`byte_count`, modulo the CRC's polynomial."""
    if byte_count < 2:
        return _ONE >> 8 * byte_count
    half = _compute_shift(byte_count // 2)
    return _multiply_polynomials(_multiply_polynomials(half, half), _compute_shift(byte_count % 2))
