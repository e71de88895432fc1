"""MLX. Its arrays can be evaluated only on the thread that made them, so workers see NumPy views alone."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from weightport.core.dtypes import DType
from weightport.frameworks.base import Arrays, Container, Landing, Members
from weightport.storage import system
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor

_WORTH_A_FILE = 1 << 18


class MlxModules(Container):
    framework = "mlx"
    is_module = is_mutable = has_settings = True

    def members(self, container: Any) -> Members:
        return (
            (key, value) for key, value in container.items() if container.valid_parameter_filter(container, key, value)
        )

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        dict.update(container, changes)
        return container


class MlxArrays(Arrays):
    framework = "mlx"
    has_ties = True

    def held_type(self, type: DType) -> DType | None:
        return type if isinstance(_dtype(type), mx.Dtype) else None

    def tensor(self, array: Any) -> Tensor:
        _, type = self.describe(array)
        # A second handle keeps this memory alive if `array` is assigned to.
        return InMemory(_host_view(mx.array(array), type), None if type.is_native else type)

    def landing(self, like: Any, tensor: Tensor, device: Any) -> Landing:
        return _MlxLanding(tensor)


class _MlxLanding(Landing):
    """MLX adopts no outside buffer, but its own are host memory, on Apple's GPUs too."""

    def __init__(self, tensor: Tensor) -> None:
        self.parts = [tensor]

    def allocate(self) -> Sequence[Any]:
        self._array = _empty(self.parts[0])
        memory = _host_view(self._array, self.parts[0].type)
        system.prefer_huge_pages(memory.ctypes.data, memory.nbytes)
        return [memory]

    def finish(self) -> Any:
        return self._array


class _BlankFile(io.BytesIO):
    """An npy header, after which reads leave their buffers as they are."""

    name = "blank.npy"

    def readinto(self, buffer: Any) -> int:
        super().readinto(buffer)
        return len(buffer)


def _empty(like: Tensor) -> Any:
    """MLX has no uninitialized arrays, except those that it is about to load. Zeroing would take as long as reading."""
    if like.nbytes < _WORTH_A_FILE:
        return mx.contiguous(mx.zeros(like.shape, _dtype(like.type), stream=mx.cpu), stream=mx.cpu)
    file = _BlankFile()
    np.lib.format.write_array_header_1_0(
        file, {"descr": like.type.carrier.str, "fortran_order": False, "shape": like.shape}
    )
    file.seek(0)
    array = mx.load(file, stream=mx.cpu).view(_dtype(like.type), stream=mx.cpu)
    mx.eval(array)
    return array


def _dtype(type: DType) -> Any:
    return mx.bool_ if type.kind == "bool" else getattr(mx, type.name, None)


def _host_view(array: Any, type: DType) -> np.ndarray:
    """The array's own memory, as the type's carrier."""
    return np.asarray(array if type.is_native else array.view(getattr(mx, type.carrier.name), stream=mx.cpu))
