"""Working memory that each thread reuses, because first touching a fresh page costs more than copying it."""

import threading
from math import prod

import numpy as np


class _Pool(threading.local):
    def __init__(self) -> None:
        self.free: list[np.ndarray] = []


_pool = _Pool()


class scratch:
    """`with scratch(shape, dtype) as array`: an uninitialized array, valid inside the block."""

    __slots__ = ("_array", "_buffer")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype | type = np.uint8) -> None:
        size = prod(shape) * np.dtype(dtype).itemsize
        buffer = _pool.free.pop() if _pool.free else None
        self._buffer = aligned_empty((size,), np.dtype(np.uint8)) if buffer is None or buffer.size < size else buffer
        self._array: np.ndarray = np.ndarray(shape, dtype, self._buffer)

    def __enter__(self) -> np.ndarray:
        return self._array

    def __exit__(self, *_: object) -> None:
        _pool.free.append(self._buffer)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype, alignment: int = 64) -> np.ndarray:
    """A new array on a cache line: JAX adopts those without a copy, and some processors copy into them faster."""
    buffer = np.empty(prod(shape) * dtype.itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=-buffer.__array_interface__["data"][0] % alignment)
