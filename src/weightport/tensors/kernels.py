"""Copies between strided arrays that respect the cache."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

import numpy as np

from weightport.core.scratch import scratch
from weightport.tensors.regions import Shape

BAND_ROWS = 128  # Rows transposed at once: their current cache lines fit in L1.
SMALL_BYTES = 1 << 16
_SHORT_AXIS = 12
_CACHE_LINE = 64


def copy(out: np.ndarray, source: np.ndarray) -> None:
    """`out[...] = source`, several times as fast where the two are laid out in different orders."""
    if out.nbytes <= SMALL_BYTES:
        out[...] = source
        return
    axis = fastest_axis(out)
    if axis == fastest_axis(source):
        out[...] = source
        return
    order = sorted(range(out.ndim), key=lambda other: (other != axis, -abs(source.strides[other])))
    out, source = out.transpose(order), source.transpose(order)
    if len(out) <= _SHORT_AXIS:
        # NumPy's inner loop would run along this axis, and spend its time starting and stopping.
        for index in range(len(out)):
            copy(out[index], source[index])
        return
    for start in range(0, len(out), BAND_ROWS):
        _copy_band(out[start : start + BAND_ROWS], source[start : start + BAND_ROWS])


def _copy_band(out: np.ndarray, source: np.ndarray) -> None:
    if source.strides[0] % (4 * _CACHE_LINE):
        out[...] = source
        return
    # Rows a power of two apart compete for the same cache sets; rows an odd number of lines apart do not.
    width = source[0].size
    lines = -(-width * source.itemsize // _CACHE_LINE) | 1
    with scratch((len(source), lines * _CACHE_LINE // source.itemsize), source.dtype) as rows:
        padded = rows[:, :width].reshape(source.shape)
        padded[...] = source
        out[...] = padded


def fastest_axis(array: np.ndarray) -> int:
    """The axis along which neighbours lie closest in memory."""
    return min(range(array.ndim), key=lambda axis: (array.shape[axis] == 1, abs(array.strides[axis])))


def reshaped_view(array: np.ndarray, shape: Shape) -> np.ndarray | None:
    """`array` under another shape, if that takes no copy."""
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return None


def parts(array: np.ndarray, counts: Iterable[int]) -> list[memoryview]:
    """The memory of a 1-D array, cut into runs of these many elements."""
    data, itemsize = as_bytes(array), array.itemsize
    return [data[start * itemsize : stop * itemsize] for start, stop in pairwise(accumulate(counts, initial=0))]


def as_bytes(array: np.ndarray) -> memoryview:
    """The memory of a C-contiguous array that is not empty."""
    return array.data.cast("B")
