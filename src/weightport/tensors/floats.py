"""Kernels between number formats, on carrier arrays. Those for bfloat16 need no ml_dtypes, which is slow to import."""

from functools import cache

import numpy as np

from weightport.core.dtypes import DTYPES, DType
from weightport.core.errors import CastError
from weightport.core.scratch import scratch

_BFLOAT16, _FLOAT16, _FLOAT32 = DTYPES["bfloat16"], DTYPES["float16"], DTYPES["float32"]
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


def widen(values: np.ndarray, type: DType) -> np.ndarray:
    """Carrier values as a type that NumPy computes with quickly, exactly."""
    if type.kind == "float" and type.itemsize <= 2:
        wide = np.empty(values.size, np.float32)
        convert(values.reshape(-1), type, wide, _FLOAT32)
        return wide.reshape(values.shape)
    return values if type.is_native else values.view(type.numpy).astype(np.int8)


def convert(values: np.ndarray, source: DType, out: np.ndarray, target: DType) -> np.ndarray:
    """Convert 1-D arrays to a float or complex type. What does not fit becomes infinity or NaN.

    Returns the results among which to look for those: all of `out`, or the few that may not have fitted.
    """
    if target == _FLOAT16 and source in (_BFLOAT16, _FLOAT32):
        return _to_float16(values, source, out)
    _convert_plainly(values, source, out, target)
    return out


def _convert_plainly(values: np.ndarray, source: DType, out: np.ndarray, target: DType) -> None:
    if source.itemsize <= 2 and (source, target) != (_BFLOAT16, _FLOAT32):
        with scratch(values.shape, np.intp) as indices:
            indices[...] = values.view(f"u{source.itemsize}")
            _table(source, target).take(indices, out=out, mode="wrap")
    else:
        _compute(values, source, out, target)


@cache
def _table(source: DType, target: DType) -> np.ndarray:
    """The result for every bit pattern of a narrow type."""
    patterns = np.arange(256**source.itemsize, dtype=f"u{source.itemsize}").view(source.carrier)
    table = np.empty(patterns.size, target.carrier)
    with np.errstate(all="ignore"):
        _compute(patterns, source, table, target)
    return table


def _compute(values: np.ndarray, source: DType, out: np.ndarray, target: DType) -> None:
    if source == _BFLOAT16:
        wide = out if target == _FLOAT32 else np.empty(values.shape, np.float32)
        np.left_shift(values, 16, out=wide.view(np.uint32), dtype=np.uint32)
        if wide is out:
            return
        values = wide
    elif not source.is_native:
        values = values.view(source.numpy).astype(np.float32)
    if target.is_native and target.itemsize > 2:
        out[...] = values
        return
    # Through float32 also from float64, to round as torch does.
    values = values.astype(np.float32, copy=False)
    if target == _BFLOAT16:
        _to_bfloat16(values, out)
    elif target.name.startswith(("float4", "float6")):
        raise CastError(f"{target} has no way to show an overflow, so values are not cast to it. Quantize them first.")
    else:
        out.view(target.numpy)[...] = values


def _to_bfloat16(values: np.ndarray, out: np.ndarray) -> None:
    _round_off(values.view(np.uint32), 16, out)
    if np.isnan(values.max()):  # Rounding can carry a NaN's payload into its exponent or its sign.
        out[np.isnan(values)] = 0x7FC0


def _to_float16(values: np.ndarray, source: DType, out: np.ndarray) -> np.ndarray:
    """Move the bits of values well inside float16's range, which vectorizes, and look only at the few others."""
    bits = out.view(np.uint16)
    with scratch((2, values.size), np.uint16) as (top, work):
        if source == _BFLOAT16:
            top = values
            np.multiply(top, 8, out=bits)  # NumPy shifts 16-bit integers at half the speed.
        else:
            np.right_shift(values.view(np.uint32), 16, out=top, casting="unsafe")
            _round_off(values.view(np.uint32), 13, bits)
        bits -= (127 - 15 << 10) & 0xFFFF  # The exponents' biases differ.
        bits |= np.bitwise_and(top, 0x8000, out=work)
        np.add(top, top, out=work)  # Now the exponent is the high byte.
        work -= 127 - 14 << 8
        is_other = work >= 29 << 8  # Zero, subnormal, or in the top binade, where rounding may overflow.
    # Past this share of others the plain way is quicker: a table for bfloat16, NumPy's slow cast for float32.
    if np.count_nonzero(is_other) > values.size // (50 if source == _BFLOAT16 else 4):
        _convert_plainly(values, source, out, _FLOAT16)
        return out
    others = is_other.nonzero()[0]
    results = np.empty(others.size, out.dtype)
    _convert_plainly(values[others], source, results, _FLOAT16)
    out[others] = results
    return results


def _round_off(bits: np.ndarray, count: int, out: np.ndarray) -> None:
    """Drop the lowest `count` bits, rounding to nearest even."""
    with scratch(bits.shape, np.uint32) as rounded:
        np.right_shift(bits, count, out=rounded)
        rounded &= 1
        rounded += (1 << count - 1) - 1
        rounded += bits
        rounded >>= count
        out[...] = rounded


def any_special(values: np.ndarray, type: DType) -> bool:
    """Whether a non-empty carrier array of floats holds an infinity or a NaN."""
    if infinity := _INFINITY_BITS.get(type.name):
        return bool(values.view(np.int16).max() >= infinity or values.view(np.uint16).max() >= infinity | 0x8000)
    return not np.isfinite(widen(values, type)).all()


@cache
def finite_range(type: DType) -> tuple[float, float]:
    if type.itemsize > 2:
        return float(np.finfo(type.numpy).min), float(np.finfo(type.numpy).max)
    values = _table(type, _FLOAT32)
    finite = values[np.isfinite(values)]
    return float(finite.min()), float(finite.max())
