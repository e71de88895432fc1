"""Weights that torch stores in two pieces and that ports store as one: weight norm, and a recurrent layer's biases."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from weightport.comparison.arrays.layouts import align
from weightport.comparison.arrays.numerics import double, spacing
from weightport.comparison.pairing.runs import Run
from weightport.comparison.pairing.weights import WeightIndex
from weightport.tracing import Call, Weight


def _weight_norm(length: np.ndarray, direction: np.ndarray) -> np.ndarray:
    kept = [axis for axis, size in enumerate(length.shape) if size > 1]
    others = tuple(axis for axis in range(direction.ndim) if axis not in kept)
    return length * direction / np.sqrt(np.square(direction).sum(others, keepdims=True))


# The end of the first piece's name, of the second's and of the whole's, and how the pieces make the whole.
_PIECES: tuple[tuple[str, str, str, Callable[[np.ndarray, np.ndarray], np.ndarray]], ...] = (
    (r"parametrizations\.(\w+)\.original0$", r"parametrizations.\1.original1", r"\1", _weight_norm),
    (r"weight_g$", "weight_v", "weight", _weight_norm),
    (r"bias_ih(\w*)$", r"bias_hh\1", r"bias_ih\1 + bias_hh\1", np.add),
)


def join_pieces(index: WeightIndex, other: WeightIndex) -> Run:
    """The run with one weight in place of each such pair, unless the other run holds the pair as it is."""
    trace = index.run.trace
    unmatched = {weight.name for weight in index.orphans(other) if not weight.index}
    weights, wholes = dict(trace.weights), {}
    for first in sorted(unmatched):
        for ending, second_ending, whole_ending, join in _PIECES:
            second, whole = (re.sub(ending, new, first) for new in (second_ending, whole_ending))
            if second == first or second not in weights or not _fits(weights[first].shape, weights[second].shape):
                continue
            pieces = [np.asarray(weights.pop(name)) for name in (first, second)]
            weights[whole] = _as_rounded_by(other, index, join(*map(double, pieces))).astype(pieces[1].dtype)
            wholes[first] = wholes[second] = whole
    if not wholes:
        return index.run
    return Run(replace(trace, calls=tuple(_with_wholes(call, wholes) for call in trace.calls), weights=weights))


def _fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    return len(shape) in (0, len(whole)) and all(size in (1, full) for size, full in zip(shape, whole, strict=False))


def _as_rounded_by(other: WeightIndex, index: WeightIndex, values: np.ndarray) -> np.ndarray:
    """The other run's version of the values, if they differ by no more than the rounding of the formula."""
    tolerance = 4 * spacing(index.dtype)
    for weight, digest in other.hashes.items():
        if digest.size == values.size and digest not in index.holders:
            found = align(other.run.read(weight), values)
            if found and found.estimate <= 2 * tolerance and found.error <= tolerance:
                return found.layout.apply(found.source)
    return values


def _with_wholes(call: Call, wholes: dict[str, str]) -> Call:
    kept = {local: weight for local, weight in call.weights.items() if weight.name not in wholes}
    joined = (wholes[weight.name] for weight in call.weights.values() if weight.name in wholes)
    return replace(call, weights=kept | {name: Weight(name) for name in joined})
