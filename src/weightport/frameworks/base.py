"""What a framework must tell us: how its objects nest, and how its arrays are read and made."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from weightport.core.dtypes import DType, dtype_of
from weightport.tensors import reading
from weightport.tensors.regions import Shape
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor

Members = Iterable[tuple[Hashable, Any]]


class Adapter:
    """Handles the objects of some classes."""

    framework = "numpy"


class Container(Adapter):
    """Objects that hold others under keys."""

    is_module = False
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

    def concrete_twin(self, container: Any) -> Any:
        """What to fill in place of a mutable container that has abstract arrays."""
        return self.copy(container)

    def unstored(self, container: Any) -> list[str]:
        """The abstract arrays that `members` leaves out, which no file can fill."""
        return []

    def other_names(self, container: Any) -> list[dict[int, str]]:
        """Other ways in which files name the variables inside, each by the variables' ids."""
        return []


class Box(Adapter):
    """Variables: objects that hold one value, and add nothing to its name."""

    def content(self, box: Any) -> Any:
        raise NotImplementedError

    def with_content(self, box: Any, value: Any, in_place: bool) -> Any:
        raise NotImplementedError

    def is_random_state(self, box: Any) -> bool:
        return False


class Device:
    """Where arrays live. This one is host memory, in which a destination is a NumPy array of the carrier type."""

    def check(self, tensors: Sequence[Tensor]) -> None:
        """Raise now whatever `fill` would raise about the values."""
        reading.check(tensors)

    def fill(self, tensors: Sequence[Tensor], destinations: Sequence[Any]) -> None:
        reading.fill(tensors, destinations)


HOST = Device()


class OnDevice(Tensor):
    """An array in an accelerator's memory."""

    __slots__ = ()

    @property
    def address(self) -> int:
        """Where it begins, if it can be overwritten."""
        return -1


class Landing:
    """The parts of a tensor that this process needs, and the way that they become an array."""

    parts: Sequence[Tensor]
    device: Device = HOST
    in_place = False
    """Whether the destinations are the old array's own memory."""

    def allocate(self) -> Sequence[Any]:
        """A destination on the device for each part."""
        raise NotImplementedError

    def finish(self) -> Any:
        """The array, once the destinations are filled."""
        raise NotImplementedError


class Arrays(Adapter):
    """The arrays of one library."""

    has_ties = False
    """Whether one array in two places is one parameter."""

    def describe(self, array: Any) -> tuple[Shape, DType]:
        return tuple(array.shape), dtype_of(array.dtype)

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

    def landing(self, like: Any, tensor: Tensor, device: Any) -> Landing:
        """Prepare an array with `tensor`'s values and dtype. It goes where `like` is, or else on `device`."""
        raise NotImplementedError

    def to_numpy(self, array: Any) -> np.ndarray:
        tensor = self.tensor(array)
        return tensor.array.view(tensor.dtype) if isinstance(tensor, InMemory) else tensor.numpy()
