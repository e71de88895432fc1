"""The tensors that others are made from: strided windows on a file or on memory."""

from contextlib import nullcontext
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from weightport.core.dtypes import DType, dtype_of
from weightport.core.errors import FormatError
from weightport.core.limits import MAX_RANK
from weightport.core.scratch import scratch
from weightport.core.threads import call_each
from weightport.storage.checksums import Checksum
from weightport.storage.files import File, LocalFile
from weightport.tensors import kernels
from weightport.tensors.regions import (
    Region,
    Shape,
    as_slices,
    as_view_index,
    locate,
    offsets_of,
    reach,
    reshaped_strides,
    row_major_strides,
)
from weightport.tensors.tensor import Targets, Tensor

_SLAB_BYTES = 2 << 20
_GAP_BYTES = 8192  # Reading through a gap this long costs about as much as another call.
_STAGED_BYTES = 1 << 17  # A tensor this small is read whole with its neighbours, and rearranged afterwards.
_FEW_ELEMENTS = 256
_MAX_BYTES = 1 << 62


class InMemory(Tensor):
    """A NumPy array, not copied. With `type`, the array holds that type's bits in integers of its size."""

    __slots__ = ("array",)

    def __init__(self, array: Any, type: DType | None = None) -> None:
        array = np.asarray(array)
        super().__init__(array.shape, type or dtype_of(array.dtype))
        self.array: np.ndarray = array if self.type.is_native and type is None else array.view(self.type.carrier)

    @property
    def grain(self) -> Shape:
        # Memory needs no long runs, only whole cache lines.
        return _grain(self.shape, self.array.strides, kernels.BAND_ROWS)

    def read(self, region: Region, out: np.ndarray) -> None:
        kernels.copy(out, self.array[as_view_index(as_slices(region))])

    def borrow(self, region: Region) -> Any:
        values = self.array[as_view_index(as_slices(region))]
        if not (values.flags.c_contiguous and values.dtype.isnative):
            return super().borrow(region)
        values.flags.writeable = False
        return nullcontext(values)

    @classmethod
    def read_many(cls, targets: Targets) -> None:
        for tensor, buffer in targets:
            _copy_whole(tensor.array, buffer)

    def _view(self, region: Region, axes: Shape) -> Tensor:
        return self._over(self.array[as_view_index(as_slices(region))].transpose(axes))

    def _reshape(self, shape: Shape) -> Tensor:
        view = kernels.reshaped_view(self.array, shape)
        return super()._reshape(shape) if view is None else self._over(view)

    def _over(self, array: np.ndarray) -> Tensor:
        return InMemory(array, None if self.type.is_native else self.type)


class Stored(Tensor):
    """Elements in a file: the first at byte `offset`, the rest `strides` bytes apart (None means row-major).

    Readers make these through `stored`, which checks what the file claims.
    """

    __slots__ = ("big_endian", "checksum", "file", "offset", "strides")

    def __init__(
        self,
        file: File,
        offset: int,
        shape: Shape,
        type: DType,
        strides: Shape | None = None,
        checksum: Checksum | None = None,
        big_endian: bool = False,
    ) -> None:
        self.shape, self.type = shape, type
        self.file, self.offset, self.strides = file, offset, strides
        self.checksum, self.big_endian = checksum, big_endian

    @property
    def fallible(self) -> bool:
        return self.checksum is not None

    @property
    def rereads_cheaply(self) -> bool:
        return isinstance(self.file, LocalFile)

    @property
    def grain(self) -> Shape:
        return _grain(self.shape, self._strides(), self.run_length)

    def _strides(self) -> Shape:
        return self.strides or row_major_strides(self.shape, self.type.itemsize)

    def _moved(self, offset: int, shape: Shape, strides: Shape | None) -> Tensor:
        return Stored(self.file, self.offset + offset, shape, self.type, strides, self.checksum, self.big_endian)

    def _view(self, region: Region, axes: Shape) -> Tensor:
        return self._moved(*_viewed(self.shape, self.strides, self.type.itemsize, region, axes))

    def _reshape(self, shape: Shape) -> Tensor:
        if self.strides is None or not self.size:
            return self._moved(0, shape, None)
        strides = reshaped_strides(self.shape, self.strides, shape)
        return super()._reshape(shape) if strides is None else self._moved(0, shape, strides)

    def read(self, region: Region, out: np.ndarray) -> None:
        # Turn the request into one that runs forward through the file, by turning `out` instead.
        offset, strides = locate(region, self._strides())
        offset += self.offset
        for axis, stride in enumerate(strides):
            if stride < 0:
                offset += stride * (out.shape[axis] - 1)
                strides[axis], out = -stride, np.flip(out, axis)
        order = sorted(range(out.ndim), key=lambda axis: -strides[axis])
        strides = [strides[axis] for axis in order if out.shape[axis] > 1]
        self._gather(offset, strides, out.transpose(order).squeeze())

    @classmethod
    def read_many(cls, targets: Targets) -> None:
        """Neighbours in a file are read with one call."""
        if len(targets) == 1 and (only := targets[0][0]).strides is None and not only.big_endian:
            only._read_run(only.offset, targets[0][1])
            return
        runs: dict[File, list[tuple[int, memoryview, Checksum | None]]] = {}
        staged = []
        for tensor, buffer in targets:
            run = buffer
            if tensor.strides is not None or tensor.big_endian:
                if len(buffer) > _STAGED_BYTES or not _is_dense(tensor.shape, tensor._strides(), len(buffer)):
                    super().read_many([(tensor, buffer)])
                    continue
                run = memoryview(bytearray(len(buffer)))
                staged.append((np.ndarray(tensor.shape, tensor._stored_dtype(), run, 0, tensor.strides), buffer))
            runs.setdefault(tensor.file, []).append((tensor.offset, run, tensor.checksum))
        for file, found in runs.items():
            file.read_each([(offset, run) for offset, run, _ in found])
            for offset, run, checksum in found:
                if checksum is not None:
                    checksum.observe(offset, run)
        for array, buffer in staged:
            _copy_whole(array, buffer)

    def _stored_dtype(self) -> np.dtype:
        return self.type.carrier.newbyteorder(">") if self.big_endian else self.type.carrier

    def _gather(self, offset: int, strides: list[int], out: np.ndarray) -> None:
        """Read through a slab small enough for the cache. The strides descend."""
        if out.flags.c_contiguous and tuple(strides) == out.strides and not self.big_endian:
            self._read_run(offset, kernels.as_bytes(out))
            return
        # The inner axes are read as one run, gaps and all; each index of the outer axes is a run of its own.
        outer, run = out.ndim, out.itemsize
        while outer and (strides[outer - 1] <= run + _GAP_BYTES or out.shape[outer - 1] == 1):
            outer -= 1
            run += strides[outer] * (out.shape[outer] - 1)
        count = prod(out.shape[:outer])
        if count * run > _SLAB_BYTES:
            self._gather_halves(offset, strides, out)
            return
        with scratch((count, run)) as slab:
            rows = kernels.as_bytes(slab)
            starts = offsets_of(offset, out.shape[:outer], strides)
            call_each(self._read_run, [(start, rows[i * run : (i + 1) * run]) for i, start in enumerate(starts)])
            slab_strides = (*row_major_strides(out.shape[:outer], run), *strides[outer:])
            kernels.copy(out, np.ndarray(out.shape, self._stored_dtype(), slab, 0, slab_strides))

    def _gather_halves(self, offset: int, strides: list[int], out: np.ndarray) -> None:
        # Cut the outermost axis, but leave a band of the one that `out` runs along.
        fastest = kernels.fastest_axis(out)
        long = [axis for axis, size in enumerate(out.shape) if size > 1 and strides[axis]]
        axis = next((a for a in long if a != fastest or out.shape[a] > kernels.BAND_ROWS), long[0])
        half = 1 << ((out.shape[axis] - 1).bit_length() - 1)
        before = (slice(None),) * axis
        self._gather(offset, strides, out[(*before, slice(half))])
        self._gather(offset + half * strides[axis], strides, out[(*before, slice(half, None))])

    def _read_run(self, offset: int, buffer: memoryview) -> None:
        self.file.read_into(offset, buffer)
        if self.checksum is not None:
            self.checksum.observe(offset, buffer)


def stored(
    file: File,
    name: str,
    offset: int,
    shape: Shape,
    type: DType,
    *,
    strides: Shape | None = None,
    checksum: Checksum | None = None,
    big_endian: bool = False,
) -> Stored:
    """A tensor as a file describes it, once it is known to lie inside the file."""
    check_shape(shape, file.name, name)
    if strides is not None and (len(strides) != len(shape) or min(strides, default=0) < 0):
        raise FormatError(f"{file.name} is damaged: tensor {name!r} has the strides {list(strides)}.")
    size = prod(shape) * type.itemsize
    if not size or strides == row_major_strides(shape, type.itemsize):
        strides = None
    elif strides is not None:
        size = reach(shape, strides) + type.itemsize
    if offset < 0 or offset + size > file.size:
        file.require(offset, size, f"tensor {name!r}")
    return Stored(file, offset, shape, type, strides, checksum, big_endian)


def check_shape(shape: Shape, where: str, name: str) -> None:
    """Refuse a shape that no array can have."""
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or prod(filter(None, shape)) * 16 > _MAX_BYTES:
        raise FormatError(f"{where} is damaged: tensor {name!r} has the impossible shape {list(shape[:MAX_RANK])}.")


@lru_cache(maxsize=4096)  # A model has few shapes and many tensors.
def _viewed(
    shape: Shape, strides: Shape | None, itemsize: int, region: Region, axes: Shape
) -> tuple[int, Shape, Shape | None]:
    """The offset, shape and strides of a view."""
    offset, steps = locate(region, strides or row_major_strides(shape, itemsize))
    shape, strides = tuple(len(region[axis]) for axis in axes), tuple(steps[axis] for axis in axes)
    return offset, shape, None if strides == row_major_strides(shape, itemsize) else strides


def _copy_whole(array: np.ndarray, buffer: memoryview) -> None:
    if array.size <= _FEW_ELEMENTS and array.dtype.isnative:
        buffer[:] = array.tobytes()
    else:
        kernels.copy(np.ndarray(array.shape, array.dtype.newbyteorder("="), buffer), array)


@lru_cache(maxsize=1024)
def _is_dense(shape: Shape, strides: Shape, nbytes: int) -> bool:
    """Whether the elements lie in the `nbytes` from the first one on."""
    return min(strides, default=0) >= 0 and reach(shape, strides) + nbytes // prod(shape) == nbytes


def _grain(shape: Shape, strides: Shape, run_length: int) -> Shape:
    """The box that holds `run_length` neighbouring elements."""
    grain = [1] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
        if strides[axis] and shape[axis]:
            grain[axis] = min(shape[axis], run_length)
            run_length = -(-run_length // shape[axis])
    return tuple(grain)
