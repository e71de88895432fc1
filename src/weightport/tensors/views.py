"""Tensors that only move the values of another. They work on any tensor; strided ones have shorter ways."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import TypeVar

import numpy as np

from weightport.core.scratch import scratch
from weightport.tensors import kernels
from weightport.tensors.regions import (
    Region,
    Shape,
    as_slice,
    as_view_index,
    extents,
    flat_range_boxes,
    locate,
    reach,
    replaced,
    reshape_groups,
    row_major_strides,
    squeezed,
    trailing_box,
)
from weightport.tensors.tensor import Tensor

Item = TypeVar("Item")

_SPARE_BYTES = 1 << 20


class Derived(Tensor):
    """A tensor made from one other."""

    __slots__ = ("base",)
    base: Tensor

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.base,)


class View(Derived):
    """A region of `base` with its axes reordered."""

    __slots__ = ("_axes", "_region")

    def __init__(self, base: Tensor, region: Region, axes: Shape) -> None:
        super().__init__(tuple(len(region[axis]) for axis in axes), base.type)
        self.base, self._region, self._axes = base, region, axes

    @property
    def grain(self) -> Shape:
        grain = self.base.grain
        return tuple(max(1, min(grain[axis], size)) for axis, size in zip(self._axes, self.shape, strict=True))

    def read(self, region: Region, out: np.ndarray) -> None:
        back = [self._axes.index(axis) for axis in range(self.ndim)]
        wanted = [indices[as_slice(region[axis])] for indices, axis in zip(self._region, back, strict=True)]
        forward = tuple(slice(None, None, 1 if indices.step > 0 else -1) for indices in wanted)
        self.base.read(
            tuple(indices[way] for indices, way in zip(wanted, forward, strict=True)), out.transpose(back)[forward]
        )


class Broadcast(Derived):
    """`base` repeated along its axes of size 1."""

    __slots__ = ()

    def __init__(self, base: Tensor, shape: Shape) -> None:
        super().__init__(shape, base.type)
        self.base = base

    @property
    def grain(self) -> Shape:
        return self.base.grain

    def read(self, region: Region, out: np.ndarray) -> None:
        once = tuple(range(1) if size == 1 else indices for indices, size in zip(region, self.base.shape, strict=True))
        with self.base.borrow(once) as values:
            out[...] = values


class Reshaped(Derived):
    """`base` under another shape.

    The axes fall into groups that hold the same elements before and after. Within a group a region is read as the
    flat range that it spans, which is a few boxes of `base`.
    """

    __slots__ = ("_groups",)

    def __init__(self, base: Tensor, shape: Shape) -> None:
        super().__init__(shape, base.type)
        self.base = base
        self._groups = reshape_groups(squeezed(base.shape), squeezed(shape)) if base.size else []

    def _reshape(self, shape: Shape) -> Tensor:
        return self.base.reshape(shape)

    @property
    def grain(self) -> Shape:
        old, new = squeezed(self.base.shape), squeezed(self.shape)
        old_grain = _without_units(self.base.grain, self.base.shape)
        grain: list[int] = []
        for before, after in self._groups:
            grain += trailing_box(new[after], reach(old_grain[before], row_major_strides(old[before])) + 1)
        sizes = iter(grain)
        return tuple(1 if size == 1 else next(sizes, 1) for size in self.shape)

    def read(self, region: Region, out: np.ndarray) -> None:
        new = squeezed(self.shape)
        wanted = _without_units(region, self.shape)
        spans, steps = [], []
        for _, after in self._groups:
            first, strides = locate(wanted[after], row_major_strides(new[after]))
            steps.append(strides)
            spans.append(range(first, first + reach(extents(wanted[after]), steps[-1]) + 1))
        lengths = tuple(map(len, spans))
        if prod(lengths) == out.size and (flat := kernels.reshaped_view(out, lengths)) is not None:
            self._read_spans(spans, flat)
        elif (prod(lengths) - 2 * out.size) * out.itemsize > _SPARE_BYTES:
            self._read_halves(region, out, spans)
        else:
            with scratch(lengths, out.dtype) as flat:
                self._read_spans(spans, flat)
                strides = [step * unit for group, unit in zip(steps, flat.strides, strict=True) for step in group]
                kernels.copy(out.reshape(extents(wanted)), np.ndarray(extents(wanted), out.dtype, flat, 0, strides))

    def _read_halves(self, region: Region, out: np.ndarray, spans: list[range]) -> None:
        """Cut a region whose spans are mostly gaps, so that memory stays bounded."""
        axes = _without_units(tuple(range(self.ndim)), self.shape)
        groups = [axes[after] for _, after in self._groups]
        sparsest = max(range(len(spans)), key=lambda g: len(spans[g]) / prod(out.shape[a] for a in groups[g]))
        axis = next(axis for axis in groups[sparsest] if out.shape[axis] > 1)
        for half in (slice(out.shape[axis] // 2), slice(out.shape[axis] // 2, None)):
            self.read(replaced(region, axis, region[axis][half]), out[(slice(None),) * axis + (half,)])

    def _read_spans(self, spans: list[range], flat: np.ndarray) -> None:
        old = squeezed(self.base.shape)
        choices = []
        for (before, _), span in zip(self._groups, spans, strict=True):
            position, boxes = 0, []
            for box in flat_range_boxes(old[before], span.start, span.stop):
                boxes.append((box, slice(position, position := position + prod(extents(box)))))
            choices.append(boxes)
        for choice in product(*choices):
            ranges = (indices for box, _ in choice for indices in box)
            region = tuple(range(1) if size == 1 else next(ranges) for size in self.base.shape)
            # Splitting axes never copies, so this reshape is a view.
            self.base.read(region, flat[as_view_index(part for _, part in choice)].reshape(extents(region)))


def _without_units(values: Sequence[Item], shape: Shape) -> tuple[Item, ...]:
    return tuple(value for value, size in zip(values, shape, strict=True) if size != 1)
