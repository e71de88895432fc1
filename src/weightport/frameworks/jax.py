"""JAX arrays, typed PRNG keys, and the classes registered as pytrees."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from weightport.core.dtypes import DType, dtype_of
from weightport.core.trees import ListIndex
from weightport.frameworks.base import Arrays, Container, Landing, Members
from weightport.tensors.derived import External
from weightport.tensors.regions import Shape
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor


class Pytrees(Container):
    framework = "jax"

    def members(self, container: Any) -> Members:
        return _one_level(container)[0]

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        members, structure = _one_level(container)
        return structure.unflatten([changes.get(key, member) for key, member in members])


def _one_level(container: Any) -> tuple[list[tuple[Hashable, Any]], Any]:
    entries, structure = jax.tree_util.tree_flatten_with_path(container, is_leaf=lambda node: node is not container)
    return [(_key(entry), member) for (entry,), member in entries], structure


def _key(entry: Any) -> Hashable:
    match entry:
        case jax.tree_util.SequenceKey() | jax.tree_util.FlattenedIndexKey():
            return ListIndex(entry.idx if hasattr(entry, "idx") else entry.key)
        case jax.tree_util.GetAttrKey():
            return entry.name
    return getattr(entry, "key", entry)


class JaxArrays(Arrays):
    framework = "jax"

    def describe(self, array: Any) -> tuple[Shape, DType]:
        return super().describe(jax.eval_shape(jax.random.key_data, array) if is_key(array) else array)

    def is_abstract(self, array: Any) -> bool:
        return isinstance(array, jax.ShapeDtypeStruct)

    def held_type(self, type: DType) -> DType:
        return dtype_of(jax.dtypes.canonicalize_dtype(type.numpy))

    def tensor(self, array: Any) -> Tensor:
        array = jax.random.key_data(array) if is_key(array) else array
        devices = array.devices()
        if len(devices) == 1 and all(device.platform == "cpu" for device in devices):
            return InMemory(np.asarray(array))
        return External(lambda slices: np.asarray(array)[slices], *self.describe(array))

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(jax.random.key_data(array) if is_key(array) else array)

    def landing(self, like: Any, tensor: Tensor) -> Landing:
        raise NotImplementedError


def is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
