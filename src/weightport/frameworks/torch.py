"""PyTorch."""

import copy
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from weightport.core.dtypes import DType
from weightport.core.errors import FormatError, LoadError
from weightport.frameworks import dtensor
from weightport.frameworks.accelerators import cuda
from weightport.frameworks.base import HOST, Arrays, Container, Landing, Members
from weightport.frameworks.shards import Shard, Sharded
from weightport.storage import system
from weightport.tensors.regions import Shape, whole
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor


class TorchModules(Container):
    framework = "torch"
    is_module = is_mutable = True

    def members(self, container: Any) -> Members:
        # Only the state dict knows what hooks rename, and what a module keeps besides parameters and buffers.
        return container.state_dict(keep_vars=True).items()

    def modules(self, container: Any) -> Iterable[tuple[str, Any]]:
        return container.named_modules(remove_duplicate=False)

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        state = container.state_dict(keep_vars=True)
        places: dict[int, list[tuple[Any, str]]] = {}
        for module in container.modules():
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                places.setdefault(id(tensor), []).append((module, name))
        computed = {name: value for name, value in changes.items() if id(state[name]) not in places}
        for key in changes.keys() - computed.keys():
            for module, name in places[id(state[key])]:
                if changes[key] is not state[key]:
                    setattr(module, name, changes[key])
        if computed:
            container.load_state_dict(state | dict(changes))
        return container

    def copy(self, container: Any) -> Any:
        return _copy_sharing(container, [])

    def concrete_twin(self, container: Any) -> Any:
        tensors = [*container.parameters(), *container.buffers()]
        # FSDP forbids copies.
        return container if any(map(_is_distributed, tensors)) else _copy_sharing(container, tensors)

    def unstored(self, container: Any) -> list[str]:
        abstract = [(name, buffer) for name, buffer in container.named_buffers() if buffer.is_meta]
        stored = {id(value) for _, value in self.members(container)} if abstract else ()
        return [name for name, buffer in abstract if id(buffer) not in stored]


def _copy_sharing(model: Any, tensors: list[Any]) -> Any:
    # Results of an earlier run, such as the weight under `weight_norm`, cannot be copied.
    attributes = (value for module in model.modules() for value in vars(module).values())
    results = [value for value in attributes if torch.is_tensor(value) and not value.is_leaf]
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors + results})


class TorchArrays(Arrays):
    framework = "torch"
    has_ties = True

    def describe(self, array: Any) -> tuple[Shape, DType]:
        if torch.nn.parameter.is_lazy(array):
            raise FormatError("its lazy module has no shape yet. Run the model once first.")
        is_wrapper = type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not _is_distributed(
            array
        )
        if array.layout != torch.strided or array.is_quantized or array.is_nested or is_wrapper:
            raise FormatError("it is sparse, nested or quantized. Turn it into a plain dense tensor first.")
        return super().describe(array)

    def is_abstract(self, array: Any) -> bool:
        return array.is_meta

    def identity(self, array: Any) -> Hashable:
        if _is_distributed(array) or array.is_meta or not array.numel():
            return id(array)
        return array.device, array.data_ptr(), array.dtype, array.shape, array.stride()

    def overwritten_memory(self, array: Any) -> range:
        storage = _local(array).untyped_storage()
        return range(0) if array.is_meta else range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    def held_type(self, type: DType) -> DType | None:
        is_held = hasattr(torch, type.name) and type.name not in ("int2", "uint2", "int4", "uint4")
        return type if is_held else None

    def tensor(self, array: Any) -> Tensor:
        shape, type = self.describe(array)
        local = _local(array).resolve_conj().resolve_neg()
        if not _is_distributed(array):
            return _on_one_device(local, type)
        is_original = dtensor.is_original(array)
        shards = [Shard(region, _on_one_device(local[at], type), is_original) for region, at in dtensor.pieces(array)]
        return Sharded(shards, shape, type)

    def landing(self, like: Any, tensor: Tensor, device: Any) -> Landing:
        return _TorchLanding(like, tensor, _place(like, device))


class _TorchLanding(Landing):
    def __init__(self, like: Any, tensor: Tensor, place: Any) -> None:
        self._like, self._local, self._type, self._place = like, _local(like), tensor.type, place
        self._pieces = dtensor.pieces(like) if _is_distributed(like) else [(whole(tensor.shape), (...,))]
        self.parts = [tensor.select(region) for region, _ in self._pieces]
        self.device = HOST if _is_host(place) else cuda.TorchDevice(place)
        self.in_place = like.dtype == getattr(torch, tensor.type.name) and _is_writable(self._local)

    def allocate(self) -> Sequence[Any]:
        if not self.in_place:
            self._local = _empty(self._local.shape, self._type, self._place)
        memory = _host_view(self._local, self._type) if _is_host(self._place) else self._local
        return [memory[at] for _, at in self._pieces]

    def finish(self) -> Any:
        if not self.in_place:
            return _in_kind_of(self._like, self._local)
        torch.autograd.graph.increment_version(self._like)
        return self._like


def _is_distributed(array: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(array, module.DTensor)


def _local(array: Any) -> Any:
    return (array._local_tensor if _is_distributed(array) else array).detach()


def _is_writable(array: Any) -> bool:
    is_broadcast = any(stride == 0 and size > 1 for stride, size in zip(array.stride(), array.shape, strict=True))
    return not (array.is_meta or is_broadcast or array.is_conj() or array.is_neg())


def _place(like: Any, device: Any) -> Any:
    if not like.is_meta:
        return _local(like).device
    if device is None:
        device = like.device_mesh.device_type if _is_distributed(like) else torch.get_default_device()
    try:
        place = torch.empty(0, device=device).device  # This says which of several GPUs is the current one.
    except (RuntimeError, AssertionError, TypeError) as error:
        raise LoadError(f"Torch cannot use the device {device!r}: {error}") from error
    return torch.device("cpu") if place.type == "meta" else place


def _empty(shape: Shape, type: DType, place: Any) -> Any:
    array = torch.empty(shape, dtype=getattr(torch, type.name), device=place)
    if array.is_cpu:
        system.prefer_huge_pages(array.data_ptr(), array.nbytes)
    return array


def _in_kind_of(like: Any, local: Any) -> Any:
    """A new local tensor as a parameter or a DTensor, if `like` is one."""
    array = dtensor.around(local, like) if _is_distributed(like) else local
    requires_grad = like.requires_grad and (array.is_floating_point() or array.is_complex())
    if not isinstance(like, torch.nn.Parameter):
        return array.requires_grad_(requires_grad)
    if like.is_meta or _is_distributed(like):
        parameter = torch.nn.Parameter(array, requires_grad)
        vars(parameter).update(vars(like))
        return parameter
    like.requires_grad_(requires_grad).data = array  # The same object, which an optimizer may hold.
    return like


def _is_host(place: Any) -> bool:
    return place.type == "cpu"


def _on_one_device(array: Any, type: DType) -> Tensor:
    if _is_host(array.device):
        return InMemory(_host_view(array, type), None if type.is_native else type)
    return cuda.TorchTensor.of(array, type)


def _host_view(array: Any, type: DType) -> np.ndarray:
    """A CPU tensor's memory, as an array of the type's carrier."""
    return array.view(getattr(torch, type.carrier.name)).numpy()
