"""`weightport.diff`."""

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, Unpack

import numpy as np

from weightport.core.collection import collector_paused
from weightport.core.dtypes import DType
from weightport.core.errors import WeightportError
from weightport.core.names import listing, printable
from weightport.sources.open import OpenOptions, borrow
from weightport.tensors import floats
from weightport.tensors.scanning import differ, scan
from weightport.tensors.tensor import Tensor
from weightport.transfer.preparing import prepare

_PIECE = 1 << 16
_LINES = 20


@dataclass(frozen=True)
class Difference:
    """How one tensor differs. `a` and `b` are None where it is missing."""

    name: str
    kind: Literal["missing", "shape", "dtype", "values"]
    a: Tensor | None
    b: Tensor | None
    max_error: float | None = None
    """The largest absolute difference, if the shapes agree; infinite where only one side is NaN."""
    count: int = 0
    """How many elements differ by more than the tolerance."""

    def __str__(self) -> str:
        if self.a is None or self.b is None:
            return f"{printable(self.name)}: only in the {'first' if self.a else 'second'}"
        if self.kind == "shape":
            return f"{printable(self.name)}: shape {list(self.a.shape)} against {list(self.b.shape)}"
        facts = [f"dtype {self.a.type} against {self.b.type}"] * (self.a.type != self.b.type)
        if self.count and self.max_error is None:
            facts.append(f"{self.count:,} stored bytes differ")
        elif self.count:
            facts.append(f"{self.count:,} of {self.a.size:,} values differ, largest error {self.max_error:.3g}")
        return f"{printable(self.name)}: {', '.join(facts)}"


@dataclass(frozen=True, repr=False)
class Diff:
    """The tensors that differ, by name. Falsy if there is any."""

    differences: Mapping[str, Difference]
    compared: int

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"All {self.compared:,} tensors agree."
        found = self.differences.values()
        lines = [f"{len(found):,} of {self.compared:,} tensors differ."]
        if names := [each.name for each in found if each.b is None]:
            lines += ["Missing from the second:", listing(names, _LINES)]
        if names := [each.name for each in found if each.a is None]:
            lines += ["Missing from the first:", listing(names, _LINES)]
        changed = sorted((each for each in found if each.kind != "missing"), key=_severity)
        lines += map(str, changed[:_LINES])
        return "\n".join(lines + [f"and {len(changed) - _LINES:,} more"] * (len(changed) > _LINES))

    __repr__ = __str__


def _severity(difference: Difference) -> float:
    return -math.inf if difference.max_error is None else -difference.max_error


@collector_paused()
def diff(
    a: Any,
    b: Any,
    recipe: Any = None,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    params: Mapping[str, Any] | None = None,
    config: Any = None,
    **options: Unpack[OpenOptions],
) -> Diff:
    """Compare two sources tensor by tensor, after applying `recipe` to the first.

    Dtypes and values must be equal (NaN equals NaN). With `atol` or `rtol`, dtypes may differ, and values by
    `atol + rtol * abs(b)`.
    """
    if not all(bound is None or (isinstance(bound, Real) and float(bound) >= 0) for bound in (atol, rtol)):
        raise WeightportError("atol and rtol must be numbers, zero or more.")
    exact = atol is None and rtol is None
    with borrow(a, **options) as opened, borrow(b, **options) as second:
        first = prepare(opened, recipe=recipe, params=params, config=config).checkpoint
        ours, theirs = dict(first.items()), dict(second.items())
        pairs = {name: (tensor, theirs[name]) for name, tensor in ours.items() if name in theirs}
        errors = _errors({name: pair for name, pair in pairs.items() if _comparable(*pair)}, atol or 0, rtol or 0)
    differences = {}
    names = ours | theirs
    for name in names:
        one, other = ours.get(name), theirs.get(name)
        max_error, count = errors.get(name, (0.0, 0))
        if one is None or other is None:
            differences[name] = Difference(name, "missing", one, other)
        elif one.shape != other.shape:
            differences[name] = Difference(name, "shape", one, other)
        elif not _comparable(one, other):
            differences[name] = Difference(name, "dtype", one, other)
        elif (retyped := exact and one.type != other.type) or count:
            error = None if one.raw is not one else max_error
            differences[name] = Difference(name, "dtype" if retyped else "values", one, other, error, count)
    return Diff(differences, len(names))


def _comparable(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.type == b.type or "packed" not in (a.type.kind, b.type.kind))


def _errors(pairs: Mapping[str, tuple[Tensor, Tensor]], atol: float, rtol: float) -> dict[str, tuple[float, int]]:
    """The largest error and the number of elements out of tolerance, for the pairs whose bytes differ."""
    names = list(pairs)
    rows = [(a.raw, b.raw if b.raw is b else b.raw.reshape(a.raw.shape)) for a, b in pairs.values()]
    errors: dict[str, tuple[float, int]] = {}
    lock = threading.Lock()

    def measure(index: int, a: np.ndarray, b: np.ndarray) -> None:
        name, types = names[index], (rows[index][0].type, rows[index][1].type)
        if a.size <= _PIECE and types[0] == types[1] and a.tobytes() == b.tobytes():
            return
        tolerance = (0, 0) if pairs[name][0].type.kind == "packed" else (atol, rtol)
        for start in range(0, a.size, _PIECE):
            error, count = _piece_error(a[start : start + _PIECE], b[start : start + _PIECE], types, *tolerance)
            with lock:
                before = errors.get(name, (0.0, 0))
                errors[name] = (max(before[0], error), before[1] + count)

    scan(rows, differ, measure)
    return errors


def _piece_error(
    a: np.ndarray, b: np.ndarray, types: tuple[DType, DType], atol: float, rtol: float
) -> tuple[float, int]:
    with np.errstate(all="ignore"):
        a, b = floats.widen(a, types[0]), floats.widen(b, types[1])
        unequal = (a != b) & ((a == a) | (b == b))
        # Python's integers, because float64 cannot tell large neighbours apart.
        large = all(side.dtype.kind in "iu" for side in (a, b)) and max(a.itemsize, b.itemsize) == 8
        wide = object if large else np.result_type(a, b, np.float64)
        a, b = a[unequal].astype(wide), b[unequal].astype(wide)
        error = np.nan_to_num(np.abs(a - b).astype(np.float64), nan=np.inf, posinf=np.inf)
        allowed = np.isfinite(error) & (error <= atol + rtol * np.abs(b).astype(np.float64))
    return float(error.max(initial=0)), error.size - int(np.count_nonzero(allowed))
