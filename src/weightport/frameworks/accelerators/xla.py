"""JAX arrays on a GPU or TPU. XLA copies host memory through pinned buffers of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from weightport.core.dtypes import dtype_of
from weightport.frameworks.base import Device
from weightport.tensors import kernels
from weightport.tensors.regions import Region, as_slices
from weightport.tensors.tensor import Tensor


@dataclass
class Cell:
    """Receives an array on `place`, which is None for the default device."""

    place: Any
    array: Any = None

    def take(self) -> Any:
        array, self.array = self.array, None
        return array


class _Xla(Device):
    def fill(self, tensors: Sequence[Tensor], destinations: Sequence[Cell]) -> None:
        for tensor, cell in zip(tensors, destinations, strict=True):
            cell.array = jax.device_put(tensor.numpy(), cell.place)


XLA = _Xla()


class XlaTensor(Tensor):
    __slots__ = ("_array",)

    def __init__(self, array: Any) -> None:
        super().__init__(array.shape, dtype_of(array.dtype))
        self._array = array

    def read(self, region: Region, out: np.ndarray) -> None:
        kernels.copy(out, np.asarray(self._array[as_slices(region)]).view(out.dtype))
