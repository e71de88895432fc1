"""CRC-32C, which guards TensorFlow's tensors and Orbax's indexes."""

from collections.abc import Sequence
from functools import cache, lru_cache
from types import ModuleType

from weightport.core.optional import require
from weightport.storage.checksums import CHUNK_BYTES, Crc32Checksum

_POLYNOMIAL = 0x82F63B78
_ONE = 1 << 31  # Polynomials are written with the lowest power in the highest bit.


@cache
def _library() -> ModuleType:
    return require("google_crc32c", extra="tensorflow", purpose="A TensorFlow or Orbax checkpoint")


def crc32c(data: memoryview) -> int:
    return _library().value(data)


def join_crc32c(chunk_crcs: Sequence[int], size: int) -> int:
    """The CRC of `size` bytes, from those of their chunks: each further byte multiplies a CRC by x**8."""
    crc = chunk_crcs[0] if chunk_crcs else 0
    for index in range(1, len(chunk_crcs)):
        crc = _multiply(crc, _power(8 * min(CHUNK_BYTES, size - index * CHUNK_BYTES))) ^ chunk_crcs[index]
    return crc


def _multiply(left: int, right: int) -> int:
    product = 0
    for bit in range(32):
        if left & _ONE >> bit:
            product ^= right
        right = right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product


@lru_cache(1024)
def _power(exponent: int) -> int:
    if exponent < 32:
        return _ONE >> exponent
    half = _power(exponent // 2)
    return _multiply(_multiply(half, half), _power(exponent % 2))


class Crc32cChecksum(Crc32Checksum):
    __slots__ = ()
    digest = staticmethod(crc32c)
    join = staticmethod(join_crc32c)
