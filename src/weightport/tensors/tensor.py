"""The lazy tensor."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from weightport.core.dtypes import DType
from weightport.core.scratch import scratch
from weightport.tensors.regions import Region, Shape, extents, replaced, trailing_box, whole

Targets = Sequence[tuple[Any, memoryview]]

RUN_BYTES = 8192  # Shorter reads and writes spend most of their time on the call.
_RUN_ELEMENTS = 4096
_INTEGERS = (int, np.integer)


class Tensor:
    """A shape, a dtype and a way to read a region. Nothing is read before `.numpy()` or `np.asarray(tensor)`.

    Slicing, transposing, reshaping, flipping and broadcasting stay lazy. A subclass need only define `read`.
    """

    __slots__ = ("shape", "type")

    def __init__(self, shape: Shape, type: DType) -> None:
        self.shape = shape
        self.type = type  # Inside weightport use this, not `dtype`, which may import ml_dtypes.

    def read(self, region: Region, out: np.ndarray) -> None:
        """Copy a region (not empty, with positive steps) into `out`, which has `type.carrier` and any strides.

        Any thread may call this. It is one step of a job in `tensors.reading`, which finishes the checksums.
        """
        raise NotImplementedError

    @contextmanager
    def borrow(self, region: Region) -> Iterator[np.ndarray]:
        """A region's values as a contiguous array, not to be changed, and valid only inside the `with` block."""
        with scratch(extents(region), self.type.carrier) as values:
            self.read(region, values)
            yield values

    @classmethod
    def read_many(cls, targets: Targets) -> None:
        """Read small tensors of this class, whole, into buffers of bytes. A subclass may share work between them."""
        for tensor, buffer in targets:
            tensor.read(whole(tensor.shape), np.ndarray(tensor.shape, tensor.type.carrier, buffer))

    @property
    def inputs(self) -> Sequence["Tensor"]:
        """The tensors that `read` reads."""
        return ()

    @property
    def grain(self) -> Shape:
        """The smallest block that is efficient to read."""
        return trailing_box(self.shape, self.run_length)

    @property
    def run_length(self) -> int:
        """How many consecutive elements make a read or a write worth its call."""
        return min(RUN_BYTES // self.type.itemsize, _RUN_ELEMENTS)

    @property
    def rereads_cheaply(self) -> bool:
        """Whether reading less than the grain wastes only a copy, and no download or decompression."""
        return bool(self.inputs) and all(tensor.rereads_cheaply for tensor in self.inputs)

    @property
    def fallible(self) -> bool:
        """Whether reading checks the values, and so may refuse them."""
        return any(tensor.fallible for tensor in self.inputs)

    @property
    def raw(self) -> "Tensor":
        """The tensor whose bytes a file stores for this one: itself, unless it is packed."""
        return self

    @property
    def dtype(self) -> Any:
        return self.type.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.type.itemsize // self.type.block

    def numpy(self) -> np.ndarray:
        """Read the values into a new array."""
        from weightport.tensors.reading import read_array

        return read_array(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A lazy tensor cannot become an array without a copy.")
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d tensor has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"Tensor({list(self.shape)}, {self.type})"

    def __getitem__(self, index: Any) -> "Tensor":
        """NumPy's basic indexing: integers, slices, `...` and None."""
        items = list(index) if isinstance(index, tuple) else [index]
        spare = self.ndim - sum(item is not None and item is not ... for item in items)
        if spare < 0 or sum(item is ... for item in items) > 1:
            raise IndexError(f"Too many indices for a tensor of shape {list(self.shape)}.")
        gap = next((i for i, item in enumerate(items) if item is ...), len(items))
        items[gap : gap + 1] = [slice(None)] * spare
        region: list[range] = []
        shape = []
        for item in items:
            if item is None:
                shape.append(1)
            elif isinstance(item, slice):
                region.append(range(self.shape[len(region)])[item])
                shape.append(len(region[-1]))
            else:
                position = _position(item, self.shape[len(region)])
                region.append(range(position, position + 1))
        return self.select(tuple(region)).reshape(shape)

    def select(self, region: Region) -> "Tensor":
        """The elements at these indices; steps may be negative."""
        return self if region == whole(self.shape) else self._view(region, tuple(range(self.ndim)))

    def flip(self, *axes: int) -> "Tensor":
        region = whole(self.shape)
        for axis in axes:
            region = replaced(region, range(self.ndim)[axis], region[axis][::-1])
        return self.select(region)

    def transpose(self, axes: Sequence[int] | int | None = None, *more: int) -> "Tensor":
        """Reorder the axes; by default, reverse them."""
        order = _reordering(len(self.shape), None if axes is None else _as_tuple(axes, more))
        return self if order is None else self._view(whole(self.shape), order)

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def reshape(self, shape: Sequence[int] | int, *more: int) -> "Tensor":
        """The same elements in row-major order under another shape; one size may be -1."""
        sizes = _as_tuple(shape, more)
        if sizes.count(-1) == 1 and 0 not in sizes:
            known = -prod(sizes)
            sizes = tuple(self.size // known if size == -1 else size for size in sizes)
        if prod(sizes) != self.size or min(sizes, default=0) < 0:
            raise ValueError(f"Cannot reshape {list(self.shape)} to {list(sizes)}.")
        return self if sizes == self.shape else self._reshape(sizes)

    def broadcast_to(self, shape: Sequence[int]) -> "Tensor":
        from weightport.tensors.views import Broadcast

        sizes = _as_tuple(shape, ())
        if np.broadcast_shapes(self.shape, sizes) != sizes:
            raise ValueError(f"Cannot broadcast {list(self.shape)} to {list(sizes)}.")
        base = self.reshape((1,) * (len(sizes) - self.ndim) + self.shape)
        return base if base.shape == sizes else Broadcast(base, sizes)

    def _view(self, region: Region, axes: Shape) -> "Tensor":
        """Select `region`, then put its axes in the order `axes`."""
        from weightport.tensors.views import View

        return View(self, region, axes)

    def _reshape(self, shape: Shape) -> "Tensor":
        from weightport.tensors.views import Reshaped

        return Reshaped(self, shape)


def _as_tuple(first: Sequence[int] | int, more: Shape) -> Shape:
    """Integers given as one sequence or one by one, as NumPy takes them. Encoders need them to be Python's own."""
    return tuple(map(operator.index, (first, *more) if isinstance(first, _INTEGERS) else first))


@lru_cache(maxsize=1024)
def _reordering(ndim: int, axes: Shape | None) -> Shape | None:
    """`axes` counted from zero, or None if they change nothing."""
    identity = tuple(range(ndim))
    order = identity[::-1] if axes is None else tuple(identity[axis] for axis in axes)
    if tuple(sorted(order)) != identity:
        raise ValueError(f"{list(order)} does not name each of {ndim} axes once.")
    return None if order == identity else order


def _position(item: Any, size: int) -> int:
    if isinstance(item, bool) or not hasattr(item, "__index__") or np.ndim(item):
        raise IndexError("A lazy tensor takes integers, slices, ... and None as indices. Call .numpy() for the rest.")
    if not -size <= (position := operator.index(item)) < size:
        raise IndexError(f"The index {position} is outside an axis of size {size}.")
    return position % size
