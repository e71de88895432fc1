"""A hash of which values an array holds, whatever their order. The hashes of the parts add up to that of the whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from weightport.comparison.arrays.layouts import windows

_CHUNK = 1 << 16
_MODULUS = 1 << 32
_FLOAT32 = np.dtype(np.float32)


class ValueHash(NamedTuple):
    size: int
    total: int

    @classmethod
    def of(cls, array: np.ndarray, dtype: np.dtype[Any] = _FLOAT32) -> ValueHash:
        """Hash the values as they are after rounding to `dtype`."""
        flat = array.ravel(order="K")
        chunks = (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))
        return cls(flat.size, sum(int(_hashes(chunk, dtype).sum(dtype=np.uint32)) for chunk in chunks) % _MODULUS)

    @classmethod
    def joined(cls, parts: Iterable[ValueHash]) -> ValueHash:
        sizes, totals = zip(*parts, strict=True)
        return cls(sum(sizes), sum(totals) % _MODULUS)


def hashes_of_parts(array: np.ndarray, sizes: Iterable[int], dtype: np.dtype[Any]) -> Iterator[ValueHash]:
    """The hash of each part of a fused or stacked array that has one of the given sizes."""
    hashes = _hashes(array, dtype)
    for axis, length in enumerate(array.shape):
        slice_size = array.size // length
        widths = [size // slice_size for size in sizes if size < array.size and size % slice_size == 0]
        if not widths:
            continue
        others = tuple(other for other in range(array.ndim) if other != axis)
        slices = hashes.sum(axis=others, dtype=np.uint32)
        for width in widths:
            for window in windows(length, width, grouped=True):
                yield ValueHash(width * slice_size, int(window.apply(slices).sum(dtype=np.uint32)))


def _hashes(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    with np.errstate(all="ignore"):
        bits = values.astype(dtype, copy=False).view(f"u{dtype.itemsize}")
    mixed = np.multiply(bits, np.uint32(0x9E3779B1), dtype=np.uint32)
    mixed ^= mixed >> 15
    return mixed
