"""What a framework must tell us: how its objects nest, and how its arrays are read and made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightport.core.dtypes import DType, dtype_of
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

    def concrete_twin(self, container: Any) -> Any:
        """What to fill in place of a mutable container that has abstract arrays."""
        return container

    def unstored(self, container: Any) -> list[str]:
        """The abstract arrays that `members` leaves out, which no file can fill."""
        return []

    def other_names(self, container: Any) -> list[dict[str, str]]:
        """Other complete ways to name the arrays inside, each mapping our names to theirs."""
        return []


class Box(Adapter):
    """Variables: objects that hold one value, and add nothing to its name."""

    def content(self, box: Any) -> Any:
        raise NotImplementedError

    def with_content(self, box: Any, value: Any, in_place: bool) -> Any:
        raise NotImplementedError

    def is_random_state(self, box: Any) -> bool:
        return False


@dataclass(frozen=True)
class Landing:
    """The parts of a tensor that this process needs, and the way that they become an array."""

    parts: Sequence[Tensor]
    allocate: Callable[[], Sequence[Any]]
    """Gives each part a destination: a NumPy array of its carrier type, or an array on a device."""
    finish: Callable[[Sequence[Any]], Any]
    """Turns the filled destinations into the array."""
    in_place: bool = False
    """Whether the destinations are the old array's own memory."""
    device: Device | None = None


class Device:
    """An accelerator, whose memory the engine cannot write to directly."""

    def fill(self, tensors: Sequence[Tensor], destinations: Sequence[Any]) -> None:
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

    def held_type(self, type: DType) -> DType | None:
        """The type in which this library keeps such values, or None if it cannot."""
        return type

    def tensor(self, array: Any) -> Tensor:
        """The array's values, not copied if they are in host memory. Any thread may read the result."""
        raise NotImplementedError

    def landing(self, like: Any, tensor: Tensor) -> Landing:
        """Prepare to make an array with the values and dtype of `tensor`, placed as `like` is."""
        raise NotImplementedError

    def to_numpy(self, array: Any) -> np.ndarray:
        tensor = self.tensor(array)
        return tensor.array.view(tensor.dtype) if isinstance(tensor, InMemory) else tensor.numpy()
