"""Python's containers, NumPy's arrays and our own lazy tensors."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from weightport.core import trees
from weightport.core.dtypes import DType
from weightport.core.errors import FormatError
from weightport.frameworks.base import Arrays, Commit, Container, Members, Pairs
from weightport.tensors.reading import read_arrays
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
        if type(array) is not np.ndarray and hasattr(array, "mask") and np.any(array.mask):
            raise FormatError("A masked array would lose its mask. Store `.filled()` and `.mask` as two arrays.")
        return InMemory(array)

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def stage(self, pairs: Pairs, device: Any) -> Commit:
        arrays = zip(pairs, read_arrays([tensor for _, tensor in pairs]), strict=True)
        return lambda: [array[()] if isinstance(old, np.generic) else array for (old, _), array in arrays]


class LazyTensors(NumpyArrays):
    """As a template, a lazy tensor stands for a NumPy array."""

    def describe(self, array: Any) -> tuple[Shape, DType]:
        return array.shape, array.type

    def tensor(self, array: Any) -> Tensor:
        return array
