"""Kernels between number formats, on carrier arrays. Those for bfloat16 need no ml_dtypes, which is slow to import."""

from functools import cache

import numpy as np

from weightport.core.dtypes import DTYPES, DType
from weightport.core.errors import CastError
from weightport.core.scratch import scratch

_BFLOAT16, _FLOAT32 = DTYPES["bfloat16"], DTYPES["float32"]
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


def widen(values: np.ndarray, type: DType) -> np.ndarray:
    """Carrier values as a type that NumPy computes with quickly, exactly."""
    if type.kind == "float" and type.itemsize <= 2:
        wide = np.empty(values.size, np.float32)
        convert(values.reshape(-1), type, wide, _FLOAT32)
        return wide.reshape(values.shape)
    return values if type.is_native else values.view(type.numpy).astype(np.int8)


def convert(values: np.ndarray, source: DType, out: np.ndarray, target: DType) -> None:
    """Convert 1-D arrays to a float or complex type. What does not fit becomes infinity or NaN."""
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
    bits = values.view(np.uint32)
    with scratch(bits.shape, np.uint32) as rounded:
        np.right_shift(bits, 16, out=rounded)
        rounded &= 1
        rounded += 0x7FFF
        rounded += bits
        rounded >>= 16
        out[...] = rounded
    if np.isnan(values.max()):  # Rounding can carry a NaN's payload into its exponent or its sign.
        out[np.isnan(values)] = 0x7FC0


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
