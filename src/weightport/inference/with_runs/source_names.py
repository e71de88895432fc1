"""Finds the reference's weights in the source, whose names may differ: libraries rename tensors as they load them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from weightport.inference.layers import naming
from weightport.tensors.tensor import Tensor
from weightport.tracing import Trace

_SAMPLES = 64
_ROUNDING = 0.01
"""The reference may hold the source's values in another dtype."""


def source_names(reference: Trace, source: Mapping[str, Tensor]) -> dict[str, str]:
    """The source's name for each weight of the reference that it holds."""
    used = dict.fromkeys(weight.name for call in reference.calls for weight in call.weights.values())
    shapes = {name: tuple(np.shape(values)) for name, values in reference.weights.items()}
    names = {
        name: name for name in used if name in source and shapes.get(name, source[name].shape) == source[name].shape
    }
    alike: dict[tuple[int, ...], list[str]] = {}
    for name, tensor in source.items():
        alike.setdefault(tensor.shape, []).append(name)
    samples: dict[tuple[int, ...], np.ndarray] = {}
    taken = set(names.values())
    for name in (name for name in used if name not in names):
        shape = shapes.get(name)
        candidates = [other for other in source if _ends_alike(name, other)] if shape is None else []
        if shape in alike:
            if shape not in samples:
                samples[shape] = np.stack([_sample(source[other]) for other in alike[shape]])
            candidates = [alike[shape][row] for row in _equal_rows(samples[shape], _sample(reference.weights[name]))]
            # A source that was trained further has other values under much the same names.
            candidates = candidates or [other for other in alike[shape] if _ends_alike(name, other)]
        if candidates:
            names[name] = max(candidates, key=lambda other: (other not in taken, *_resemblance(name, other)))
            taken.add(names[name])
    return names


def _sample(tensor: Tensor | np.ndarray) -> np.ndarray:
    """A few values from the middle, since the first row of a table is often zeros."""
    middle = tuple(length // 2 for length in tensor.shape[:1] if tensor.ndim > 1 and length)
    return np.asarray(tensor[middle] if middle else tensor).reshape(-1)[:_SAMPLES].astype(np.float64)


def _equal_rows(rows: np.ndarray, sample: np.ndarray) -> list[int]:
    """Those that are nearest to the sample, if only rounding sets them apart from it."""
    errors = np.nan_to_num(np.abs(rows - sample).sum(axis=1), nan=np.inf)
    return np.flatnonzero(errors == errors.min()).tolist() if errors.min() <= _ROUNDING * np.abs(sample).sum() else []


def _ends_alike(first: str, second: str) -> bool:
    return first.endswith(f".{second}") or second.endswith(f".{first}")


def _resemblance(first: str, second: str) -> tuple[bool, bool, float]:
    same_numbers = naming.NUMBER.findall(first) == naming.NUMBER.findall(second)
    same_role = naming.split_role(first)[1] == naming.split_role(second)[1]
    return same_numbers, same_role, naming.likeness(naming.meanings(first), naming.meanings(second))
