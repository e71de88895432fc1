"""MLX. Its arrays can be evaluated only on the thread that made them, so workers see NumPy views alone."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from weightport.core.dtypes import DType
from weightport.frameworks.base import Arrays, Container, Landing, Members
from weightport.tensors.regions import Shape
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor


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
        return InMemory(_host_view(array, type), None if type.is_native else type)

    def landing(self, like: Any, tensor: Tensor) -> Landing:
        made: list[Any] = []

        def allocate() -> list[np.ndarray]:
            made.append(_empty(tensor.shape, tensor.type))
            return [np.asarray(made[0])]

        return Landing([tensor], allocate, lambda _: _evaluated(made.pop().view(_dtype(tensor.type), stream=mx.cpu)))


def _dtype(type: DType) -> Any:
    return mx.bool_ if type.kind == "bool" else getattr(mx, type.name, None)


def _empty(shape: Shape, type: DType) -> Any:
    carrier = _dtype(type) if type.is_native else getattr(mx, type.carrier.name)
    return _evaluated(mx.contiguous(mx.zeros(shape, carrier, stream=mx.cpu), stream=mx.cpu))


def _evaluated(array: Any) -> Any:
    mx.eval(array)
    return array


def _host_view(array: Any, type: DType) -> np.ndarray:
    # The view is an array of its own, so it keeps these values if `array` is assigned to.
    return np.asarray(array.view(_dtype(type) if type.is_native else getattr(mx, type.carrier.name), stream=mx.cpu))
