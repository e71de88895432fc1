"""Python's containers, NumPy's arrays and our own lazy tensors."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from weightport.core import trees
from weightport.core.dtypes import DType
from weightport.core.errors import FormatError
from weightport.frameworks.base import Arrays, Container, Landing, Members
from weightport.tensors.regions import Shape
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor


class PlainContainers(Container):
    def members(self, container: Any) -> Members:
        return trees.plain_children(container) or ()

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        if isinstance(container, list | tuple):
            items = [changes.get(key, item) for key, item in self.members(container)]
            return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)
        changed = copy.copy(container) if isinstance(container, dict) else dict(container)
        for key, value in changes.items():
            changed[key] = value
        return changed


class Dataclasses(Container):
    def members(self, container: Any) -> Members:
        return ((field.name, getattr(container, field.name, None)) for field in dataclasses.fields(container))

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        changed = copy.copy(container)
        for name, value in changes.items():
            object.__setattr__(changed, name, value)
        return changed


class NumpyArrays(Arrays):
    def tensor(self, array: Any) -> Tensor:
        if hasattr(array, "mask") and np.any(array.mask):
            raise FormatError("A masked array would lose its mask. Store `.filled()` and `.mask` as two arrays.")
        return InMemory(array)

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def landing(self, like: Any, tensor: Tensor, device: Any) -> Landing:
        return _NumpyLanding(tensor, is_scalar=isinstance(like, np.generic))


class _NumpyLanding(Landing):
    def __init__(self, tensor: Tensor, is_scalar: bool) -> None:
        self.parts, self._is_scalar = [tensor], is_scalar

    def allocate(self) -> Sequence[Any]:
        self._array = np.empty(self.parts[0].shape, self.parts[0].dtype)
        return [self._array.view(self.parts[0].type.carrier)]

    def finish(self) -> Any:
        return self._array[()] if self._is_scalar else self._array


class LazyTensors(NumpyArrays):
    """As a template, a lazy tensor stands for a NumPy array."""

    def describe(self, array: Any) -> tuple[Shape, DType]:
        return array.shape, array.type

    def tensor(self, array: Any) -> Tensor:
        return array
