"""PyTorch."""

import copy
import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from weightport.core.dtypes import DType
from weightport.core.errors import FormatError
from weightport.frameworks.base import Arrays, Container, Landing, Members
from weightport.tensors.derived import External
from weightport.tensors.regions import Shape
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
            for name, tensor in (module._parameters | module._buffers).items():
                places.setdefault(id(tensor), []).append((module, name))
        computed = {name: value for name, value in changes.items() if id(state[name]) not in places}
        for key in changes.keys() - computed.keys():
            for module, name in places[id(state[key])]:
                if changes[key] is not state[key]:
                    setattr(module, name, changes[key])
        if computed:
            container.load_state_dict(state | dict(changes))
        return container

    def concrete_twin(self, container: Any) -> Any:
        tensors = [*container.parameters(), *container.buffers()]
        if any(map(is_distributed, tensors)):  # FSDP forbids copies.
            return container
        tensors += [
            value for module in container.modules() for value in vars(module).values() if torch.is_tensor(value)
        ]
        return copy.deepcopy(container, {id(tensor): tensor for tensor in tensors})

    def unstored(self, container: Any) -> list[str]:
        abstract = [(name, buffer) for name, buffer in container.named_buffers() if buffer.is_meta]
        stored = {id(value) for _, value in self.members(container)} if abstract else ()
        return [name for name, buffer in abstract if id(buffer) not in stored]


class TorchArrays(Arrays):
    framework = "torch"
    has_ties = True

    def describe(self, array: Any) -> tuple[Shape, DType]:
        if torch.nn.parameter.is_lazy(array):
            raise FormatError("its lazy module has no shape yet. Run the model once first.")
        if array.layout != torch.strided or array.is_quantized or array.is_nested:
            raise FormatError("sparse, nested and quantized torch tensors are not supported. Make it dense first.")
        return super().describe(array)

    def is_abstract(self, array: Any) -> bool:
        return array.is_meta

    def identity(self, array: Any) -> Hashable:
        if is_distributed(array) or array.is_meta or not array.numel():
            return id(array)
        return array.device, array.data_ptr(), array.dtype, array.shape, array.stride()

    def held_type(self, type: DType) -> DType | None:
        is_held = hasattr(torch, type.name) and type.name not in ("int2", "uint2", "int4", "uint4")
        return type if is_held else None

    def tensor(self, array: Any) -> Tensor:
        shape, type = self.describe(array)
        array = array.detach().resolve_conj().resolve_neg()
        if array.is_cpu:
            return InMemory(host_view(array, type), None if type.is_native else type)
        return External(lambda slices: host_view(array[slices].cpu(), type), shape, type)

    def landing(self, like: Any, tensor: Tensor) -> Landing:
        raise NotImplementedError


def is_distributed(array: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(array, module.DTensor)


def host_view(array: Any, type: DType) -> np.ndarray:
    """A CPU tensor's memory, as an array of the type's carrier."""
    return array.view(getattr(torch, type.carrier.name)).numpy()
