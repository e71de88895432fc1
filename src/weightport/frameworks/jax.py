"""JAX arrays, typed PRNG keys, and the classes registered as pytrees."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from weightport.core.dtypes import DType, dtype_of
from weightport.core.errors import FormatError, LoadError
from weightport.core.trees import ListIndex
from weightport.frameworks.accelerators import xla
from weightport.frameworks.base import Arrays, Box, Commit, Container, Members, Pairs
from weightport.frameworks.shards import Shard, Sharded
from weightport.tensors import scanning
from weightport.tensors.regions import Region, Shape, whole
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
        case jax.tree_util.GetAttrKey():
            return entry.name
        case jax.tree_util.SequenceKey():
            return ListIndex(entry.idx)
        case jax.tree_util.FlattenedIndexKey():
            return ListIndex(entry.key)
    return getattr(entry, "key", entry)


class LinenBoxes(Box):
    """What Linen puts around a parameter to say how it is sharded."""

    framework = "jax"

    def content(self, box: Any) -> Any:
        return jax.tree.leaves(box, is_leaf=lambda node: node is not box)[0]

    def with_content(self, box: Any, value: Any, in_place: bool) -> Any:
        return box.replace_boxed(value)


class JaxArrays(Arrays):
    framework = "jax"

    def describe(self, array: Any) -> tuple[Shape, DType]:
        bits = jax.eval_shape(jax.random.key_data, array) if _is_key(array) else array
        return bits.shape, dtype_of(bits.dtype)

    def is_abstract(self, array: Any) -> bool:
        return isinstance(array, jax.ShapeDtypeStruct)

    def held_type(self, type: DType) -> DType:
        return dtype_of(jax.dtypes.canonicalize_dtype(type.numpy)) if type.itemsize >= 8 else type

    def tensor(self, array: Any) -> Tensor:
        if isinstance(array, jax.core.Tracer) or array.is_deleted():
            raise FormatError("it has no values, being traced or donated. Use the arrays that `jit` returned.")
        array = _bits(array)
        if len(array.sharding.device_set) == 1:
            return _on_one_device(array)
        shards = [
            Shard(_region(each.index, array.shape), _on_one_device(each.data)) for each in array.addressable_shards
        ]
        return Sharded(shards, *self.describe(array))

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(_bits(array))

    def check(self, pairs: Pairs, device: Any) -> None:
        scanning.check(part.tensor for old, tensor in pairs for part in _NewArray(old, tensor, device).parts)

    def stage(self, pairs: Pairs, device: Any) -> Commit:
        new = [_NewArray(old, tensor, device) for old, tensor in pairs]
        parts = [part for array in new for part in array.parts]
        accelerators = set(filter(_is_accelerator, {part.place for part in parts}))
        xla.load_onto_cpu([part for part in parts if part.place not in accelerators])
        if accelerators:
            xla.load_onto_accelerator([part for part in parts if part.place in accelerators])
        return lambda: [array.assemble() for array in new]


class _NewArray:
    """The parts of a tensor that this process needs to make an array like `old`."""

    __slots__ = ("_by_place", "_old", "_shape", "_sharding", "parts")

    def __init__(self, old: Any, tensor: Tensor, device: Any) -> None:
        self._old, self._shape, self._sharding = old, tensor.shape, _sharding(old, device)
        if self._sharding is None:
            self.parts = [xla.Part(tensor, None)]
            return
        regions = _regions(self._sharding, old.shape, tensor.shape)
        places = {region: place for place, region in regions.items()}  # Replicas are read once.
        parts = {region: xla.Part(tensor.select(region), place) for region, place in places.items()}
        self._by_place = {place: parts[region] for place, region in regions.items()}
        self.parts = list(parts.values())

    def assemble(self) -> Any:
        if self._sharding is None:
            return _in_kind_of(self._old, self.parts[0].array)
        shards = [jax.device_put(part.array, place) for place, part in self._by_place.items()]
        return _in_kind_of(self._old, jax.make_array_from_single_device_arrays(self._shape, self._sharding, shards))


def _is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _bits(array: Any) -> Any:
    return jax.random.key_data(array) if _is_key(array) else array


def _in_kind_of(like: Any, array: Any) -> Any:
    """Make a typed key or a weakly typed array, if `like` is one."""
    if _is_key(like):
        return jax.random.wrap_key_data(array, dtype=like.dtype)
    if like.weak_type and like.dtype == array.dtype:
        return convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
    return array


def _sharding(like: Any, device: Any) -> Any:
    """None for an array that is not committed to a device, and so can still follow the other operands."""
    if not isinstance(like, jax.ShapeDtypeStruct):
        return like.sharding if like.committed else None
    sharding = like.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()
        if mesh.empty and not sharding.mesh.empty:
            raise LoadError("The model is sharded over an abstract mesh. Load it inside `with jax.set_mesh(mesh):`.")
        sharding = None if sharding.mesh.empty else sharding.update(mesh=mesh)
    return _sharding_on(device) if sharding is None and device is not None else sharding


def _sharding_on(device: Any) -> Any:
    """`device` is a platform's name, a device or a sharding."""
    try:
        chosen = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    except RuntimeError as error:
        raise LoadError(f"JAX cannot use the device {device!r}: {error}") from error
    return jax.sharding.SingleDeviceSharding(chosen) if isinstance(chosen, jax.Device) else chosen


def _regions(sharding: Any, shape: Shape, stored_shape: Shape) -> dict[Any, Region]:
    """The region on each of this process's devices. A typed key is stored with more axes than it has."""
    return {
        jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind): _region(index, stored_shape)
        for device, index in sharding.addressable_devices_indices_map(shape).items()
    }


def _region(index: tuple[slice, ...], shape: Shape) -> Region:
    return (*(range(size)[part] for size, part in zip(shape, index, strict=False)), *whole(shape[len(index) :]))


def _is_accelerator(place: Any) -> bool:
    """`place` is a sharding on one device, or None for the default device."""
    device = next(iter(place.device_set)) if place else jax.config.jax_default_device or jax.default_backend()
    return getattr(device, "platform", device) != "cpu"


def _on_one_device(array: Any) -> Tensor:
    return xla.XlaTensor(array) if _is_accelerator(array.sharding) else InMemory(np.asarray(array))
