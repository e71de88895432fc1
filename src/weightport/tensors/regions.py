"""Arithmetic on regions: one `range` of indices an axis."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import Any

Shape = tuple[int, ...]
Region = tuple[range, ...]


@lru_cache(maxsize=4096)
def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def extents(region: Region) -> Shape:
    return tuple(map(len, region))


def as_slice(indices: range) -> slice:
    if not indices:
        return slice(0, 0)
    return slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step)


def as_slices(region: Region) -> tuple[slice, ...]:
    return tuple(map(as_slice, region))


def as_view_index(slices: Iterable[slice]) -> tuple[Any, ...]:
    """An index that gives an array even where there are no axes, when NumPy would give a scalar."""
    return (*slices, ...)


def replaced(region: Region, axis: int, indices: range) -> Region:
    return (*region[:axis], indices, *region[axis + 1 :])


@lru_cache(maxsize=4096)  # A model has few shapes and many tensors.
def row_major_strides(shape: Shape, itemsize: int = 1) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How far the last element of a strided block lies from its first."""
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def trailing_box(shape: Shape, count: int) -> Shape:
    """The smallest box that holds the first `count` elements in row-major order."""
    box = []
    for size in reversed(shape):
        box.append(max(1, min(size, count)))
        count = -(-count // max(1, size))
    return tuple(reversed(box))


def tiles(shape: Shape, box: Shape) -> Iterator[Region]:
    """Regions of at most the size of `box` that cover `shape`, in row-major order."""
    cuts = (
        [range(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, box, strict=True)
    )
    return product(*cuts)


def contiguous_runs(region: Region, shape: Shape, itemsize: int) -> tuple[list[int], int]:
    """Where each unbroken stretch of a box starts in a row-major array, and the length that they share, in bytes."""
    strides = row_major_strides(shape, itemsize)
    last_cut = max((axis for axis, size in enumerate(shape) if len(region[axis]) < size), default=0)
    first = locate(region, strides)[0]
    return offsets_of(first, extents(region[:last_cut]), strides), len(region[last_cut]) * strides[last_cut]


def offsets_of(first: int, shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The offset of every element of a strided block, in row-major order."""
    offsets = [first]
    for size, stride in zip(shape, strides, strict=False):
        offsets = [offset + index * stride for offset in offsets for index in range(size)]
    return offsets


def flat_range_boxes(shape: Shape, start: int, stop: int) -> list[Region]:
    """The few regions that together are the elements from `start` to `stop` in row-major order, in that order."""
    boxes = []
    strides = row_major_strides(shape)
    while start < stop:
        axis = next(a for a, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        corner = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        count = min(shape[axis] - corner[axis], (stop - start) // strides[axis])
        leading = (range(index, index + 1) for index in corner[:axis])
        boxes.append((*leading, range(corner[axis], corner[axis] + count), *whole(shape[axis + 1 :])))
        start += count * strides[axis]
    return boxes


@lru_cache(maxsize=4096)
def reshape_groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Pair the shortest runs of old axes and of new axes that hold equally many elements. No size may be 0 or 1."""
    groups = []
    i = j = 0
    while i < len(old):
        first_old, first_new, old_count, new_count = i, j, old[i], new[j]
        i, j = i + 1, j + 1
        while old_count != new_count:
            if old_count < new_count:
                old_count, i = old_count * old[i], i + 1
            else:
                new_count, j = new_count * new[j], j + 1
        groups.append((slice(first_old, i), slice(first_new, j)))
    return groups


@lru_cache(maxsize=4096)
def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides under which the same memory has `new_shape`, if there are any."""
    old, new = squeezed(shape), squeezed(new_shape)
    old_strides = tuple(stride for stride, size in zip(strides, shape, strict=True) if size != 1)
    found: list[int] = []
    for before, after in reshape_groups(old, new):
        unit = old_strides[before][-1]
        if old_strides[before] != row_major_strides(old[before], unit):
            return None
        found += row_major_strides(new[after], unit)
    return tuple(0 if size == 1 else found.pop(0) for size in new_shape)


def locate(region: Region, strides: Shape) -> tuple[int, list[int]]:
    """Where a region of a strided block starts, and its own strides."""
    pairs = list(zip(region, strides, strict=True))
    return sum(indices.start * stride for indices, stride in pairs), [
        indices.step * stride for indices, stride in pairs
    ]


@lru_cache(maxsize=4096)
def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
