"""Tensors made by joining others, by arithmetic, or by a library."""

import threading
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from weightport.core.dtypes import DType
from weightport.core.errors import FormatError
from weightport.tensors import kernels
from weightport.tensors.regions import Region, Shape, as_slices, replaced
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one dtype along an axis."""
    first = parts[0]
    axis = range(first.ndim)[axis]
    others = first.shape[:axis] + first.shape[axis + 1 :]
    for part in parts:
        if part.type != first.type or part.ndim != first.ndim or part.shape[:axis] + part.shape[axis + 1 :] != others:
            raise ValueError(f"Cannot join {first} and {part} along axis {axis}.")
    return first if len(parts) == 1 else _Joined(parts, axis)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape and dtype along a new axis."""
    first = parts[0]
    axis = range(first.ndim + 1)[axis]
    if odd := next((part for part in parts if part.shape != first.shape or part.type != first.type), None):
        raise ValueError(f"Cannot stack {first} and {odd}.")
    shape = (*first.shape[:axis], 1, *first.shape[axis:])
    return _Joined([part._reshape(shape) for part in parts], axis)


def zeros(shape: Shape, type: DType) -> Tensor:
    """All bits zero."""
    return InMemory(np.broadcast_to(np.zeros((), type.carrier), shape), type)


class _Joined(Tensor):
    __slots__ = ("_axis", "_parts", "_starts")

    def __init__(self, parts: Sequence[Tensor], axis: int) -> None:
        self._parts, self._axis = parts, axis
        self._starts = [0, *accumulate(part.shape[axis] for part in parts)]
        shape = parts[0].shape
        super().__init__((*shape[:axis], self._starts[-1], *shape[axis + 1 :]), parts[0].type)

    @property
    def inputs(self) -> Sequence[Tensor]:
        return self._parts

    @property
    def grain(self) -> Shape:
        return _common_grain(self._parts)

    def read(self, region: Region, out: np.ndarray) -> None:
        wanted = region[self._axis]
        for index in range(bisect_right(self._starts, wanted[0]) - 1, bisect_right(self._starts, wanted[-1])):
            start = self._starts[index]
            here = slice(bisect_left(wanted, start), bisect_left(wanted, self._starts[index + 1]))
            if mine := wanted[here]:
                within = replaced(region, self._axis, range(mine.start - start, mine.stop - start, mine.step))
                self._parts[index].read(within, out[(slice(None),) * self._axis + (here,)])


class Elementwise(Tensor):
    """`function(*blocks)` of equally shaped tensors, a block at a time. Blocks come and go as `type.carrier`."""

    __slots__ = ("_function", "_inputs")

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor], type: DType) -> None:
        super().__init__(inputs[0].shape, type)
        self._function, self._inputs = function, inputs

    @property
    def inputs(self) -> Sequence[Tensor]:
        return self._inputs

    @property
    def grain(self) -> Shape:
        return _common_grain(self._inputs)

    def read(self, region: Region, out: np.ndarray) -> None:
        blocks = [np.empty(out.shape, tensor.type.carrier) for tensor in self._inputs]
        for tensor, block in zip(self._inputs, blocks, strict=True):
            tensor.read(region, block)
        out[...] = self._function(*blocks)


class Computed(Tensor):
    """`function(*arrays)` of whole tensors, where no block can be made alone. Few results are kept at a time."""

    __slots__ = ("__weakref__", "_function", "_inputs", "_lock", "_result")
    _KEPT = 2
    _recent: list["weakref.ref[Computed]"] = []  # noqa: RUF012

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor], shape: Shape, type: DType) -> None:
        super().__init__(shape, type)
        self._function, self._inputs = function, inputs
        self._lock = threading.Lock()
        self._result: Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Computed, (self._function, self._inputs, self.shape, self.type)

    @property
    def fallible(self) -> bool:
        return any(tensor.fallible for tensor in self._inputs)

    def read(self, region: Region, out: np.ndarray) -> None:
        with self._lock:
            result = self._result
            if result is None:
                values = self._function(*(tensor.numpy() for tensor in self._inputs))
                result = self._result = InMemory(np.asarray(values, self.dtype).reshape(self.shape))
                self._recent.append(weakref.ref(self))
                if len(self._recent) > self._KEPT and (oldest := self._recent.pop(0)()):
                    oldest._result = None
        result.read(region, out)


class External(Tensor):
    """Values that a library or a device gives out: `fetch(slices)` returns them as `type.numpy` or `type.carrier`.

    `chunk` is the block that the store keeps together. Give `fallible` if fetching can find the data damaged.
    """

    __slots__ = ("_chunk", "_fallible", "_fetch")

    def __init__(
        self,
        fetch: Callable[[tuple[slice, ...]], Any],
        shape: Shape,
        type: DType,
        *,
        chunk: Shape | None = None,
        fallible: bool = False,
    ) -> None:
        super().__init__(shape, type)
        self._fetch, self._chunk, self._fallible = fetch, chunk, fallible

    @property
    def grain(self) -> Shape:
        return self._chunk or super().grain

    @property
    def fallible(self) -> bool:
        return self._fallible

    def read(self, region: Region, out: np.ndarray) -> None:
        values = np.asarray(self._fetch(as_slices(region)))
        kernels.copy(out, (values if self.type.is_native else values.view(out.dtype)).reshape(out.shape))


class Packed(Tensor):
    """A quantized or bit-packed tensor. `shape` counts its elements; `.numpy()` gives its stored bytes as uint8."""

    __slots__ = ("_raw", "dequantized")

    def __init__(self, raw: Tensor, shape: Shape, type: DType, dequantized: Tensor | None = None) -> None:
        super().__init__(shape, type)
        self._raw, self.dequantized = raw, dequantized

    @property
    def raw(self) -> Tensor:
        return self._raw

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self._raw,)

    @property
    def dtype(self) -> Any:
        return self.type

    def _refuse(self, *_: Any, **__: Any) -> Any:
        advice = " Open the file with dequantize=True (--dequantize)." if self.dequantized else ""
        raise FormatError(f"A {self.type} tensor is packed, so it can only be copied whole.{advice}")

    read = _view = _reshape = _refuse


def _common_grain(tensors: Sequence[Tensor]) -> Shape:
    return tuple(map(max, zip(*(tensor.grain for tensor in tensors), strict=True)))
