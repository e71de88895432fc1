"""An array of the port laid beside one of the reference, and the search for the most alike."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from weightport.comparison.arrays.layouts import Alignment, Layout, Window, align
from weightport.comparison.arrays.numerics import UNRELATED, is_float, relative_error, single
from weightport.comparison.pairing.runs import Use

_NEIGHBOURS = 48
_SHORTLIST = 4
_CHANNEL_MOVES = {(1, 2, 0), (2, 0, 1), (0, 2, 3, 1), (0, 3, 1, 2), (0, 2, 1)}


def overlay(first: np.ndarray, second: np.ndarray) -> Alignment | None:
    """Find the smaller array in the larger."""
    return align(first, second) if first.size >= second.size else align(second, first)


@dataclass(frozen=True, eq=False)
class Link:
    """An array of the port, the array of the reference that it may stand for, and how one lies in the other."""

    port: Use
    reference: Use
    alignment: Alignment | None
    """None if no layout leads from one shape to the other."""

    @classmethod
    def between(cls, port: Use, reference: Use) -> Link:
        return cls(port, reference, overlay(port.array, reference.array))

    @property
    def error(self) -> float:
        return self.alignment.error if self.alignment else UNRELATED

    @property
    def estimate(self) -> float:
        return self.alignment.estimate if self.alignment else np.inf

    @property
    def layout(self) -> Layout | None:
        return self.alignment.layout if self.alignment else None

    @property
    def is_whole(self) -> bool:
        return self.port.array.size == self.reference.array.size

    @property
    def covers_reference(self) -> bool:
        return self.alignment is not None and self.port.array.size >= self.reference.array.size

    @property
    def reference_part(self) -> Window | None:
        return self.layout.window if self.layout and not self.covers_reference else None

    @property
    def is_scrambled(self) -> bool:
        """Whether arrays of one shape match only with their values moved, and not as channels first and last would."""
        layout = self.layout
        if not layout or layout.source != layout.target or not (layout.transposes or layout.pairs):
            return False
        return bool(layout.pairs) or layout.axes not in _CHANNEL_MOVES

    def overlaid(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The port's values and the reference's, in the shape of the smaller."""
        if self.alignment is None:
            return None
        moved, fixed = single(self.alignment.layout.apply(self.alignment.source)), single(self.alignment.target)
        return (moved, fixed) if self.covers_reference else (fixed, moved)

    def is_reordered(self, tolerance: float) -> bool:
        """Whether the arrays, once sorted, are more alike than two draws from one distribution would be."""
        if not self.is_whole:
            return False
        error = relative_error(*(np.sort(single(use.array), axis=None) for use in (self.port, self.reference)))
        return error <= min(tolerance, self.error / 10, 0.3 / math.sqrt(self.port.array.size))


def closest(port: Use, candidates: Iterable[Use], good_enough: float = 0.0) -> Link | None:
    """The link to the candidate most like `port`. An earlier one keeps its place unless a later is clearly closer."""
    best, seen = None, set()
    for candidate in candidates:
        if id(candidate.array) in seen or is_float(candidate.array) != is_float(port.array):
            continue
        seen.add(id(candidate.array))
        link = Link.between(port, candidate)
        if best is None or link.estimate < 0.7 * best.estimate:
            best = link
        if best.estimate <= good_enough:
            break
    return best


def assemble(reference: np.ndarray, links: list[Link], reorder_pairs: bool) -> np.ndarray:
    """The reference's array, with the port's values wherever the links give them."""
    result = reference if not links or links[0].covers_reference else np.array(reference, np.float32)
    for link in links:
        if link.layout:
            layout = link.layout if reorder_pairs else replace(link.layout, pairs=None)
            if link.covers_reference:
                return layout.apply(link.port.array)
            layout.put(link.port.array, into=result)
    return result


class SimilarArrays:
    """Shortlists the arrays that may equal a given one in some layout, by statistics that no layout changes."""

    def __init__(self, values: Iterable[Use]) -> None:
        by_size = defaultdict(list)
        for use in values:
            by_size[use.array.size].append(use)
        self._by_size = {size: _SameSize(uses) for size, uses in by_size.items()}

    def like(self, use: Use, after: int) -> Iterable[Use]:
        """Arrays of the same size: those with the nearest statistics, and the next few after a time."""
        if group := self._by_size.get(use.array.size):
            yield from group.nearest(_moments(use.array))
            start = int(np.searchsorted(group.times, after, side="right"))
            yield from group.uses[start : start + _SHORTLIST]


class _SameSize:
    def __init__(self, uses: list[Use]) -> None:
        self.uses = uses
        self.times = np.array([use.time for use in uses])

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        moments = np.array([_moments(use.array) for use in self.uses])
        order = np.argsort(moments[:, 0], kind="stable")
        return order, moments[order], moments[order, 0]

    def nearest(self, wanted: np.ndarray) -> list[Use]:
        order, moments, keys = self._sorted
        middle = int(np.searchsorted(keys, wanted[0]))
        nearby = slice(max(0, middle - _NEIGHBOURS), middle + _NEIGHBOURS)
        ranks = np.argsort(np.abs(moments[nearby] - wanted).sum(axis=1), kind="stable")
        return [self.uses[index] for index in order[nearby][ranks[:_SHORTLIST]]]


def _moments(array: np.ndarray) -> np.ndarray:
    values = single(array).ravel()
    with np.errstate(all="ignore"):
        moments = [np.abs(values).mean(), values.mean(), np.sqrt(values @ values / values.size)]
    return np.nan_to_num(np.array(moments, np.float64), posinf=1e30, neginf=-1e30)
