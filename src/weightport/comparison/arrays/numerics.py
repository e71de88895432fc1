"""How far apart two arrays are, and how far apart rounding alone puts them."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from weightport.core.dtypes import dtype_of

UNRELATED = 1.0
"""The error given to arrays that can't be laid over each other, and to integers that differ."""
RELATED = 0.5
"""Under this error, two arrays are too alike for chance."""

# Additive masks spell "never" as -1e9, as the dtype's lowest value or as -inf.
_NEVER = -1e8
HALF_PRECISIONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
SINGLE = 2.0**-23


def is_float(array: Any) -> bool:
    return _is_float(array.dtype)


@cache
def _is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


def is_mask(array: np.ndarray) -> bool:
    """Whether the array holds nothing but 0 and 1, or 0 and a very negative number."""
    low, high = array.min(), array.max()
    return bool(high in (0, 1) and (low in (0, 1) or low < -1000) and ((array == low) | (array == high)).all())


def spacing(dtype: np.dtype[Any]) -> float:
    """The gap between 1 and the next number. Everything finer than half precision counts as float32."""
    return HALF_PRECISIONS.get(dtype.name, SINGLE)


def single(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32, copy=False)


def double(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64, copy=False)


def relative_error(first: np.ndarray, second: np.ndarray) -> float:
    """The length of the difference over the length of the longer array. A NaN on either side makes it infinite."""
    if not is_float(first) and not is_float(second):
        return 0.0 if np.array_equal(first, second) else UNRELATED
    with np.errstate(all="ignore"):
        first, second = single(first).ravel(), single(second).ravel()
        if not 1e-20 < max(first @ first, second @ second) < _NEVER**2:
            first, second = _without_masks(double(first), double(second))
        difference = first - second
        error = float(np.sqrt((difference @ difference) / max(first @ first, second @ second, 1e-300)))
    return error if np.isfinite(error) else np.inf


def _without_masks(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    agreed = ((first < _NEVER) & (second < _NEVER)) | (np.isinf(first) & (first == second))
    return first[~agreed], second[~agreed]


def rounded(array: np.ndarray, dtype: str) -> np.ndarray:
    """The float32 values that are left after a round trip through a half-precision dtype."""
    with np.errstate(all="ignore"):
        return single(array.astype(dtype_of(dtype).numpy))
