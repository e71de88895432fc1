"""Arrays and comparisons that the formats' tests share."""

import ml_dtypes
import numpy as np


def distinct(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape) * 40, np.float32).astype(dtype)


def awkward():
    """Arrays whose bytes in memory are not the bytes that a file should hold, and sizes at the edges."""
    base = distinct(4, 6)
    return {
        "plain": base,
        "shared": base,
        "transposed": base.T,
        "stepped": base[::-1, 1::2],
        "big_endian": base.astype(">f4"),
        "empty": np.zeros((0, 3), np.float32),
        "scalar": np.array(7, np.int32),
        "bfloat16": base.astype(ml_dtypes.bfloat16),
        "flags": base > 0,
    }


def assert_same(found, expected):
    """Two trees are equal in their containers, and in each array's dtype, shape and bits."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "dtype"):
        found, expected = np.asarray(found), np.asarray(expected)
        assert (found.dtype.name, found.shape) == (expected.dtype.name, expected.shape)
        assert found.tobytes() == expected.astype(found.dtype).tobytes()
    else:
        assert (type(found), found) == (type(expected), expected)
