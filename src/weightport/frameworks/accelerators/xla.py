"""JAX's devices. To reach a GPU or TPU, XLA copies host memory through pinned buffers of its own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from weightport.core.dtypes import dtype_of
from weightport.core.threads import run_tasks
from weightport.frameworks.accelerators.staging import Staged
from weightport.frameworks.base import OnDevice
from weightport.tensors import kernels, reading
from weightport.tensors.regions import Region, Shape, as_slices
from weightport.tensors.tensor import Tensor

_BATCH_BYTES = 128 << 20
_ALIGNMENT = 64
_TINY_BYTES = 1 << 15
_WORTH_COMPILING = 1000


@dataclass(eq=False, slots=True)
class Part:
    """A tensor on its way to one device. `place` is a sharding, or None for the default device."""

    tensor: Tensor
    place: Any
    array: Any = None


def load_onto_cpu(parts: Sequence[Part]) -> None:
    arrays = reading.read_arrays([part.tensor for part in parts])  # JAX adopts these aligned arrays without a copy.
    counts = Counter((array.shape, array.dtype) for array in arrays if array.nbytes <= _TINY_BYTES)
    common = {kind for kind, count in counts.items() if count >= _WORTH_COMPILING}
    if common and jax.sharding.get_abstract_mesh().empty:  # Under a mesh, `jit` would shard its results.
        for part, array in zip(parts, arrays, strict=True):
            if part.place is None and (array.shape, array.dtype) in common:
                part.array = _pass_through(array)
    waiting = [index for index, part in enumerate(parts) if part.array is None]
    _send([arrays[index] for index in waiting], [parts[index] for index in waiting])


@jax.jit
def _pass_through(array: Any) -> Any:
    """Once compiled for a shape, this takes a third of the time of `device_put`."""
    return jnp.copy(array)


def load_onto_accelerator(parts: Sequence[Part]) -> None:
    uploads = [_Upload(Staged.of(part.tensor), part) for part in parts]
    # Compiling takes longer than loading, so every shape is done at once.
    distinct = {upload.signature for upload in uploads if upload.needs_finishing}
    run_tasks([partial(_compile, *signature) for signature in distinct])
    # While the device takes what one buffer holds, the threads read into the other.
    previous: Sequence[_Upload] = ()
    for batch, buffer in zip(_batches(uploads), cycle([_Buffer(), _Buffer()])):
        arrays = buffer.read([upload.staged.source for upload in batch])
        _send(arrays, [upload.part for upload in batch])
        _settle(previous)
        previous = batch
    _settle(previous)


@dataclass(frozen=True, eq=False)
class _Upload:
    staged: Staged
    part: Part

    @property
    def needs_finishing(self) -> bool:
        return self.staged.source is not self.staged.tensor

    @property
    def signature(self) -> tuple[Any, Shape, str]:
        source = jax.ShapeDtypeStruct(self.staged.source.shape, self.staged.source.dtype, sharding=self.part.place)
        return source, self.staged.order, self.staged.tensor.type.name


class _Buffer:
    """Host memory that is used again and again."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def read(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        *starts, size = accumulate((tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors), initial=0)
        if self._memory.size < size:
            self._memory = np.empty(max(size, _BATCH_BYTES), np.uint8)
        placed = zip(tensors, starts, strict=True)
        arrays = [np.ndarray(tensor.shape, tensor.dtype, self._memory, start) for tensor, start in placed]
        reading.fill(tensors, [array.view(tensor.type.carrier) for tensor, array in zip(tensors, arrays, strict=True)])
        return arrays


def _batches(uploads: Sequence[_Upload]) -> Iterator[Sequence[_Upload]]:
    first = size = 0
    for index, upload in enumerate(uploads):
        if size and size + upload.staged.source.nbytes > _BATCH_BYTES:
            yield uploads[first:index]
            first, size = index, 0
        size += upload.staged.source.nbytes
    yield uploads[first:]


def _send(arrays: Sequence[np.ndarray], parts: Sequence[Part]) -> None:
    for part, array in zip(parts, jax.device_put(arrays, [part.place for part in parts]), strict=True):
        part.array = array


def _settle(uploads: Sequence[_Upload]) -> None:
    """Transpose and cast what was sent, and wait until its host memory is free again."""
    flags = {}
    for upload in uploads:
        if upload.needs_finishing:
            upload.part.array, flags[upload] = _finish(upload.part.array, *upload.signature[1:])
    for upload, has_infinity in flags.items():
        if upload.staged.may_overflow and has_infinity:
            _send([upload.staged.tensor.numpy()], [upload.part])
    jax.block_until_ready([upload.part.array for upload in uploads])


def _compile(*signature: Any) -> None:
    _finish.lower(*signature).compile()


@partial(jax.jit, static_argnums=(1, 2))
def _finish(source: Any, order: Shape, dtype: str) -> tuple[Any, Any]:
    array = source.transpose(np.argsort(order).tolist()).astype(dtype)
    return array, jnp.isinf(array).any()


class XlaTensor(OnDevice):
    __slots__ = ("_array",)

    def __init__(self, array: Any) -> None:
        super().__init__(array.shape, dtype_of(array.dtype))
        self._array = array

    def read(self, region: Region, out: np.ndarray) -> None:
        # NumPy's view of the array itself would stay with it, as a second copy in host memory.
        pinned = jax.device_put(self._array[as_slices(region)], self._array.sharding.with_memory_kind("pinned_host"))
        kernels.copy(out, np.asarray(pinned).view(out.dtype))
