"""The ways in which two programs may lay out the same numbers, and a search among them.

    >>> image = np.random.default_rng(0).normal(size=(1, 3, 4, 5))
    >>> found = align(image, image[0].transpose(1, 2, 0))
    >>> found.error, found.layout.describe()
    (0.0, 'axes in another order')

The search scores every layout on a small sample, so its cost barely depends on the size of the arrays.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise, permutations

import numpy as np

from weightport.comparison.arrays.numerics import RELATED, relative_error, single

Shape = tuple[int, ...]

_SAMPLES = 96
_LARGEST = 1e8
_MOST_AXES = 6
_MOST_OFFSETS = 128
_MOST_HEADS = 128
_HEAD_SIZES = range(4, 513, 2)


@dataclass(frozen=True)
class Window:
    """Part of one axis. With several groups (heads, say), the same part of each."""

    axis: int
    start: int
    stop: int
    groups: int = 1
    merges_earlier_axes: bool = False

    def apply(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self._grouped(array.shape))[:, self.start : self.stop]

    def locate(self, positions: np.ndarray, shape: Shape) -> np.ndarray:
        """Turn flat positions within the part into flat positions in the whole."""
        outer, length, inner = self._grouped(shape)
        group, offset, rest = np.unravel_index(positions, (outer, self.stop - self.start, inner))
        return (group * length + offset + self.start) * inner + rest

    def _grouped(self, shape: Shape) -> Shape:
        before, after = math.prod(shape[: self.axis]), math.prod(shape[self.axis + 1 :])
        if self.merges_earlier_axes:
            return 1, before * shape[self.axis], after
        return before * self.groups, shape[self.axis] // self.groups, after


@dataclass(frozen=True)
class Layout:
    """Reads an array of shape `target` out of one of shape `source`, by applying the other fields in order."""

    source: Shape
    target: Shape
    window: Window | None
    split: Shape
    axes: Shape
    pairs: tuple[int, int] | None = None
    """Each head is read as a matrix of this shape and transposed: (2, n) interleaves its halves, (n, 2) undoes that."""

    @property
    def transposes(self) -> bool:
        return self.axes != tuple(sorted(self.axes))

    def apply(self, array: np.ndarray) -> np.ndarray:
        part = self.window.apply(array) if self.window else array
        moved = part.reshape(self.split).transpose(self.axes)
        if self.pairs:
            moved = moved.reshape(-1, *self.pairs).swapaxes(1, 2)
        return moved.reshape(self.target)

    def put(self, values: np.ndarray, into: np.ndarray) -> None:
        """The inverse of `apply`: write an array of the target's shape to its places in one of the source's."""
        into.reshape(-1)[self.locate(np.arange(values.size))] = values.reshape(-1)

    def locate(self, positions: np.ndarray) -> np.ndarray:
        """The flat positions in the source that the given flat positions of the target come from."""
        if self.pairs:
            rows, columns = self.pairs
            head, within = np.divmod(positions, rows * columns)
            positions = head * rows * columns + within % rows * columns + within // rows
        if self.transposes:
            index = np.unravel_index(positions, [self.split[axis] for axis in self.axes])
            positions = np.ravel_multi_index([index[axis] for axis in np.argsort(self.axes)], self.split)
        return self.window.locate(positions, self.source) if self.window else positions

    def describe(self) -> str:
        notes = {
            "part of a larger array": self.window,
            "axes in another order": self.transposes,
            "rotary pairs in another order": self.pairs,
        }
        return ", ".join(note for note, applies in notes.items() if applies)


@dataclass(frozen=True, eq=False)
class Alignment:
    """The layout under which `source` is most like `target`."""

    source: np.ndarray
    target: np.ndarray
    layout: Layout
    estimate: float
    """The error on a sample, for ranking candidates without reading them."""

    @cached_property
    def error(self) -> float:
        return relative_error(self.layout.apply(self.source), self.target)


def align(source: np.ndarray, target: np.ndarray) -> Alignment | None:
    """Find `target` in `source`, which may be larger. None if no layout leads from one shape to the other.

    When no layout makes the arrays alike, the result has the most usual one.
    """
    candidates = layouts(source.shape, target.shape)
    if not candidates:
        return None
    in_source, in_target = _samples(source.shape, target.shape)
    errors = _row_errors(source.take(in_source), target.take(in_target))
    # Among hundreds of layouts one is always a little better by luck, so a rarer one must win clearly.
    least = errors.min()
    best = int(np.argmax(errors <= 2 * least)) if least < RELATED else 0
    return Alignment(source, target, candidates[best], float(errors[best]))


@lru_cache(maxsize=1024)
def layouts(source: Shape, target: Shape) -> tuple[Layout, ...]:
    """Every layout that leads from one shape to the other, the most usual first."""
    if not 0 < math.prod(target) <= math.prod(source):
        return ()
    found = []
    for window, part in _parts(source, math.prod(target)):
        for split, axes in _transpositions(part, target):
            found.append(Layout(source, target, window, split, axes))
    rotary = [
        Layout(source, target, layout.window, layout.split, layout.axes, pairs)
        for layout in found
        if _keeps_channels(layout)
        for pairs in _pairings(target)
    ]
    return (*found, *rotary)


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def windows(length: int, width: int, *, grouped: bool, axis: int = 0) -> Iterator[Window]:
    """The places where a part `width` wide may lie along an axis: in one piece, or with a piece in each group."""
    for groups in divisors(math.gcd(width, length)) if grouped else [1]:
        room, piece = length // groups, width // groups
        starts = range(0, room - piece + 1, math.gcd(room, piece))
        if groups <= _MOST_HEADS:
            likely = starts if len(starts) <= _MOST_OFFSETS else [0, room - piece]
            yield from (Window(axis, start, start + piece, groups) for start in likely)


def _parts(shape: Shape, size: int) -> Iterator[tuple[Window | None, Shape]]:
    """The parts of an array that have `size` elements, each with its shape."""
    if size == math.prod(shape):
        yield None, shape
        return
    for axis in reversed(range(len(shape))):
        width, left_over = divmod(shape[axis] * size, math.prod(shape))
        if not left_over:
            for window in windows(shape[axis], width, grouped=axis == len(shape) - 1, axis=axis):
                yield window, (*shape[:axis], width, *shape[axis + 1 :])
    if len(shape) > 2 and size == shape[-1]:
        # One vector, which the other side has repeated for every example and token.
        yield Window(len(shape) - 2, 0, 1, merges_earlier_axes=True), shape[-1:]


@lru_cache(maxsize=1024)
def _transpositions(source: Shape, target: Shape) -> list[tuple[Shape, Shape]]:
    """Ways to split, transpose and merge one shape into the other, as the split shape and the order of its axes."""
    source, target = squeezed(source), squeezed(target)
    found = []
    for order in _orders(len(source)):
        if _merges(tuple(source[axis] for axis in order), target):
            found.append((source, order))
    for order in _orders(len(target)) if len(target) > len(source) else ():
        split = tuple(target[axis] for axis in order)
        if _merges(split, source):
            found.append((split, tuple(np.argsort(order).tolist())))
    plain = (source, tuple(range(len(source))))
    return found if any(order == tuple(sorted(order)) for _, order in found) else [*found, plain]


@lru_cache
def _orders(rank: int) -> list[Shape]:
    """Orders of axes, those that keep more neighbours together first."""
    if rank > _MOST_AXES:
        return [tuple(range(rank))]
    return sorted(permutations(range(rank)), key=lambda order: sum(b != a + 1 for a, b in pairwise((-1, *order))))


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1) or (1,)


def _merges(fine: Shape, coarse: Shape) -> bool:
    """Whether multiplying neighbouring axes of `fine` gives `coarse`."""
    return set(np.cumprod(coarse).tolist()) <= set(np.cumprod(fine).tolist())


def _keeps_channels(layout: Layout) -> bool:
    """Rotary pairs are reordered in the weights of a projection, so only along a last axis that stays last."""
    window = layout.window
    cut_along_channels = window is None or (window.axis == len(layout.source) - 1 and window.groups == 1)
    return cut_along_channels and layout.axes[-1] == len(layout.axes) - 1


def _pairings(shape: Shape) -> list[tuple[int, int]]:
    halves = [size // 2 for size in divisors(shape[-1]) if size in _HEAD_SIZES] if shape else []
    return list(dict.fromkeys(pairs for half in halves for pairs in ((2, half), (half, 2))))


@lru_cache(maxsize=1024)
def _samples(source: Shape, target: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Flat positions in the source, a row for each layout, and the positions in the target that they should equal."""
    positions = sample_positions(math.prod(target), _SAMPLES)
    return np.stack([layout.locate(positions) for layout in layouts(source, target)]), positions


@lru_cache(maxsize=1024)
def sample_positions(size: int, count: int) -> np.ndarray:
    """Up to `count` positions below `size`, in order, scattered but the same each time."""
    return np.sort(np.random.default_rng(0).choice(size, min(size, count), replace=False))


def _row_errors(rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    rows, wanted = _tamed(rows), _tamed(wanted)
    differences = rows - wanted
    lengths = np.maximum(np.einsum("ij,ij->i", rows, rows), max(wanted @ wanted, 1e-30))
    return np.sqrt(np.einsum("ij,ij->i", differences, differences) / lengths)


def _tamed(values: np.ndarray) -> np.ndarray:
    """Clipping makes every spelling of a mask alike, and keeps the squares finite."""
    with np.errstate(all="ignore"):
        values = single(values)
    return values if np.abs(values).max() <= _LARGEST else np.nan_to_num(values).clip(-_LARGEST, _LARGEST)
