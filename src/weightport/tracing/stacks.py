"""Finds which layer of a stack a call used."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from weightport.tracing.recording import Fingerprint
from weightport.tracing.traces import Weight

Index = tuple[int | None, ...]


def family(path: str) -> str:
    """The same for all the numbered repeats of a module."""
    return re.sub(r"\d+", "*", path)


class Stacks:
    """Finds a slice in a stacked weight by its content, since a scan can run in any order and along any axis."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights = weights
        self._tables: dict[tuple[Any, ...], dict[Fingerprint, list[Index]]] = {}
        self._uses: Counter[tuple[str, Index]] = Counter()

    def matches(self, name: str, part: Fingerprint) -> list[Index]:
        """Every place where the weight holds `part`, allowing for a cast on the way to the module."""
        key = (name, part.shape, part.dtype)
        if key not in self._tables:
            stored = np.asarray(self._weights[name]).astype(part.dtype, copy=False)
            table = self._tables[key] = {}
            for index in _slices(stored.shape, part.shape):
                table.setdefault(Fingerprint.of(np.asarray(Weight(name, index).select(stored))), []).append(index)
        return self._tables[key].get(part, [])

    def locate(self, parts: Mapping[str, Fingerprint]) -> dict[str, Index]:
        """Where the weights of one layer lie. Slices that content can't tell apart are taken in turn."""
        options = {
            name: self.matches(name, part) or list(_slices(self._weights[name].shape, part.shape)) or [()]
            for name, part in parts.items()
        }
        # One kernel settles it for the zeros and ones of a fresh model.
        agreed = set.intersection(*map(set, options.values())) if options else set()
        return {name: self._next(name, [i for i in found if i in agreed] or found) for name, found in options.items()}

    def _next(self, name: str, candidates: list[Index]) -> Index:
        turn = self._uses[name, candidates[0]]
        self._uses[name, candidates[0]] += 1
        return candidates[turn % len(candidates)]


def is_slice(part: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    return len(part) < len(whole) and next(_slices(whole, part), None) is not None


def _slices(whole: tuple[int, ...], part: tuple[int, ...]) -> Iterator[Index]:
    """The index of every slice of the shape `part`, along whichever axes give that shape."""
    for axes in combinations(range(len(whole)), max(len(whole) - len(part), 0)):
        if tuple(size for axis, size in enumerate(whole) if axis not in axes) == part:
            for position in np.ndindex(*(whole[axis] for axis in axes)):
                positions = dict(zip(axes, position, strict=True))
                yield tuple(positions.get(axis) for axis in range(max(axes, default=-1) + 1))
