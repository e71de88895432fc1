"""What a framework must tell us: how its objects nest, and how its arrays are read and made."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from weightport.core.dtypes import DType, dtype_of
from weightport.tensors import scanning
from weightport.tensors.regions import Shape
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor

Members = Iterable[tuple[Hashable, Any]]
Pairs = Sequence[tuple[Any, Tensor]]
"""A model's arrays, each with the tensor that is to take its place."""
Commit = Callable[[], Sequence[Any]]


class Adapter:
    """Handles the objects of some classes."""

    framework = "numpy"
    is_module = False


class Container(Adapter):
    """Objects that hold others under keys."""

    is_mutable = False
    has_settings = False
    """Whether the values inside that are not arrays configure a layer, and so are no part of its weights."""

    def members(self, container: Any) -> Members:
        raise NotImplementedError

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        """The container with these members replaced: itself if it is mutable, else a new one."""
        raise NotImplementedError

    def modules(self, container: Any) -> Iterable[tuple[str, Any]] | None:
        """The modules at and below this container by dotted path, if `members` does not lead to them."""
        return None

    def copy(self, container: Any) -> Any:
        """A container that can be filled without changing this one."""
        return copy.deepcopy(container) if self.is_mutable else container

    def concrete_copy(self, container: Any, device: Any) -> Any:
        """What to fill in place of a mutable container that has abstract arrays."""
        return self.copy(container)

    def unstored(self, container: Any) -> dict[str, bool]:
        """The abstract arrays that no file has, and for each whether `concrete_copy` can compute it."""
        return {}

    def other_names(self, container: Any) -> list[dict[int, str]]:
        """Other ways in which files name the variables inside, each by the variables' ids."""
        return []


class Box(Adapter):
    """Variables: objects that hold one value, and add nothing to its name."""

    has_fixed_dtype = False
    notifies_holder = False
    """Whether the holder's `with_members` must run even though the box stays the same object."""

    def content(self, box: Any) -> Any:
        raise NotImplementedError

    def with_content(self, box: Any, value: Any, in_place: bool) -> Any:
        raise NotImplementedError

    def is_random_state(self, box: Any) -> bool:
        return False


class OnDevice(Tensor):
    """An array in an accelerator's memory."""

    __slots__ = ()

    @property
    def address(self) -> int:
        """Where it begins, if it can be overwritten."""
        return -1


class Arrays(Adapter):
    """The arrays of one library."""

    has_ties = False
    """Whether one array in two places is one parameter."""

    def describe(self, array: Any) -> tuple[Shape, DType]:
        return array.shape, dtype_of(array.dtype)

    def is_abstract(self, array: Any) -> bool:
        return False

    def identity(self, array: Any) -> Hashable:
        """Equal for arrays that are the same memory."""
        return id(array)

    def overwritten_memory(self, array: Any) -> range:
        """The addresses that filling this array may write to."""
        return range(0)

    def held_type(self, type: DType) -> DType | None:
        """The type in which this library keeps such values, or None if it cannot."""
        return type

    def tensor(self, array: Any) -> Tensor:
        """The array's values, not copied if they are in host memory. Any thread may read the result."""
        raise NotImplementedError

    def is_overwritten(self, array: Any, type: DType) -> bool:
        """Whether values of this type go into the array's own memory, and not into a new array."""
        return False

    def bytes_in_use(self) -> float:
        """The most that replacing this library's arrays could free."""
        return math.inf

    def check(self, pairs: Pairs, device: Any) -> None:
        """Raise whatever `stage` would raise about the values, and keep none of them."""
        scanning.check(tensor for _, tensor in pairs)

    def stage(self, pairs: Pairs, device: Any) -> Commit:
        """Read or check the tensors, changing none of the arrays. The function returned gives the filled arrays.

        Each has its tensor's dtype and is where the old array was, or else on `device`.
        """
        raise NotImplementedError

    def to_numpy(self, array: Any) -> np.ndarray:
        tensor = self.tensor(array)
        return tensor.array.view(tensor.dtype) if isinstance(tensor, InMemory) else tensor.numpy()
