"""MLX. Its arrays can be evaluated only on the thread that made them, so workers see NumPy views alone."""

import copy
import io
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from weightport.core.dtypes import DTYPES, DType
from weightport.frameworks.base import Arrays, Commit, Container, Members, Pairs
from weightport.storage import system
from weightport.tensors import reading
from weightport.tensors.regions import Shape
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor

_SMALL_BYTES = 1 << 17
_MLX_DTYPES = {name: getattr(mx, name) for name in DTYPES if hasattr(mx, name)} | {"bool": mx.bool_}
_TYPES = {dtype: DTYPES[name] for name, dtype in _MLX_DTYPES.items()}


class MlxModules(Container):
    framework = "mlx"
    is_module = is_mutable = has_settings = True

    def members(self, container: Any) -> Members:
        is_parameter = container.valid_parameter_filter
        return [(key, value) for key, value in container.items() if is_parameter(container, key, value)]

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        dict.update(container, changes)
        return container


class MlxArrays(Arrays):
    framework = "mlx"
    has_ties = True

    def describe(self, array: Any) -> tuple[Shape, DType]:
        return array.shape, _TYPES[array.dtype]

    def held_type(self, type: DType) -> DType | None:
        return type if type.name in _MLX_DTYPES else None

    def tensor(self, array: Any) -> Tensor:
        type = _TYPES[array.dtype]
        # A second handle keeps this memory alive if `array` is assigned to.
        return InMemory(_host_view(copy.copy(array), type), None if type.is_native else type)

    def bytes_in_use(self) -> float:
        return mx.get_active_memory()  # The weights of a model that has only been built take none yet.

    def stage(self, pairs: Pairs, device: Any) -> Commit:
        """MLX adopts no outside buffer, but its own are host memory, on Apple's GPUs too. So we read into those."""
        tensors = [tensor for _, tensor in pairs]
        arrays = [_empty(tensor) for tensor in tensors]
        reading.fill(tensors, [_host_view(array, tensor.type) for array, tensor in zip(arrays, tensors, strict=True)])
        return lambda: arrays


class _BlankFile(io.BytesIO):
    """An npy header, after which reads leave their buffers as they are."""

    name = "blank.npy"

    def readinto(self, buffer: Any) -> int:
        super().readinto(buffer)
        return len(buffer)


def _empty(like: Tensor) -> Any:
    """MLX has no uninitialized arrays, except those that it is about to load. Zeroing would take as long as reading."""
    dtype, carrier = _MLX_DTYPES[like.type.name], like.type.carrier
    if like.nbytes < _SMALL_BYTES:  # Copying these takes less time than evaluating any operation.
        return mx.array(np.empty(like.shape, carrier), dtype)
    file = _BlankFile()
    np.lib.format.write_array_header_1_0(file, {"descr": carrier.str, "fortran_order": False, "shape": like.shape})
    file.seek(0)
    array = mx.load(file, stream=mx.cpu).view(dtype, stream=mx.cpu)
    system.prefer_huge_pages(_host_view(array, like.type).ctypes.data, array.nbytes)
    return array


def _host_view(array: Any, type: DType) -> np.ndarray:
    """The array's own memory, as the type's carrier."""
    if type.is_native:
        return np.asarray(array)
    if (memory := memoryview(array)).c_contiguous:
        return np.ndarray(array.shape, type.carrier, memory)
    return np.asarray(array.view(_MLX_DTYPES[type.carrier.name], stream=mx.cpu))
