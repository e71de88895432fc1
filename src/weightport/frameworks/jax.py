"""JAX arrays, typed PRNG keys, and the classes registered as pytrees."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from weightport.core.dtypes import DType, dtype_of
from weightport.core.errors import FormatError, LoadError
from weightport.core.scratch import aligned_empty
from weightport.core.trees import ListIndex
from weightport.frameworks.base import Arrays, Box, Container, Landing, Members
from weightport.frameworks.shards import Shard, Sharded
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
        case jax.tree_util.SequenceKey() | jax.tree_util.FlattenedIndexKey():
            return ListIndex(entry.idx if hasattr(entry, "idx") else entry.key)
        case jax.tree_util.GetAttrKey():
            return entry.name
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
        return super().describe(jax.eval_shape(jax.random.key_data, array) if _is_key(array) else array)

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
            Shard(_region(shard.index, array.shape), _on_one_device(shard.data), is_original=shard.replica_id == 0)
            for shard in array.addressable_shards
        ]
        return Sharded(shards, *self.describe(array))

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(_bits(array))

    def landing(self, like: Any, tensor: Tensor, device: Any) -> Landing:
        sharding = _sharding(like, device)
        # Each device's region; replicas are read once.
        places = {None: ()} if sharding is None else sharding.addressable_devices_indices_map(like.shape)
        regions = {place: _region(index, tensor.shape) for place, index in places.items()}
        homes = {region: place for place, region in regions.items()}
        parts = [tensor.select(region) for region in homes]

        def assemble(pieces: Sequence[Any]) -> Any:
            if sharding is None or isinstance(sharding, jax.sharding.SingleDeviceSharding):
                return _in_kind_of(like, jax.device_put(pieces[0], sharding))
            by_region = dict(zip(homes, pieces, strict=True))
            array = jax.make_array_from_callback(tensor.shape, sharding, lambda i: by_region[_region(i, tensor.shape)])
            return _in_kind_of(like, array)

        if _is_accelerator(next(iter(places))):
            from weightport.frameworks.accelerators.xla import XLA, Cell

            cells = [Cell(place) for place in homes.values()]
            return Landing(parts, lambda: cells, lambda _: assemble([cell.take() for cell in cells]), XLA)
        # JAX adopts aligned host memory without a copy.
        return Landing(
            parts,
            lambda: [aligned_empty(part.shape, part.type.carrier) for part in parts],
            lambda filled: assemble([piece.view(tensor.dtype) for piece in filled]),
        )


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
    if sharding is None and device is not None:
        chosen = jax.devices(device)[0] if isinstance(device, str) else device
        return jax.sharding.SingleDeviceSharding(chosen) if isinstance(chosen, jax.Device) else chosen
    return sharding


def _region(index: tuple[slice, ...], shape: Shape) -> Region:
    return (*(range(size)[part] for size, part in zip(shape, index, strict=False)), *whole(shape[len(index) :]))


def _is_accelerator(device: Any) -> bool:
    chosen = device or jax.config.jax_default_device or jax.default_backend()
    return getattr(chosen, "platform", chosen) != "cpu"


def _on_one_device(array: Any) -> Tensor:
    if not _is_accelerator(next(iter(array.devices()))):
        return InMemory(np.asarray(array))
    from weightport.frameworks.accelerators.xla import XlaTensor

    return XlaTensor(array)
