"""JAX's devices. To reach a GPU or TPU, XLA copies host memory through pinned buffers of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from weightport.core.dtypes import dtype_of
from weightport.frameworks.accelerators.staging import Staged
from weightport.frameworks.base import Device, OnDevice
from weightport.tensors import kernels, reading
from weightport.tensors.regions import Region, as_slices
from weightport.tensors.tensor import Tensor

_BATCH_BYTES = 128 << 20
_ALIGNMENT = 64


@dataclass
class Cell:
    """Receives an array on `place`, which is None for the default device."""

    place: Any
    array: Any = None


class _Buffer:
    """Host memory that is used again once the device has what it held."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self.in_flight: list[Any] = []

    def arrays_for(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        jax.block_until_ready(self.in_flight)
        *starts, size = accumulate((tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors), initial=0)
        if self._memory.size < size:
            self._memory = np.empty(max(size, _BATCH_BYTES), np.uint8)
        placed = zip(tensors, starts, strict=True)
        return [np.ndarray(tensor.shape, tensor.type.carrier, self._memory, start) for tensor, start in placed]


class _Cpu(Device):
    def fill(self, tensors: Sequence[Tensor], destinations: Sequence[Cell]) -> None:
        # JAX adopts these aligned arrays without a copy.
        arrays = jax.device_put(reading.read_arrays(tensors), [cell.place for cell in destinations])
        for cell, array in zip(destinations, arrays, strict=True):
            cell.array = array


class _Accelerator(Device):
    def fill(self, tensors: Sequence[Tensor], destinations: Sequence[Cell]) -> None:
        staged = [Staged.of(tensor) for tensor in tensors]
        infinities = []
        # While the device takes one buffer, the threads read into the other.
        for batch, buffer in zip(_batches(staged), cycle([_Buffer(), _Buffer()])):
            sources = [staged[index].source for index in batch]
            arrays = buffer.arrays_for(sources)
            reading.fill(sources, arrays)
            for index, array in zip(batch, arrays, strict=True):
                item, cell = staged[index], destinations[index]
                cell.array = jax.device_put(array.view(item.source.dtype), cell.place)
                if item.source is not item.tensor:
                    cell.array, has_infinity = _finish(cell.array, item.order, item.tensor.type.name)
                    infinities += [(index, has_infinity)] if item.may_overflow else []
            buffer.in_flight = [destinations[index].array for index in batch]
        for index, has_infinity in infinities:
            if has_infinity:
                destinations[index].array = jax.device_put(tensors[index].numpy(), destinations[index].place)
        jax.block_until_ready([cell.array for cell in destinations])


CPU, ACCELERATOR = _Cpu(), _Accelerator()


def _batches(staged: Sequence[Staged]) -> Iterator[range]:
    first = size = 0
    for index, item in enumerate(staged):
        if size and size + item.source.nbytes > _BATCH_BYTES:
            yield range(first, index)
            first, size = index, 0
        size += item.source.nbytes
    yield range(first, len(staged))


@partial(jax.jit, static_argnums=(1, 2))
def _finish(source: Any, order: tuple[int, ...], dtype: str) -> tuple[Any, Any]:
    array = source.transpose(np.argsort(order).tolist()).astype(dtype)
    return array, jnp.isinf(array).any()


class XlaTensor(OnDevice):
    __slots__ = ("_array",)

    def __init__(self, array: Any) -> None:
        super().__init__(array.shape, dtype_of(array.dtype))
        self._array = array

    def read(self, region: Region, out: np.ndarray) -> None:
        # NumPy's view of the array itself would stay with it, as a second copy in host memory.
        pinned = jax.device_put(self._array[as_slices(region)], self._array.sharding.with_memory_kind("pinned_host"))
        kernels.copy(out, np.asarray(pinned).view(out.dtype))
