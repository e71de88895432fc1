"""A hash of which values an array holds, whatever their order. The hashes of the parts add up to that of the whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from weightport.comparison.arrays.layouts import windows

BULK = 0.9
"""A part that holds this share of a table is that table, less a few rows for padding."""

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


def parts_among(array: np.ndarray, wanted: Iterable[ValueHash], dtype: np.dtype[Any]) -> Iterator[ValueHash]:
    """Those of the wanted hashes that belong to a part of a fused, stacked or longer array."""
    totals: dict[int, set[int]] = defaultdict(set)
    for part in wanted:
        if part.size < array.size and any(part.size * length % array.size == 0 for length in array.shape):
            totals[part.size].add(part.total)
    if not totals:
        return
    hashes = _hashes(array, dtype)
    for axis, length in enumerate(array.shape):
        slice_size = array.size // length
        if sizes := [size for size in totals if size % slice_size == 0]:
            slices = hashes.sum(axis=tuple(other for other in range(array.ndim) if other != axis), dtype=np.uint32)
            for size in sizes:
                found = totals[size].intersection(_sums_of_parts(slices, size // slice_size))
                yield from (ValueHash(size, total) for total in found)


def _sums_of_parts(slices: np.ndarray, width: int) -> Iterator[int]:
    """The sums of `width` slices in each place where a part of a fused array may lie, or the bulk of a table."""
    for groups, starts in _starts_by_groups(len(slices), width).items():
        running = np.zeros(len(slices) // groups + 1, np.uint32)
        slices.reshape(groups, -1).sum(axis=0, dtype=np.uint32).cumsum(out=running[1:])
        yield from (running[starts + width // groups] - running[starts]).tolist()


@lru_cache(maxsize=256)
def _starts_by_groups(length: int, width: int) -> dict[int, np.ndarray]:
    starts: dict[int, list[int]] = defaultdict(list)
    for window in windows(length, width, grouped=True):
        starts[window.groups].append(window.start)
    if width >= BULK * length:
        starts[1] = list(range(length - width + 1))
    return {groups: np.array(places) for groups, places in starts.items()}


def _hashes(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    with np.errstate(all="ignore"):
        bits = values.astype(dtype, copy=False).view(f"u{dtype.itemsize}")
    mixed = np.multiply(bits, np.uint32(0x9E3779B1), dtype=np.uint32)
    mixed ^= mixed >> 15
    return mixed
