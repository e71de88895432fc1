"""PyTorch's tensors. They are overwritten where they lie, unless they are abstract or change their dtype."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from weightport.core.dtypes import DTYPES, DType, dtype_of
from weightport.core.errors import FormatError, LoadError
from weightport.frameworks import dtensor
from weightport.frameworks.accelerators import cuda
from weightport.frameworks.base import Arrays, Commit, Pairs
from weightport.frameworks.shards import Shard, Sharded
from weightport.frameworks.torch_casts import cast_by_torch
from weightport.storage import system
from weightport.tensors import reading, scanning
from weightport.tensors.regions import Shape
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor

_BUFFERED_BYTES = 8 << 20  # Up to here, holding the values until all have passed is quicker than reading them twice.
_CPU = torch.device("cpu")
_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
_PLACEHOLDERS = ("int2", "uint2", "int4", "uint4")  # Torch names these dtypes, but cannot compute with them.
_TORCH_DTYPES = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name) and name not in _PLACEHOLDERS}
_TYPES = {dtype: DTYPES[name] for name, dtype in _TORCH_DTYPES.items()}


class TorchArrays(Arrays):
    framework = "torch"
    has_ties = True

    def describe(self, array: Any) -> tuple[Shape, DType]:
        is_subclass = type(array) not in _PLAIN_CLASSES
        if is_subclass and torch.nn.parameter.is_lazy(array):
            raise FormatError("its lazy module has no shape yet. Run the model once first.")
        if array.layout != torch.strided or array.is_nested or array.is_quantized or (is_subclass and _wraps(array)):
            raise FormatError("it is sparse, nested or quantized. Turn it into a plain dense tensor first.")
        return tuple(array.shape), _TYPES.get(array.dtype) or dtype_of(array.dtype)

    def is_abstract(self, array: Any) -> bool:
        return array.is_meta

    def identity(self, array: Any) -> Hashable:
        address = not is_distributed(array) and array.data_ptr()  # Abstract and empty tensors have none.
        return (address, array.get_device(), array.dtype, array.shape, array.stride()) if address else id(array)

    def overwritten_memory(self, array: Any) -> range:
        storage = _local(array).untyped_storage()
        return range(0) if array.is_meta else range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    def held_type(self, type: DType) -> DType | None:
        return type if type.name in _TORCH_DTYPES else None

    def tensor(self, array: Any) -> Tensor:
        type = _TYPES.get(array.dtype) or self.describe(array)[1]
        local = _local(array).detach().resolve_conj().resolve_neg()
        if not is_distributed(array):
            return _on_one_device(local, type)
        shards = [Shard(region, _on_one_device(local[at], type)) for region, at in dtensor.pieces(array)]
        return Sharded(shards, tuple(array.shape), type)

    def is_overwritten(self, array: Any, type: DType) -> bool:
        return array.dtype is _TORCH_DTYPES[type.name] and _is_writable(_local(array))

    def check(self, pairs: Pairs, device: Any) -> None:
        parts: dict[Any, list[Tensor]] = defaultdict(list)
        for old, tensor in pairs:
            place = place_of(old, device)
            parts[place] += [part for part, _ in _local_parts(old, tensor, place)]
        for place, tensors in parts.items():
            _reader(place).check(tensors)

    def stage(self, pairs: Pairs, device: Any) -> Commit:
        groups: dict[tuple[Any, bool], _Reads] = {}
        results = []
        for old, tensor in pairs:
            place, in_place = key = place_of(old, device), self.is_overwritten(old, tensor.type)
            local = _local(old).detach() if in_place else _empty(_local(old).shape, tensor.type, place)
            (groups.get(key) or groups.setdefault(key, _Reads(place))).add(old, tensor, local)
            results.append((old, None if in_place else local))
        writes = []
        for (_, in_place), reads in groups.items():
            if in_place:
                writes.append(reads.checked())
            else:
                reads.run()
        return partial(_commit, writes, results)


class _Reads:
    """Tensors, and the memory on one device that each goes to."""

    def __init__(self, place: Any) -> None:
        self._place = place
        self._tensors: list[Tensor] = []
        self._destinations: list[Any] = []

    def add(self, old: Any, tensor: Tensor, local: Any) -> None:
        memory = _host_view(local, tensor.type) if _is_host(self._place) else local
        for part, index in _local_parts(old, tensor, self._place):
            self._tensors.append(part)
            self._destinations.append(memory[index])

    def run(self) -> None:
        _reader(self._place).fill(self._tensors, self._destinations)

    def checked(self) -> Callable[[], None]:
        """Check the values now, and return the function that writes them."""
        if _is_host(self._place) and sum(memory.nbytes for memory in self._destinations) <= _BUFFERED_BYTES:
            buffers = [np.empty(memory.shape, memory.dtype) for memory in self._destinations]
            reading.fill(self._tensors, buffers)
            return partial(self._copy, buffers)
        _reader(self._place).check(self._tensors)
        return self.run

    def _copy(self, buffers: Sequence[np.ndarray]) -> None:
        for memory, values in zip(self._destinations, buffers, strict=True):
            memory[...] = values


def _commit(writes: Sequence[Callable[[], None]], results: Sequence[tuple[Any, Any]]) -> list[Any]:
    """`results` has each old tensor with its new local one, which is None if it is overwritten."""
    for write in writes:
        write()
    return [_marked_changed(old) if new is None else _in_kind_of(old, new) for old, new in results]


def _marked_changed(array: Any) -> Any:
    """Autograd sees no write that goes through NumPy."""
    torch.autograd.graph.increment_version(array)
    return array


class _Host:
    check, fill = staticmethod(scanning.check), staticmethod(reading.fill)


def _reader(place: Any) -> Any:
    return _Host if _is_host(place) else cuda.TorchDevice(place)


def _local_parts(old: Any, tensor: Tensor, place: Any) -> list[tuple[Tensor, Any]]:
    """What this process needs of a tensor, each part with its index in the local one."""
    parts: list[tuple[Tensor, Any]] = [(tensor, ...)]
    if is_distributed(old):
        parts = [(tensor.select(region), index) for region, index in dtensor.pieces(old)]
    return [(cast_by_torch(part), index) for part, index in parts] if _is_host(place) else parts


def _wraps(array: Any) -> bool:
    """Whether a subclass keeps its values in other tensors, as quantized ones do."""
    return type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not is_distributed(array)


def is_distributed(array: Any) -> bool:
    if type(array) in _PLAIN_CLASSES:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(array, module.DTensor)


def _local(array: Any) -> Any:
    return array._local_tensor if is_distributed(array) else array


def _is_writable(array: Any) -> bool:
    strides = array.stride()
    is_broadcast = 0 in strides and any(size > 1 for size, step in zip(array.shape, strides, strict=True) if not step)
    return not (array.is_meta or is_broadcast or array.is_conj() or array.is_neg())


def place_of(like: Any, device: Any) -> Any:
    """Where a tensor is, or where it goes if it is abstract."""
    if not like.is_meta:
        return _local(like).device
    if device is None:
        device = like.device_mesh.device_type if is_distributed(like) else torch.get_default_device()
    try:
        place = torch.empty(0, device=device).device  # This says which of several GPUs is the current one.
    except (RuntimeError, AssertionError, TypeError) as error:
        raise LoadError(f"Torch cannot use the device {device!r}: {error}") from error
    return _CPU if place.type == "meta" else place


def _empty(shape: Shape, type: DType, place: Any) -> Any:
    array = torch.empty(shape, dtype=_TORCH_DTYPES[type.name], device=place)
    if array.is_cpu:
        system.prefer_huge_pages(array.data_ptr(), array.nbytes)
    return array


def _in_kind_of(like: Any, local: Any) -> Any:
    """A new local tensor as a parameter or a DTensor, if `like` is one."""
    array = dtensor.around(local, like) if is_distributed(like) else local
    requires_grad = like.requires_grad and (array.is_floating_point() or array.is_complex())
    if not isinstance(like, torch.nn.Parameter):
        return array.requires_grad_(requires_grad)
    if like.is_meta or is_distributed(like):
        parameter = torch.nn.Parameter(array, requires_grad)
        vars(parameter).update(vars(like))
        return parameter
    like.requires_grad_(requires_grad).data = array  # The same object, which an optimizer may hold.
    if like.grad is not None:
        like.grad.data = like.grad.to(array.dtype)
    return like


def _is_host(place: Any) -> bool:
    return place == _CPU


def _on_one_device(array: Any, type: DType) -> Tensor:
    if _is_host(array.device):
        return InMemory(_host_view(array, type), None if type.is_native else type)
    return cuda.TorchTensor.of(array, type)


def _host_view(array: Any, type: DType) -> np.ndarray:
    """A CPU tensor's memory, as an array of the type's carrier."""
    return (array if type.is_native else array.view(_TORCH_DTYPES[f"uint{8 * type.itemsize}"])).numpy()
